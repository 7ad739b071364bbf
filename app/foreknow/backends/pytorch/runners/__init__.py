"""Strategies for running a batch of sequences through a transformers model."""
