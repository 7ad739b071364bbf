"""Benchmarks of the claim check, through the chat endpoint."""
