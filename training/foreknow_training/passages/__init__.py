"""Rows and activations for the `grounded` kind."""
