"""The bytes that one device must read from its memory to decode."""

import math
from typing import Any

import jax
from flax import nnx

from tpu_models import sharding
from tpu_models.cache import Indexed, StateSpec
from tpu_models.checkpoints.meshes import bytes_per_device
from tpu_models.engine.engine import Engine
from tpu_models.engine.settings import Settings
from tpu_models.kernels.base import Backend
from tpu_models.kernels.sharded import Heads, state_share
from tpu_models.layers.decoder import CausalLM
from tpu_models.layers.moe import Experts


def decode_bytes(engine: Engine, batch: int, context: int) -> float:
    """For one step of so many sequences, each that long."""
    sizes = {} if engine.mesh is None else engine.mesh.shape
    sequences = math.ceil(batch / sharding.attention_ranks(engine.mesh))
    cache = cache_bytes(engine.model, engine.backend, engine.settings, sizes, context)
    return weight_bytes(engine.model, sizes, batch) + sequences * cache


def weight_bytes(model: CausalLM, sizes: sharding.Sizes, batch: int = 1) -> float:
    """For one step of a model in its serving form, if each token chooses its experts evenly at random."""

    def held(module: nnx.Module) -> int:
        if math.prod(sizes.values()) > 1:
            return bytes_per_device(module, sizes)
        return _bytes(module)

    total: float = held(model.layers) + held(model.lm_head or model.embed_tokens)
    for _, experts in nnx.iter_modules(model.layers):
        if isinstance(experts, Experts):
            (split,) = sharding.splits(sizes, experts.up_proj.weight.spec.axes, (experts.count,))
            shares = sharding.shards(sizes, split)
            top_k = getattr(model.config, "num_experts_per_tok", 1)
            chosen = experts.count * (1 - (1 - top_k / experts.count) ** batch)
            busiest = math.ceil(round(chosen / shares, 6))
            total -= held(experts) * (1 - busiest * shares / experts.count)
    return total


def cache_bytes(
    model: CausalLM, backend: Backend, settings: Settings, sizes: sharding.Sizes, context: int
) -> float:
    """For one token of one sequence of that length."""
    total = 0.0
    for spec in model.cache_specs:
        if isinstance(spec, StateSpec):
            total += _bytes(backend.states(state_share(spec, sizes.get("model", 1)), 1))
            continue
        share = Heads(spec.stores.heads, sizes.get("model", 1)).share(spec)
        page = backend.pages(share, 1, settings.block_size, settings.kv_cache_dtype)
        if isinstance(spec.stores, Indexed):
            latents, keys = (_bytes(store) / settings.block_size for store in page)
            total += latents * min(context, spec.stores.top_k) + keys * context
            continue
        total += _bytes(page) / settings.block_size * (context - spec.reach.first(context - 1))
    return total


def _bytes(tree: Any) -> int:
    return sum(math.prod(x.shape) * jax.dtypes.itemsize_bits(x.dtype) for x in jax.tree.leaves(tree)) // 8
