"""tokamax, imported when a kernel is first traced, so that planning needs none."""

import functools
import logging
from typing import Any

import jax
import jax.numpy as jnp

from tpu_models.kernels.base import Ragged


@functools.cache
def load() -> Any:
    import tokamax

    # It has tuned few shapes, and would warn about each of ours with a screenful of arguments.
    logging.getLogger("absl").addFilter(lambda record: "Autotuning cache miss" not in str(record.msg))
    return tokamax


def precision_for(*operands: Any) -> Any:
    """A context in which a kernel that names no precision multiplies float32 without rounding it."""
    whole = all(operand.dtype == jnp.float32 for operand in operands)
    return jax.default_matmul_precision("highest" if whole else None)


def metadata(batch: Ragged) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """A batch as the kernels take it. They have a faster pass for the leading sequences of one new token."""
    counts = jnp.diff(batch.starts)
    decoding = jnp.min(jnp.where(counts == 1, len(counts), jnp.arange(len(counts))))
    return (
        batch.lengths,
        batch.table.ravel(),
        batch.starts,
        jnp.stack([decoding, decoding, jnp.sum(counts > 0)]),
    )
