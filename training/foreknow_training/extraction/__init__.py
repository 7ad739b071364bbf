"""Inference for training: extracts and caches hidden states and answers."""
