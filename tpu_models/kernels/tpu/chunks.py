"""Chunked attention as full attention: each chunk that a step touches becomes a sequence of its own."""

import jax.numpy as jnp

from tpu_models.kernels.base import Ragged


def by_chunk(batch: Ragged, tokens: int, chunk: int, page_size: int) -> Ragged:
    """The rows stay where they are. A chunk is a whole number of pages."""
    starts, lengths, table = map(jnp.asarray, batch)
    pages = chunk // page_size
    counts = jnp.diff(starts)
    if table.shape[1] <= pages:
        return batch
    begins = lengths - counts
    pieces = jnp.where(counts > 0, (lengths - 1) // chunk - begins // chunk + 1, 0)
    ends = jnp.cumsum(pieces)
    index = jnp.arange(min(tokens, 2 * len(lengths) + tokens // chunk))
    owner = jnp.sum(index[:, None] >= ends[:-1], axis=1)
    used = index < ends[-1]
    number = begins[owner] // chunk + index - (ends - pieces)[owner]
    first_rows = starts[owner] + jnp.maximum(number * chunk - begins[owner], 0)
    columns = number[:, None] * pages + jnp.arange(pages)
    return Ragged(
        jnp.append(jnp.where(used, first_rows, starts[-1]), starts[-1]),
        jnp.where(used, jnp.minimum(lengths[owner] - number * chunk, chunk), 0),
        table.at[owner[:, None], columns].get(mode="fill", fill_value=0) * used[:, None],
    )
