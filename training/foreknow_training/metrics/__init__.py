"""Metrics that depend on no other training code: answer matching and bootstrap estimates."""
