"""Fitting the `claim` probe, selecting its thresholds, and measuring it."""
