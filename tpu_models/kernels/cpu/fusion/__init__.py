"""Runs a layer's kernels, and the arithmetic between them, as one native call.

It reads the layer's jaxpr and knows no model. What it has no instruction for stays with XLA, between calls.
"""

from tpu_models.kernels.cpu.fusion.planner import fuse

__all__ = ["fuse"]
