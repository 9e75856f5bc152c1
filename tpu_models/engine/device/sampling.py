"""Sampling on the device. R is rows and V the vocabulary. Nothing here sorts the vocabulary."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from tpu_models.engine.scheduling.plans import NO_TOKEN

REPORTED = 20
"""The likeliest tokens that `report` finds on the device."""

_BLOCK = 256
_SMALL_K = 64

IN_PROMPT = 1
ENDS = 2
ONCE = 4
"""A mark is these flags plus `ONCE` for each time the token was generated."""


class Filters(NamedTuple):
    temperature: Any
    top_p: Any
    min_p: Any
    top_k: Any
    """0 for no limit."""
    seed: Any
    """`uint32[R, 2]`."""
    step: Any
    """The row's position in its completion. With the seed it fixes the sample, whatever the batch."""


class Penalties(NamedTuple):
    slot: Any
    """Past the history's end for a row without any."""
    repetition: Any
    frequency: Any
    presence: Any
    too_short: Any
    fresh: Any
    """`[R, n]`: tokens generated since the slot's history was last brought up to date, padded with V."""
    drafts: Any
    """`[R, n]`: the drafts before this row, which count for it alone. Padded likewise."""


class History(NamedTuple):
    """What penalties need to know of each slot's request, `[slots, V]`."""

    bias: Any
    marks: Any


@jax.jit
def greedy(logits_RV: jax.Array) -> jax.Array:
    """Two plain reductions, which XLA vectorizes and an argmax it does not."""
    size = logits_RV.shape[-1]
    peak = logits_RV.max(-1, keepdims=True)
    token = jnp.where(logits_RV == peak, jnp.arange(size, dtype=jnp.int32), size).min(-1)
    return jnp.where(jnp.isfinite(peak[:, 0]) & (token < size), token, NO_TOKEN)


@jax.jit
def sample(logits_RV: jax.Array, filters: Filters) -> jax.Array:
    """Temperature, then `min_p` and `top_k`, then `top_p`.

    `top_p` is met by rejection: a draw outside the nucleus also rules out every token that is no likelier.
    """
    odds_RV = jnp.pad(_tempered(logits_RV, filters)[1], ((0, 0), (0, -logits_RV.shape[1] % _BLOCK)))
    nucleus = filters.top_p * odds_RV.sum(-1)
    keys = jax.vmap(jax.random.fold_in)(
        jax.random.wrap_key_data(filters.seed, impl="threefry2x32"), filters.step
    )

    def attempt(state: tuple[Any, ...]) -> tuple[Any, ...]:
        done, token, floor, turn = state
        drawn, odds = jax.vmap(_draw, (0, 0, 0, None))(odds_RV, floor, keys, turn)
        likelier = jnp.where(odds_RV > odds[:, None], odds_RV, 0).sum(-1)
        inside = ~(likelier > 0) | (likelier < nucleus) | (filters.top_p >= 1)
        return done | inside, jnp.where(done, token, drawn), odds, turn + 1

    best = greedy(logits_RV)
    state = ((filters.temperature == 0) | (best == NO_TOKEN), best, jnp.zeros(len(best)), 0)
    return lax.while_loop(lambda state: ~state[0].all(), attempt, state)[1]


@jax.jit
def processed(logits_RV: jax.Array, filters: Filters) -> jax.Array:
    """The logits of the distribution that `sample` draws from. A greedy row keeps its own, as in vLLM."""
    scaled_RV, odds_RV = _tempered(logits_RV, filters)
    nucleus = filters.top_p[:, None] * odds_RV.sum(-1, keepdims=True)

    def narrow(bit: jax.Array, floor: jax.Array) -> jax.Array:
        """Finds, bit by bit, the greatest odds above which the nucleus is still full."""
        trial = floor | (1 << 30) >> bit
        above = jnp.where(odds_RV > lax.bitcast_convert_type(trial, jnp.float32), odds_RV, 0)
        return jnp.where(
            (above.sum(-1, keepdims=True) >= nucleus) & (filters.top_p[:, None] < 1), trial, floor
        )

    bits = jnp.where(((filters.top_p < 1) & (filters.temperature > 0)).any(), 31, 0)
    floor = lax.fori_loop(0, bits, narrow, jnp.zeros(nucleus.shape, jnp.int32))
    kept = odds_RV > lax.bitcast_convert_type(floor, jnp.float32)
    return jnp.where(filters.temperature[:, None] > 0, jnp.where(kept, scaled_RV, -jnp.inf), logits_RV)


def _tempered(logits_RV: jax.Array, filters: Filters) -> tuple[jax.Array, jax.Array]:
    """The logits under the temperature, and the odds of the tokens that `min_p` and `top_k` keep."""
    temperature = jnp.maximum(filters.temperature, 1e-30)[:, None]
    scaled_RV = (logits_RV - logits_RV.max(-1, keepdims=True)) / temperature
    odds_RV = jnp.exp(scaled_RV)
    kept = (odds_RV >= filters.min_p[:, None]) & (logits_RV >= _kth_largest(logits_RV, filters.top_k))
    return scaled_RV, jnp.where(kept, odds_RV, 0)


def _draw(odds_V: jax.Array, floor: jax.Array, key: jax.Array, turn: int) -> tuple[jax.Array, jax.Array]:
    """A token with odds above `floor`, by Gumbel-max over blocks and then within one: few random numbers."""
    blocks = jnp.where(odds_V > floor, odds_V, 0).reshape(-1, _BLOCK)
    noise = jax.random.gumbel(jax.random.fold_in(key, turn), (len(blocks) + _BLOCK,))
    block = jnp.argmax(jnp.log(blocks.sum(-1)) + noise[_BLOCK:])
    token = block * _BLOCK + jnp.argmax(jnp.log(blocks[block]) + noise[:_BLOCK])
    return token.astype(jnp.int32), odds_V[token]


def _kth_largest(logits_RV: jax.Array, k_R: jax.Array) -> jax.Array:
    def no_limit() -> jax.Array:
        return jnp.zeros((len(k_R), 1))

    def from_top() -> jax.Array:
        top, _ = lax.top_k(logits_RV, min(_SMALL_K, logits_RV.shape[1]))
        return jnp.take_along_axis(top, k_R[:, None] - 1, axis=1, mode="clip")

    def by_bisection() -> jax.Array:
        """Finds the bits one by one, in an integer form that has the order of the floats."""

        def as_float(ordered: jax.Array) -> jax.Array:
            return lax.bitcast_convert_type(
                jnp.where(ordered >> 31, ordered << 1 >> 1, ~ordered), jnp.float32
            )

        def narrow(bit: jax.Array, found: jax.Array) -> jax.Array:
            trial = found | (jnp.uint32(1 << 31) >> bit.astype(jnp.uint32))
            too_high = (logits_RV < as_float(trial)).sum(-1, keepdims=True) > logits_RV.shape[1] - k_R[
                :, None
            ]
            return jnp.where(too_high, found, trial)

        return as_float(lax.fori_loop(0, 32, narrow, jnp.zeros((len(k_R), 1), jnp.uint32)))

    way = (k_R.max() > 0).astype(jnp.int32) + (k_R.max() > _SMALL_K)
    return jnp.where(k_R[:, None] > 0, lax.switch(way, [no_limit, from_top, by_bisection]), -jnp.inf)


@partial(jax.jit, donate_argnums=1)
def penalize(logits_RV: jax.Array, history: History, penalties: Penalties) -> tuple[jax.Array, History]:
    """The bias, then the repetition penalty on prompt and output, then the other two on the output alone."""
    slot, repetition, frequency, presence, too_short = (column[:, None] for column in penalties[:5])
    history = history._replace(marks=history.marks.at[slot, penalties.fresh].add(ONCE, mode="drop"))
    bias, marks = (table.at[penalties.slot].get(mode="fill", fill_value=0) for table in history)
    marks = marks.at[jnp.arange(len(marks))[:, None], penalties.drafts].add(ONCE, mode="drop")
    x = logits_RV + bias
    count = marks // ONCE
    x = jnp.where(marks & ~ENDS, jnp.where(x > 0, x / repetition, x * repetition), x)
    x -= frequency * count + presence * (count > 0)
    return jnp.where(too_short & (marks & ENDS > 0), -jnp.inf, x), history


@partial(jax.jit, donate_argnums=0)
def install(history: History, slot: int, row: History) -> History:
    return History(*(table.at[slot].set(values) for table, values in zip(history, row, strict=True)))


@jax.jit
def restrict(logits_RV: jax.Array, allowed: jax.Array) -> jax.Array:
    """`allowed` is `uint32[R, V / 32]`, with a bit for each token."""
    bits = (allowed[..., None] >> jnp.arange(32, dtype=jnp.uint32)) & 1
    return jnp.where(bits.reshape(len(bits), -1)[:, : logits_RV.shape[1]] != 0, logits_RV, -jnp.inf)


class Report(NamedTuple):
    logprob: Any
    rank: Any
    top_logprobs: Any
    top_tokens: Any


@jax.jit
def report(logits_RV: jax.Array, token_R: jax.Array) -> Report:
    total = jax.nn.logsumexp(logits_RV, axis=-1)
    chosen = jnp.take_along_axis(logits_RV, token_R[:, None], axis=1)
    top, tokens = lax.top_k(logits_RV, min(REPORTED, logits_RV.shape[1]))
    return Report(chosen[:, 0] - total, (logits_RV > chosen).sum(-1) + 1, top - total[:, None], tokens)
