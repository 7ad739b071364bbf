"""Shared tools: server processes, HTTP clients, timers and output formatting."""
