"""The estimator of `knows`: an ensemble that backs off to the first token on unfamiliar questions."""
