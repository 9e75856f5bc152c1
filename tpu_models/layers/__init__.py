"""The parts that models are built from. Each takes `[..., D]`, so dense and ragged batches share all code."""

from tpu_models.dependencies import explaining_broken_imports

with explaining_broken_imports():
    import flax.nnx  # noqa: F401
    import qwix  # noqa: F401

from tpu_models.cache import KV, Chunked, Full, Reach, Sliding, StateSpec
from tpu_models.layers.attention import Attention
from tpu_models.layers.config import DecoderConfig
from tpu_models.layers.decoder import Block, CausalLM
from tpu_models.layers.linear import Embedding, Linear
from tpu_models.layers.mlp import MLP, GatedMLP
from tpu_models.layers.moe import Experts, Router
from tpu_models.layers.norm import LayerNorm, OffsetRMSNorm, RMSNorm
from tpu_models.layers.params import Frozen, Init, Spec
from tpu_models.layers.passes import Pass
from tpu_models.layers.rope import Rope, read_rope

__all__ = [
    "KV",
    "MLP",
    "Attention",
    "Block",
    "CausalLM",
    "Chunked",
    "DecoderConfig",
    "Embedding",
    "Experts",
    "Frozen",
    "Full",
    "GatedMLP",
    "Init",
    "LayerNorm",
    "Linear",
    "OffsetRMSNorm",
    "Pass",
    "RMSNorm",
    "Reach",
    "Rope",
    "Router",
    "Sliding",
    "Spec",
    "StateSpec",
    "read_rope",
]
