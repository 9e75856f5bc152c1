"""The parts that models are built from. Each takes `[..., D]`, so dense and ragged batches share all code."""

from tpu_models.dependencies import explaining_broken_imports

with explaining_broken_imports():
    import flax.nnx  # noqa: F401
    import qwix  # noqa: F401

from tpu_models.cache import Chunked, Full, Reach, Sliding
from tpu_models.layers.attention import Attention
from tpu_models.layers.config import DecoderConfig
from tpu_models.layers.decoder import Block, CausalLM
from tpu_models.layers.linear import Linear
from tpu_models.layers.mlp import GatedMLP
from tpu_models.layers.moe import Experts, Router
from tpu_models.layers.norm import RMSNorm
from tpu_models.layers.params import Frozen, Init, Spec

__all__ = [
    "Attention",
    "Block",
    "CausalLM",
    "Chunked",
    "DecoderConfig",
    "Experts",
    "Frozen",
    "Full",
    "GatedMLP",
    "Init",
    "Linear",
    "RMSNorm",
    "Reach",
    "Router",
    "Sliding",
    "Spec",
]
