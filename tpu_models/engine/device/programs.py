"""The compiled programs of an engine step."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from tpu_models.engine.scheduling.pages import Layout
from tpu_models.engine.settings import Settings
from tpu_models.kernels.base import Backend, Pages, Ragged, Resumed
from tpu_models.kernels.sharded import across
from tpu_models.layers.decoder import CausalLM
from tpu_models.layers.passes import FINAL, PagedPass
from tpu_models.sharding import constrain, named

PENDING = -2
"""Among a batch's tokens, `PENDING - i` stands for `pending[i]`."""


class Payload(Protocol):
    """What a `StepInput` gives the compiled step. It is a pytree of arrays, such as a named tuple."""

    def apply(self, model: CausalLM, x_TD: jax.Array, pass_: PagedPass) -> jax.Array:
        """The embeddings for the first layer. It may also change the pass or the step's copy of the model."""


class Batch(NamedTuple):
    """A step's tokens, padded to a bucket. See `Ragged` for the rest; there is one table for each group.

    With data-parallel attention each rank has a batch of its own, and every array joins them along axis 0.
    """

    tokens: Any
    positions: Any
    live: Any
    """Which rows are not padding."""
    starts: Any
    lengths: Any
    tables: Sequence[Any]
    pending: Any = None
    """The last sampled tokens, which the host may not have read yet."""
    payloads: tuple[Payload, ...] = ()
    states: Any = None
    """The `sources` and `keeps` of `Resumed`, if the model has recurrent layers."""

    def with_payload(self, payload: Payload) -> "Batch":
        return self._replace(payloads=(*self.payloads, payload))


class Programs(NamedTuple):
    forward: Any
    """(weights, pools, batch) -> ((hidden states `[T, D]`, the taps joined or None), pools)"""
    head: Callable[[Any, jax.Array], jax.Array]
    """(weights, hidden states) -> logits"""


@functools.lru_cache(maxsize=16)
def programs(
    structure: Any, backend: Backend, layout: Layout, mesh: Mesh | None, taps: tuple[int, ...] = ()
) -> Programs:
    """They take a model as the flat list of its arrays: a module costs ten times as much to pass.

    `taps` are the layers whose inputs are returned too, as a draft model needs them.
    """

    def forward(weights: list[Any], pools: list[Pages], batch: Batch) -> tuple[Any, list[Pages]]:
        model = jax.tree.unflatten(structure, weights)
        tokens = batch.tokens
        if batch.pending is not None:
            tokens = jnp.where(tokens <= PENDING, batch.pending[jnp.maximum(PENDING - tokens, 0)], tokens)
        pass_ = paged_pass(batch, backend, mesh, pools, layout)
        pass_.tokens = jnp.maximum(tokens, 0)
        x = model.embed(pass_.tokens)
        for payload in batch.payloads:
            x = payload.apply(model, x, pass_)
        hidden = model.decode(jnp.where(batch.live[:, None], x, 0), pass_)
        pass_.streams[FINAL] = hidden
        if (
            term := pass_.additions.get(len(model.layers) - 1)
        ) is not None:  # No later layer has recorded it.
            pass_.streams[len(model.layers)] = (pass_.streams[len(model.layers)] + term).astype(x.dtype)
        tapped = jnp.concatenate([pass_.streams[layer] for layer in taps], axis=-1) if taps else None
        return jax.tree.map(lambda x: constrain(x, ("batch",)), (hidden, tapped)), pass_.pools

    def head(weights: list[Any], hidden: jax.Array) -> jax.Array:
        return replicated(jax.tree.unflatten(structure, weights).logits(hidden), mesh)

    return Programs(jax.jit(forward, donate_argnums=1), jax.jit(head))


def replicated(x: jax.Array, mesh: Mesh | None) -> jax.Array:
    """Whole on every device, so that every host can read it."""
    return x if mesh is None else jax.lax.with_sharding_constraint(x, named(mesh, (), ()))


def without_layers(model: CausalLM) -> list[Any]:
    """The flat weights, with None for those of the layers. Each array costs microseconds to pass."""
    return [None if path[0].name == "layers" else leaf for path, leaf in jax.tree.leaves_with_path(model)]


def paged_pass(
    batch: Batch, backend: Backend, mesh: Mesh | None, pools: list[Pages], layout: Layout
) -> PagedPass:
    ragged: list[Any] = [Ragged(batch.starts, batch.lengths, table) for table in batch.tables]
    if layout.states:
        ragged.append(Resumed(batch.starts, batch.lengths, *batch.states))
    return PagedPass(batch.positions, batch.live, across(backend, mesh), ragged, list(pools), layout.places)


@jax.jit
def take_rows(hidden: jax.Array, rows: jax.Array) -> jax.Array:
    """Zeros for a row past the end. Apart from `head`, so only this compiles for each pair of buckets."""
    return hidden.at[rows].get(mode="fill", fill_value=0)


def abstract_pools(
    backend: Backend, layout: Layout, count: int, settings: Settings, mesh: Mesh | None
) -> list[Pages]:
    """With `count` pages for each rank, and the states of `settings` beside the one that is nobody's."""
    kernels = across(backend, mesh)
    pools = [
        kernels.pages(spec, count, settings.block_size, settings.kv_cache_dtype) for spec in layout.pools
    ]
    pools += [kernels.states(spec, settings.num_states + 1) for spec in layout.states]
    return jax.tree.map(lambda x: x.update(sharding=named(mesh, ("device",), x.shape)), pools)
