"""Readers for tabular files: CSV, TSV, plain text, JSON, JSON Lines, Parquet and Excel."""
