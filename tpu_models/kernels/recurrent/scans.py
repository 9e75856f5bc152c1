"""Any `StateSpec` in plain XLA: over whole sequences, and over a step's ragged rows."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tpu_models.cache import StateSpec
from tpu_models.kernels.base import Resumed, States

_CHUNK = 64
_TOGETHER = 8
"""Sequences that advance by one token at a time."""


def _advance(spec: StateSpec, weights: Any, state: Any, inputs: Any, offsets_SC: Any, counts_S: Any) -> Any:
    """`spec.advance` for all heads of several sequences."""
    heads = jax.vmap(spec.advance, in_axes=(0, 0, 1, None, None), out_axes=(1, 0))
    return jax.vmap(heads, in_axes=(None, 0, 0, 0, 0))(weights, state, inputs, offsets_SC, counts_S)


@partial(jax.jit, static_argnames="spec")
def dense_scan(
    inputs: Any, weights: Any, offsets_BT: jax.Array, live_BT: jax.Array | None, *, spec: StateSpec
) -> jax.Array:
    """Float32 `[B, T, heads, width]`. A gradient keeps one state for each chunk."""
    batch, length = offsets_BT.shape
    index = jnp.arange(length)
    rows = jnp.arange(batch)[:, None]
    counts_B = jnp.full(batch, length)
    if live_BT is not None:  # Padding moves to the end, where it changes nothing.
        order = jnp.argsort(~live_BT, axis=1, stable=True)
        inputs = jax.tree.map(lambda x: x[rows, order], inputs)
        sequences = jnp.cumsum(offsets_BT == 0, axis=1)[rows, order]
        offsets_BT = index - lax.cummax(index * (sequences != jnp.roll(sequences, 1, axis=1)), axis=1)
        counts_B = live_BT.sum(axis=1)
    result, _ = _in_chunks(spec, weights, None, inputs, offsets_BT, counts_B)
    return result if live_BT is None else result[rows, jnp.argsort(order, axis=1)]


@partial(jax.jit, static_argnames="spec")
def resumed_scan(
    inputs: Any, weights: Any, state: Any, first_B: jax.Array, live_BT: jax.Array | None, *, spec: StateSpec
) -> tuple[jax.Array, Any]:
    """One sequence in each row, from a state that has seen `first_B` tokens. Also gives the new state."""
    shape = jax.tree.leaves(inputs)[0].shape[:2]
    live_BT = jnp.ones(shape, bool) if live_BT is None else live_BT
    rows = jnp.arange(shape[0])[:, None]
    order = jnp.argsort(~live_BT, axis=1, stable=True)
    inputs = jax.tree.map(lambda x: x[rows, order], inputs)
    offsets_BT = first_B[:, None] + jnp.arange(shape[1])
    result, state = _in_chunks(spec, weights, state, inputs, offsets_BT, live_BT.sum(axis=1))
    return result[rows, jnp.argsort(order, axis=1)], state


def _in_chunks(
    spec: StateSpec, weights: Any, state: Any, inputs: Any, offsets_BT: jax.Array, counts_B: jax.Array
) -> tuple[jax.Array, Any]:
    batch, length = offsets_BT.shape
    size = min(_CHUNK, length)

    def cut(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, 0), (0, -length % size), *[(0, 0)] * (x.ndim - 2)])
        return x.reshape(batch, -1, size, *x.shape[2:]).swapaxes(0, 1)

    @jax.checkpoint
    def visit(state: Any, chunk: Any) -> Any:
        start, inputs, offsets = chunk
        return _advance(spec, weights, state, inputs, offsets, jnp.clip(counts_B - start, 0, size))[::-1]

    state = state or tuple(jnp.zeros((batch, spec.heads, *shape), jnp.float32) for shape in spec.shapes)
    starts = jnp.arange(0, length, size)
    state, result = lax.scan(visit, state, (starts, jax.tree.map(cut, inputs), cut(offsets_BT)))
    return result.swapaxes(0, 1).reshape(batch, -1, spec.heads, spec.width)[:, :length], state


def abstract_states(spec: StateSpec, count: int) -> States:
    return tuple(jax.ShapeDtypeStruct((count, spec.heads, *shape), jnp.float32) for shape in spec.shapes)


def next_kept(keeps_T: jax.Array) -> jax.Array:
    """For each row, the first one from it on whose state is kept."""
    rows = jnp.arange(len(keeps_T))
    return lax.cummin(jnp.where(keeps_T > 0, rows, rows[-1]), reverse=True)


def ragged_scan(
    inputs: Any, weights: Any, states: States, batch: Resumed, *, spec: StateSpec
) -> tuple[jax.Array, States]:
    """As `Backend.recur`. Decoded tokens and drafts go side by side, and prompts one chunk at a time."""
    starts, lengths, sources, keeps_T = map(jnp.asarray, batch)
    tokens = len(keeps_T)
    ends = starts[1:]
    stops_T = next_kept(keeps_T)

    def run(carry: Any, size: int, together: int) -> Any:
        def ready(carry: Any) -> jax.Array:
            rows = carry[0]
            return (rows < ends) & ((keeps_T[rows] > 0) | (size > 1))

        def visit(carry: Any) -> Any:
            rows, sources, states, result = carry
            used, chosen = lax.top_k(ready(carry).astype(jnp.int32), together)
            first = rows[chosen]
            counts = jnp.minimum(stops_T[first] + 1 - first, size) * used
            span = first[:, None] + jnp.arange(size)
            offsets = span + (lengths - ends)[chosen, None]
            resumes = (offsets[:, 0] > 0) & (used > 0)

            def read(pool: jax.Array) -> jax.Array:
                return jnp.where(resumes.reshape(-1, *[1] * (pool.ndim - 1)), pool[sources[chosen]], 0)

            live = jnp.arange(size) < counts[:, None]
            span = jnp.where(live, span, tokens)
            some = jax.tree.map(lambda x: x.at[span].get(mode="fill", fill_value=0), inputs)
            y, state = _advance(spec, weights, tuple(map(read, states)), some, offsets, counts)
            # Between two kept rows, the state waits in the place of the later one.
            targets = jnp.where(used > 0, keeps_T[stops_T[first]], 0)
            return (
                rows.at[chosen].add(counts),
                sources.at[chosen].set(jnp.where(used > 0, targets, sources[chosen])),
                tuple(pool.at[targets].set(new) for pool, new in zip(states, state, strict=True)),
                result.at[span].set(y, mode="drop"),
            )

        return lax.while_loop(lambda carry: ready(carry).any(), visit, carry)

    carry = (starts[:-1], sources, states, jnp.zeros((tokens, spec.heads, spec.width), jnp.float32))
    carry = run(carry, 1, min(_TOGETHER, len(lengths)))
    if tokens > 1:
        carry = run(carry, min(_CHUNK, tokens), 1)
    return carry[3], carry[2]
