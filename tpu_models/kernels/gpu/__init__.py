"""Pallas kernels for NVIDIA GPUs."""

from tpu_models.kernels.gpu.backend import GpuBackend

__all__ = ["GpuBackend"]
