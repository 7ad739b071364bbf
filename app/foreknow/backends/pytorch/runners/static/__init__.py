"""The runner for GPUs, which pads each step to one of a few shapes so that CUDA graphs can replay it."""
