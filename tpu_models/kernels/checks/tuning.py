"""Timing a kernel's tile sizes on this machine, and keeping the fastest."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpu_models.cache import Latent
from tpu_models.kernels import records
from tpu_models.kernels.base import AttentionShape, Backend, ExpertShape, Ragged, TileSizes, Tuned
from tpu_models.kernels.checks import verdicts
from tpu_models.kernels.checks.cases import AttentionCase, MatmulCase
from weight_mapping.errors import Error

_KIND = "tiles"
_NOISE = 0.02
"""Other tiles replace the default only if they save more than this share of its time."""


@dataclass(frozen=True)
class Workload:
    """The steps to tune for, on one device."""

    sequences: int
    tokens: int
    context: int


@dataclass(frozen=True)
class Timing:
    name: str
    shape: AttentionShape | ExpertShape
    default: TileSizes
    seconds: dict[TileSizes, float]
    """For each choice that ran."""

    @property
    def best(self) -> TileSizes:
        def cost(tiles: TileSizes) -> float:
            return self.seconds[tiles] * (1 - _NOISE * (tiles == self.default))

        return min(self.seconds, key=cost, default=self.default)


def kept(backend: Backend) -> Tuned:
    entries = records.read(_KIND, _about(backend))
    return tuple(sorted((key, tuple(sizes)) for key, sizes in entries.items() if isinstance(sizes, list)))


def keep(backend: Backend, timing: Timing) -> None:
    entries = dict(kept(backend)) | {repr(timing.shape): timing.best}
    if not records.write(_KIND, _about(backend), entries):
        raise Error("The tile sizes could not be saved.")


def time_attention(backend: Backend, case: AttentionCase, load: Workload) -> Iterator[Timing]:
    """A full batch that decodes, and one prompt's largest chunk, each at the end of the context."""
    if case.expanded or backend.why_no_attention(case.spec, case.page_size, case.page_dtype):
        return
    for decode in (True, False):
        shape = AttentionShape(case.spec, case.heads, case.page_size, case.page_dtype, decode)
        if not backend.tile_choices(shape):
            return
        counts = [1] * load.sequences if decode else [min(load.tokens, load.context)]
        pages_each = -(-load.context // case.page_size)
        # The pool is not donated, so each run copies it. Sequences share their pages to keep that small.
        own = np.arange(len(counts))[:, None] % 8 * pages_each + np.arange(pages_each) + 1
        pool = backend.pages(case.spec, int(own.max()) + 1, case.page_size, case.page_dtype)
        stores = case.spec.stores
        q, k = (jnp.ones((sum(counts), n, stores.dim), case.dtype) for n in (case.heads, stores.heads))
        arrays = (np.cumsum([0, *counts]), [load.context] * len(counts), own)
        batch = Ragged(*(jnp.asarray(x, jnp.int32) for x in arrays))

        def attend(tuned: Backend, q: Any, k: Any, pages: Any, batch: Ragged) -> Any:
            v = None if isinstance(case.spec.stores, Latent) else k
            return tuned.attend(q, k, v, pages, batch, spec=case.spec, scale=1.0, sinks_N=None)

        pages = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), pool)
        name = f"{case.kernel} {'decode' if decode else 'prefill'}, {case.spec.reach}"
        yield _time(name, backend, shape, attend, (q, k, pages, batch))


def time_experts(backend: Backend, case: MatmulCase, size: tuple[int, ...], rows: int) -> Iterator[Timing]:
    """So many rows, spread evenly over one device's stack of experts."""
    _, inputs, outputs = size
    if not backend.tile_choices(ExpertShape(inputs, outputs, 1, case.codes)):
        return
    experts = min(size[0], 8)
    case = replace(case, group=case.group and math.gcd(case.group, inputs))  # A mesh may cut a group.
    weight, _ = case.weight(np.random.default_rng(0), (experts, inputs, outputs))
    held: Any = case.held(backend, weight)
    if held is None:
        return
    each = max(1, rows // size[0])

    def multiply(tuned: Backend, x: jax.Array, held: Any, sizes: jax.Array) -> jax.Array:
        return held.with_tiles(tuned.tuned).grouped_matmul(x, sizes)

    arguments = (jnp.ones((each * experts, inputs), case.dtype), held, jnp.full(experts, each, jnp.int32))
    yield _time(f"experts {inputs} x {outputs}", backend, held.tiled, multiply, arguments)


def _time(
    name: str, backend: Backend, shape: AttentionShape | ExpertShape, run: Any, arguments: Sequence[Any]
) -> Timing:
    def make(tiles: TileSizes) -> Callable[..., Any]:
        tuned = backend.adjusted(tuned=((repr(shape), tuple(tiles)),))
        return lambda *arrays: run(tuned, *arrays)

    choices = [tuple(tiles) for tiles in backend.tile_choices(shape)]
    return Timing(name, shape, choices[0], backend.seconds(make, choices, arguments))


def _about(backend: Backend) -> dict[str, str]:
    """Tiles outlive a library's version: each use checks that they are still among the choices."""
    return {"backend": backend.name, "device": verdicts.machine()["device"]}
