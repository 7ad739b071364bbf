"""Sequence state, batch scheduling and prefix caching."""
