"""Model checkpoints: resolving, fingerprinting, loading and quantizing them."""
