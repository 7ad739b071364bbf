"""Evaluation of fitted probes: metrics, baselines, controls, error bounds and the audit."""
