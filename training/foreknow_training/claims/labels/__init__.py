"""The labels of spans: from rules, a judge, a stored file, or the corrections in claims.csv."""
