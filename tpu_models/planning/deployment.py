"""An engine that holds nothing: the abstract weights, pools and sizes that `LLM` would have on a slice."""

import math
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.sharding import AbstractMesh

from tpu_models import sharding
from tpu_models.checkpoints.meshes import bytes_per_device, choose_sizes
from tpu_models.engine.device import weights as serving
from tpu_models.engine.device.batches import Buckets, bucket, padding_batch
from tpu_models.engine.device.programs import Batch, Programs, abstract_pools, programs
from tpu_models.engine.scheduling.pages import Layout
from tpu_models.engine.settings import Settings, context_of
from tpu_models.kernels.base import Backend, Pages
from tpu_models.kernels.memory import CACHE_SHARE
from tpu_models.layers.decoder import CausalLM
from tpu_models.planning.slices import Slice
from weight_mapping.errors import ConfigError

_MAX_WEIGHT_SHARE = 0.9
"""Of a device's memory. Heavier weights leave too little for a step's temporaries."""
_SHORTEST = 2048
"""Unless told a length, a cache that cannot hold one sequence of this many tokens is of no use."""


@dataclass(frozen=True)
class Deployment:
    slice: Slice
    mesh: Any
    backend: Backend
    model: CausalLM
    """In its serving form."""
    settings: Settings

    @classmethod
    def of(cls, model: CausalLM, slice: Slice, mesh: Any, backend: Backend, given: Settings) -> "Deployment":
        settings = given.for_model(model.config, model.embed_tokens.dtype.name, backend)
        served = serving.prepare(jax.tree.map(lambda leaf: leaf, model), backend, mesh)
        return cls(slice, mesh, backend, served, settings)

    @property
    def layout(self) -> Layout:
        return Layout.of(self.model.cache_specs)

    @property
    def weight_bytes(self) -> int:
        """On each device."""
        return bytes_per_device(self.model, self.mesh.shape)

    def fits(self) -> bool:
        if self.weight_bytes > _MAX_WEIGHT_SHARE * self.slice.chip.memory:
            return False
        length = self.settings.max_model_len or min(_SHORTEST, context_of(self.model.config))
        try:
            self._fit(replace(self.settings, max_model_len=length))
        except ConfigError:
            return False
        return True

    def fitted(self) -> "Deployment":
        """With the cache sized, for one that fits."""
        return replace(self, settings=self._fit(self.settings))

    def pools(self, count: int | None = None) -> list[Pages]:
        count = count or self.settings.num_blocks * len(self.layout.groups) + 1
        return abstract_pools(self.backend, self.layout, count, self.settings, self.mesh)

    def pool_bytes(self) -> int:
        """On each device."""
        total = sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(self.pools()))
        return total // self.mesh.size

    def programs(self) -> Programs:
        return programs(jax.tree.structure(self.model), self.backend, self.layout, self.mesh)

    def batch(self, tokens: int) -> tuple[int, Batch]:
        """The bucket that holds so many tokens, and a batch of that size with nothing in it."""
        tokens = bucket(Buckets.of(self.settings, self.backend).tokens, tokens)
        ranks = sharding.attention_ranks(self.mesh)
        return tokens, padding_batch(tokens, len(self.layout.groups), ranks, self.settings)

    def _fit(self, settings: Settings) -> Settings:
        budget = int(CACHE_SHARE * (self.slice.chip.memory - self.weight_bytes))
        return settings.fitted(self.model.config, self.layout, self.pools(1), budget)


def abstract_mesh(model: CausalLM, slice: Slice, sizes: sharding.Sizes | None = None) -> AbstractMesh:
    """The mesh that `LLM` would choose on that slice, unless sizes are given."""
    sizes = sharding.check_sizes(sizes or choose_sizes(model, slice.devices, slice.chip.memory))
    if (needed := math.prod(sizes.values())) > slice.devices:
        raise ConfigError(f"The mesh {sizes} needs {needed} devices; {slice.name} has {slice.devices}.")
    return slice.chip.abstract_mesh(sizes)
