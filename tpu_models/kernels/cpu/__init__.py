"""C++ kernels for CPUs, called through `jax.ffi`."""

from tpu_models.kernels.cpu.backend import CpuBackend
from tpu_models.kernels.cpu.library import available, why_unavailable

__all__ = ["CpuBackend", "available", "why_unavailable"]
