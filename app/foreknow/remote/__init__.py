"""HTTP clients for remote servers: a generic endpoint, and OpenAI-compatible chat models."""
