"""The estimators behind probes, their fitting and their calibration."""
