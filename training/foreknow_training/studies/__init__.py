"""Reproductions of two published probing studies, for any model."""
