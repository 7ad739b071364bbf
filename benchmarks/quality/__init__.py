"""Accuracy benchmarks of the served probes and routes."""
