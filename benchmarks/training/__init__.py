"""Benchmarks of probe training: grading, prompts, ablations and memory."""
