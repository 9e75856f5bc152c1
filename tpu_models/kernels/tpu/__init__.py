"""Kernels for TPUs: tokamax's for an engine, and JAX's flash attention for the dense pass."""
