"""Small cases for each kernel, with what NumPy computes for them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import qwix

from quantization.tensor import Activations, as_weight
from tpu_models.cache import CacheSpec, Chunked, Latent, Reach, Sliding
from tpu_models.kernels import matmul
from tpu_models.kernels.base import Backend, Kernel, Packed, Ragged, UpWeights
from tpu_models.kernels.columns import Columns

Comparison = tuple[Any, np.ndarray]
"""What a kernel gave, and what it should."""
_BYTE_TOLERANCES = {"int8": 0.04, "fp8": 0.15}
"""The reference does not round its keys and values. That alone costs up to 0.012 and 0.07."""


class Case(Protocol):
    @property
    def kernel(self) -> Kernel: ...

    @property
    def tolerance(self) -> float:
        """For the largest error, as a share of the largest result."""

    def compare(self, backend: Backend) -> Iterator[Comparison]:
        """Yields nothing if the backend has no kernel for the case."""


@dataclass(frozen=True)
class AttentionCase:
    """Three sequences over two steps, which prefill, decode and cross pages."""

    spec: CacheSpec
    heads: int
    page_size: int
    page_dtype: str
    dtype: str
    sinks: bool = False
    expanded: tuple[int, int] | None = None
    """For the kernel that expands latents: a key's size without its rotary part, and a value's."""

    def __str__(self) -> str:
        sinks = ", sinks" if self.sinks else ""
        capped = ", a soft cap" if self.spec.softcap else ""
        return (
            f"{self.heads} heads of {self.dtype} on {self.spec.stores}, {self.spec.reach}{sinks}{capped}, "
            f"pages of {self.page_size} {self.page_dtype}"
        )

    @property
    def kernel(self) -> Kernel:
        return Kernel.LATENT_PREFILL if self.expanded else Kernel.attending(self.spec)

    @property
    def tolerance(self) -> float:
        if self.page_dtype in _BYTE_TOLERANCES:
            return _BYTE_TOLERANCES[self.page_dtype]
        return 1e-3 if self.dtype == self.page_dtype == "float32" else 0.03

    def compare(self, backend: Backend) -> Iterator[Comparison]:
        if backend.why_no_attention(self.spec, self.page_size, self.page_dtype):
            return
        length = 600 if self.expanded else min(max(2 * self.page_size + 40, 140), 600)
        spec = replace(self.spec, reach=_within(self.spec.reach, length // 2, self.page_size))
        steps = ([5, 300, 1], [1, 270, 9]) if self.expanded else ([1, length - 9, 7], [1, 1, 9])
        rows = -(-length // 16) * 16
        pages_each = -(-length // self.page_size)
        table = np.arange(3 * pages_each, 0, -1, dtype=np.int32).reshape(pages_each, 3).T
        pages = backend.pages(spec, table.size + 1, self.page_size, self.page_dtype)
        rng = np.random.default_rng(0)
        scale = spec.stores.dim**-0.5
        sinks = exact_normal(rng, self.heads) + self._common**2 * scale + 3 if self.sinks else None
        up = self._up(rng)
        if up is not None:
            like = jax.ShapeDtypeStruct((rows, self.heads, self._query_size), self.dtype)
            if not backend.expands(like, up, pages, Ragged(table, table, table), spec):  # type: ignore[arg-type]
                return

        @jax.jit
        def attend(q: Any, k: Any, v: Any, up: Any, pages: Any, batch: Ragged) -> Any:
            if up is not None:
                return backend.attend_expanded(q, k, up, pages, batch, spec=spec, scale=scale)
            v = None if isinstance(spec.stores, Latent) else v
            sinks_N = None if sinks is None else jnp.asarray(sinks)
            return backend.attend(q, k, v, pages, batch, spec=spec, scale=scale, sinks_N=sinks_N)

        sequences = [self._inputs(rng, sum(counts)) for counts in zip(*steps, strict=True)]
        expected = [
            plain_attention(*self._plain(*each, up), spec.reach, scale, sinks, spec.softcap)
            for each in sequences
        ]
        pages = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), pages)
        lengths = np.zeros(3, np.int32)
        for counts in steps:
            spans = [slice(done, done + count) for done, count in zip(lengths, counts, strict=True)]
            lengths = lengths + np.array(counts, np.int32)
            joined = partial(_joined, spans=spans, rows=rows)
            q, k, v = (joined(parts).astype(jnp.dtype(self.dtype)) for parts in zip(*sequences, strict=True))
            batch: Any = (np.cumsum([0, *counts], dtype=np.int32), lengths, table)
            found, pages = attend(q, k, v, up, pages, Ragged(*batch))
            yield found, joined(expected)

    @property
    def _query_size(self) -> int:
        stores = self.spec.stores
        return self.expanded[0] + stores.dim - stores.value_dim if self.expanded else stores.dim

    @property
    def _common(self) -> int:
        """A number in every query and key. It lifts the scores to about 200, which bfloat16 blurs."""
        return 0 if self.page_dtype in _BYTE_TOLERANCES else round(14 * self.spec.stores.dim**0.25)

    def _inputs(self, rng: np.random.Generator, length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        stores = self.spec.stores
        q = exact_normal(rng, length, self.heads, self._query_size)
        k, v = exact_normal(rng, 2, length, stores.heads, stores.dim)
        q[..., -1] = k[..., -1] = self._common
        return q, k, v

    def _up(self, rng: np.random.Generator) -> UpWeights | None:
        if self.expanded is None:
            return None
        plain, value = self.expanded
        rank = self.spec.stores.value_dim
        weights = (exact_normal(rng, self.heads, *sides) for sides in ((plain, rank), (rank, value)))
        return UpWeights(*(jnp.asarray((x / rank**0.5).astype(jnp.dtype(self.dtype))) for x in weights))

    def _plain(
        self, q: np.ndarray, k: np.ndarray, v: np.ndarray, up: UpWeights | None
    ) -> tuple[Any, Any, Any]:
        """Queries, keys and values, with the heads first."""
        q, k, v = (x.swapaxes(0, 1) for x in (q, k, v))
        if not isinstance(self.spec.stores, Latent):
            return q, k, v
        latent, rotary = np.split(k, [self.spec.stores.value_dim], axis=-1)
        if up is None:
            return q, k, latent
        keys, values = (np.asarray(weight, np.float32) for weight in up)
        k = np.concatenate([latent @ keys.swapaxes(1, 2), rotary.repeat(self.heads, 0)], axis=-1)
        return q, k, latent @ values


@dataclass(frozen=True)
class MatmulCase:
    """A few rows and many, against one matrix or a stack of experts."""

    stacked: bool
    dtype: str
    """Of the rows."""
    codes: str
    """Or the weight's own dtype, if it has no scales."""
    scales: str | None = None
    group: int | None = None
    zero_points: bool = False
    activations: Activations | None = None

    @classmethod
    def like(cls, weight: Any, activations: Activations | None, dtype: str) -> "MatmulCase":
        stacked = len(weight.shape) == 3
        if not isinstance(weight, qwix.QArray):
            return cls(stacked, dtype, weight.dtype.name, activations=activations)
        group = weight.scale_tile_shape[1] if weight.scale.shape[1] > 1 else None
        codes = weight.qvalue.dtype.name
        scales = weight.scale.dtype.name
        return cls(stacked, dtype, codes, scales, group, weight.zero_point is not None, activations)

    def __str__(self) -> str:
        details = [
            f"{self.dtype} by {self.codes}",
            self.group and f"groups of {self.group}",
            self.zero_points and "zero points",
            self.activations and f"inputs rounded to {self.activations.qtype}",
        ]
        return ", ".join(detail for detail in details if isinstance(detail, str))

    @property
    def kernel(self) -> Kernel:
        return Kernel.EXPERTS if self.stacked else Kernel.MATMUL

    @property
    def tolerance(self) -> float:
        if self.activations:
            return 0.08
        return 1e-3 if self.dtype == self.codes == "float32" else 0.02

    def compare(self, backend: Backend) -> Iterator[Comparison]:
        rng = np.random.default_rng(0)
        inputs = math.lcm(256, self.group or 1, (self.activations and self.activations.group) or 1)
        weight, values = self.weight(rng, (3, inputs, 256) if self.stacked else (256, inputs))
        if (held := self.held(backend, weight)) is None:
            return
        for count in (4, 160):
            x = exact_normal(rng, count, inputs)
            rows = x.astype(jnp.dtype(self.dtype))
            if not self.stacked:
                yield jax.jit(matmul.matmul)(rows, held), x @ values.T
                continue
            sizes = np.array([count // 2, 0, count // 4], np.int32)
            expected = np.zeros((count, 256), np.float32)
            for expert, (size, end) in enumerate(zip(sizes, sizes.cumsum(), strict=True)):
                expected[end - size : end] = x[end - size : end] @ values[expert]
            yield (
                jax.jit(matmul.grouped_matmul, static_argnums=3)(rows, held, sizes, self.activations),
                expected,
            )
        if backend.packs and not self.stacked:
            ids = np.array([255, 0, 17], np.int32)
            yield jax.jit(matmul.rows, static_argnums=2)(held, ids, jnp.float32), values[ids]

    def weight(self, rng: np.random.Generator, shape: tuple[int, ...]) -> tuple[Any, np.ndarray]:
        """On the host, and the values that it stands for."""
        dtype = jnp.dtype(self.codes)
        least = 0 if jnp.issubdtype(dtype, jnp.unsignedinteger) else -4
        codes = rng.integers(least, 5, shape, np.int8).astype(np.float32)
        if self.scales is None:
            return (codes / 16).astype(dtype), codes / 16
        group = self.group or shape[1]
        groups = (shape[0], shape[1] // group, *shape[2:])
        scale = (2.0 ** rng.integers(-6, -2, groups)).astype(np.float32)
        zeros = rng.integers(0, 4, groups).astype(np.float32) * self.zero_points
        values = (codes - zeros.repeat(group, 1)) * scale.repeat(group, 1)
        zero_point = zeros.astype(dtype) if self.zero_points else None
        parts: Any = (codes.astype(dtype), scale.astype(jnp.dtype(self.scales)), zero_point)
        return qwix.QArray(*parts), values

    def held(self, backend: Backend, weight: Any) -> Packed | None:
        """As an engine would hold it, if one of the backend's kernels takes it."""
        if backend.packs:
            return backend.pack(as_weight(weight), self.activations)
        held = backend.arrange(jax.tree.map(jnp.asarray, weight), self.activations, (None,) * weight.ndim)
        return held if isinstance(held, Packed) and not isinstance(held, Columns) else None


def exact_normal(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Float32 numbers that every float of 16 bits holds exactly."""
    return np.round(rng.standard_normal(shape, np.float32) * 16) / 16


def plain_attention(
    q_NTH: np.ndarray,
    k_KTH: np.ndarray,
    v_KTV: np.ndarray,
    reach: Reach,
    scale: float,
    sinks_N: Any,
    softcap: float | None = None,
) -> np.ndarray:
    """Of one whole sequence, as `[T, N, V]`."""
    position = np.arange(q_NTH.shape[1])
    seen = (position <= position[:, None]) & (position >= reach.first(position)[:, None])
    heads = []
    for head, q in enumerate(q_NTH):
        shared = head * len(k_KTH) // len(q_NTH)
        scores = q @ k_KTH[shared].T * scale
        scores = np.where(seen, softcap * np.tanh(scores / softcap) if softcap else scores, -np.inf)
        peak = scores.max(-1, keepdims=True)
        odds = np.exp(scores - peak)
        total = odds.sum(-1, keepdims=True) + (0 if sinks_N is None else np.exp(sinks_N[head] - peak))
        heads.append(odds / total @ v_KTV[shared])
    return np.stack(heads, axis=1)


def _within(reach: Reach, length: int, page_size: int) -> Reach:
    """The same kind of reach, short enough to matter in a small case."""
    if isinstance(reach, Sliding):
        return Sliding(min(reach.size, length))
    if isinstance(reach, Chunked):
        return Chunked(min(reach.size, max(length // page_size, 1) * page_size))
    return reach


def _joined(wholes: Any, spans: list[slice], rows: int) -> np.ndarray:
    x = np.concatenate([whole[span] for whole, span in zip(wholes, spans, strict=True)])
    return np.pad(x, ((0, rows - len(x)), (0, 0), (0, 0)))
