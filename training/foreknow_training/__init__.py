"""Probe training: feature extraction, grading, fitting, calibration, evaluation and reporting."""
