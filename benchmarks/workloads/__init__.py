"""Benchmark inputs: questions, corpora and synthetic models."""
