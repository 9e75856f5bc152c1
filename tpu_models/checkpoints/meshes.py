"""Choosing a mesh for a model."""

import math
from dataclasses import replace
from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh

from tpu_models import sharding
from tpu_models.cache import StateSpec
from tpu_models.checkpoints.variables import variables
from tpu_models.layers.decoder import CausalLM
from tpu_models.layers.moe import Experts
from tpu_models.layers.params import Spec, axes_of

_ROOMY = 0.6
"""Weights that take less of a device than this leave enough for pages or activations."""


def default_mesh(model: CausalLM, fsdp: bool = False) -> Mesh | None:
    """Over every device of every host. None if there is only one, or if the user has set a default device."""
    devices = jax.devices()
    if len(devices) == 1 or jax.config.values["jax_default_device"] is not None:
        return None
    memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", math.inf)
    return sharding.make_mesh({"data": len(devices)} if fsdp else choose_sizes(model, len(devices), memory))


def choose_sizes(model: CausalLM, devices: int, memory: float) -> dict[str, int]:
    """As much tensor parallelism as there are key heads, and more only if the weights need it.

    Beyond that it would repeat the cache. The other devices serve other sequences, and share the experts.
    """
    heads = (spec.heads if isinstance(spec, StateSpec) else spec.stores.heads for spec in model.cache_specs)
    least = math.gcd(devices, *heads)
    counts = [module.count for _, module in nnx.iter_modules(model) if isinstance(module, Experts)]

    def sizes(split: int) -> dict[str, int]:
        experts = math.gcd(devices // split, *counts) if counts else 1
        return {"data": devices // split // experts, "expert": experts, "model": split}

    choices = [sizes(split) for split in range(least, devices + 1, least) if devices % split == 0]
    return min(choices, key=lambda each: max(bytes_per_device(model, each), _ROOMY * memory))


def bytes_per_device(module: nnx.Module, sizes: sharding.Sizes) -> int:
    return sum(held_bytes(variable, sizes) for _, variable in variables(module).values())


def held_bytes(variable: nnx.Variable, sizes: sharding.Sizes) -> int:
    """What one accelerator holds of a variable."""
    value = variable.get_value()

    def bits(part: Any, partition: Any) -> int:
        devices = sharding.shards(sizes, tuple(jax.tree.leaves(tuple(partition))))
        return math.prod(part.shape) * jax.dtypes.itemsize_bits(part.dtype) // devices

    partitions = sharding.part_partitions(sizes, axes_of(variable), value)
    return sum(map(bits, jax.tree.leaves(value), partitions)) // 8


def scattered(spec: Spec) -> Spec:
    """For training: the model's width is split like the tokens, and gathered one layer at a time."""
    return replace(spec, axes=tuple("scattered" if axis == "embed" else axis for axis in spec.axes))
