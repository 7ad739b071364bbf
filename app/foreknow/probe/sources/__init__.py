"""Resolves a probe source, which is a path, a bundled name or an `hf://` URI, to probes."""
