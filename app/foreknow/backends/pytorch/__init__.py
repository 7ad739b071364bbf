"""The in-process PyTorch backend, with continuous batching and early exit."""
