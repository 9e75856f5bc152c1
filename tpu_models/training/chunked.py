"""The log-probabilities of given tokens, from the logits of a few positions at a time."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from tpu_models import sharding
from tpu_models.kernels.dense import in_pieces
from tpu_models.layers.decoder import CausalLM
from tpu_models.layers.remat import watched

_MIN_ROWS = 256
_MAX_ROWS = 1024
"""Of logits, on one device at once. Fewer would spend the time on reading the head again."""


def scores(model: CausalLM, hidden_BTD: jax.Array, targets_BT: jax.Array, temperature: Any) -> jax.Array:
    """Float32 `[B, T]`, with NaN for a target outside the vocabulary."""
    head = model.head_only()
    with jax.named_scope("loss"):
        return (_plain if watched(model) else _fast)(hidden_BTD, targets_BT, head, temperature)


def _pick(hidden: jax.Array, targets: jax.Array, head: CausalLM, temperature: Any) -> jax.Array:
    return picked(head.logits(hidden), targets, temperature)


def picked(logits: jax.Array, targets: jax.Array, temperature: Any) -> jax.Array:
    """The log-probability of each target."""
    logits = logits / temperature
    # A mask and a sum, because a gather would collect a vocabulary that is split over devices.
    hit = jnp.arange(logits.shape[-1]) == targets[..., None]
    chosen = jnp.where(hit, logits, 0).sum(-1) - jax.nn.logsumexp(logits, axis=-1)
    return jnp.where((targets >= 0) & (targets < logits.shape[-1]), chosen, jnp.nan)


def _by_chunk(function: Any, hidden_BTD: jax.Array, targets_BT: jax.Array, *rest: Any) -> Any:
    batch, length = targets_BT.shape
    sizes = getattr(sharding.mesh_under(hidden_BTD), "shape", {})
    rows = batch * length // sharding.shards(sizes, *sharding.splits(sizes, ("batch",), (batch,)))
    count = min(-(-rows // min(max(rows // 8, _MIN_ROWS), _MAX_ROWS)), length)
    return in_pieces(jax.checkpoint(lambda chunk: function(*chunk, *rest)), (hidden_BTD, targets_BT), count)


def _plain(hidden: jax.Array, targets: jax.Array, head: CausalLM, temperature: Any) -> jax.Array:
    return _by_chunk(_pick, hidden, targets, head, temperature)


def _with_slopes(hidden: jax.Array, *rest: Any) -> tuple[jax.Array, jax.Array]:
    picked, pull = jax.vjp(lambda hidden: _pick(hidden, *rest), hidden)
    return picked, pull(jnp.ones_like(picked))[0]


def _differentiate(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """A frozen head need not run again in the backward pass, since each score's slope is one small row."""
    frozen = [isinstance(each, SymbolicZero) for each in jax.tree.leaves(tangents)]
    if all(frozen[1:]) and not frozen[0]:
        picked, slopes = _by_chunk(_with_slopes, *primals)
        return picked, (slopes.astype(jnp.float32) * tangents[0]).sum(-1)
    filled = jax.tree.map(
        lambda x, t: zero_from_primal(x) if isinstance(t, SymbolicZero) else t, primals, tangents
    )
    return jax.jvp(_plain, primals, filled)


_ruled = jax.custom_jvp(_plain)
_ruled.defjvp(_differentiate, symbolic_zeros=True)
_fast = jax.jit(_ruled)
