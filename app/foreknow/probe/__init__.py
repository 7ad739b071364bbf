"""Probes: their file format, and scoring activations with them."""
