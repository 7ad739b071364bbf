"""Implementations of `InferenceBackend`: what runs the model."""
