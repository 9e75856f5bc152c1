"""Lowering the engine's own steps for a slice, which runs the kernels' checks and needs no TPU compiler."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from tpu_models.kernels.tpu.chips import SCALAR_MEMORY, Chip
from tpu_models.planning import traces
from tpu_models.planning.deployment import Deployment
from weight_mapping.files import readable


@dataclass(frozen=True)
class Lowered:
    """Tokens are those of one rank. The bytes are the most that any kernel's buffers take on one core."""

    tokens: int
    kernels: dict[str, int]
    vector_memory_bytes: int
    scalar_memory_bytes: int
    collectives: dict[str, traces.Collective]
    problems: list[str]
    """Each kernel that needs more memory than it has."""
    seconds: float


def lower_step(deployment: Deployment, tokens: int) -> tuple[Lowered, str]:
    """The step for the bucket that holds so many tokens, and its StableHLO."""
    start = time.monotonic()
    tokens, batch = deployment.batch(tokens)
    arguments = (jax.tree.leaves(deployment.model), deployment.pools(), batch)
    jaxpr, text = lower(deployment.programs().forward, arguments, deployment.mesh)
    kernels = traces.kernels(jaxpr)
    return Lowered(
        tokens=tokens,
        kernels={name: kernel.calls for name, kernel in kernels.items()},
        vector_memory_bytes=max((kernel.vector_bytes for kernel in kernels.values()), default=0),
        scalar_memory_bytes=max((kernel.scalar_bytes for kernel in kernels.values()), default=0),
        collectives=traces.collectives(jaxpr, deployment.mesh.shape),
        problems=overflows(kernels, deployment.slice.chip),
        seconds=round(time.monotonic() - start, 1),
    ), text


def lower(program: Callable[..., Any], arguments: Any, mesh: Any) -> tuple[Any, str]:
    """The jaxpr and the StableHLO of a function, for the mesh's chip."""
    jitted: Any = program if hasattr(program, "trace") else jax.jit(program)
    with jax.sharding.use_abstract_mesh(getattr(mesh, "abstract_mesh", mesh)):
        traced = jitted.trace(*arguments)
        return traced.jaxpr.jaxpr, traced.lower(lowering_platforms=("tpu",)).as_text()


def overflows(kernels: dict[str, traces.Kernel], chip: Chip) -> list[str]:
    """Lowering does not check memory."""
    found = []
    for name, kernel in kernels.items():
        vector = min(chip.vector_memory, kernel.vector_limit or chip.vector_memory)
        needs = (("vector", kernel.vector_bytes, vector), ("scalar", kernel.scalar_bytes, SCALAR_MEMORY))
        found += [
            f"{name} needs {readable(needed)} of {kind} memory, and has {readable(capacity)}"
            for kind, needed, capacity in needs
            if needed > capacity
        ]
    return found
