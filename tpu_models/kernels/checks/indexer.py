"""A small case for the indexer, with the scores that NumPy finds best."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpu_models.cache import CacheSpec, Full, Indexed
from tpu_models.kernels.base import Backend, Kernel, Ragged
from tpu_models.kernels.checks.cases import Comparison, exact_normal

_ROWS = 256
_TAIL = 10


@dataclass(frozen=True)
class IndexerCase:
    """Three sequences prefill and decode, and one of them grows well beyond `top_k`.

    It compares the scores at the picks, since either of two positions may win a tie.
    """

    stores: Indexed
    heads: int
    page_size: int
    page_dtype: str
    dtype: str
    kernel = Kernel.INDEXER
    tolerance = 5e-3

    def __str__(self) -> str:
        pages = f"pages of {self.page_size} {self.page_dtype}"
        return f"{self.heads} heads of {self.dtype} on {self.stores}, {pages}"

    def compare(self, backend: Backend) -> Iterator[Comparison]:
        if backend.why_no_indexer(self.page_size, self.page_dtype):
            return
        spec = CacheSpec(self.stores, Full())
        chunks = -(-3 * self.stores.top_k // 2 // (_ROWS - _TAIL))
        steps = [[1, _ROWS - _TAIL, 7]] * chunks + [[1, 1, 9]]
        pages_each = -(-np.sum(steps, axis=0).max() // self.page_size)
        table = np.arange(3 * pages_each, 0, -1, dtype=np.int32).reshape(pages_each, 3).T
        pages = backend.pages(spec, table.size + 1, self.page_size, self.page_dtype)
        pages = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), pages)
        pick = jax.jit(partial(backend.pick, spec=spec))
        rng = np.random.default_rng(0)
        keys = [np.zeros((0, self.stores.index_dim), np.float32)] * 3
        for counts in steps:
            q = exact_normal(rng, _ROWS, self.heads, self.stores.index_dim)
            weights = exact_normal(rng, _ROWS, self.heads)
            # Small whole numbers times a token's power of two, which FP8 holds exactly.
            k = rng.integers(-8, 9, q[:, 0].shape) * 2.0 ** rng.integers(-1, 2, (_ROWS, 1))
            starts = np.cumsum([0, *counts], dtype=np.int32)
            keys = [np.vstack(pair, dtype="f") for pair in zip(keys, np.split(k, starts[1:]), strict=False)]
            batch: Any = (starts, np.array([len(each) for each in keys], np.int32), table)
            dtype = jnp.dtype(self.dtype)
            picks, pages = pick(q.astype(dtype), k[:, None].astype(dtype), weights, pages, Ragged(*batch))
            picks = np.asarray(picks)
            found, expected = np.zeros((2, *picks.shape), np.float32)
            for own, start, end in zip(keys, starts, starts[1:], strict=False):
                for row in range(start, end):
                    scores = weights[row] @ np.maximum(q[row] @ own[: len(own) - (end - 1 - row)].T, 0)
                    best = np.sort(scores)[-picks.shape[1] :]
                    expected[row, : len(best)] = best
                    found[row, : len(best)] = _scores_at(picks[row], scores, len(best))
            yield found, expected


def _scores_at(picks: np.ndarray, scores: np.ndarray, count: int) -> Any:
    """Sorted. NaN unless the picks are `count` different positions that the token sees, and then -1."""
    chosen = np.intersect1d(picks[:count], np.arange(len(scores)))
    return np.sort(scores[chosen]) if len(chosen) == count and (picks[count:] == -1).all() else np.nan
