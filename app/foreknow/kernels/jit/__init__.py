"""Generates, compiles and runs kernels with llvmlite."""
