"""The HTTP server: a FastAPI application around a `Gate`."""
