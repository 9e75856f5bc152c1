"""What a traced program shows: its kernels with their memory, and the collectives that it asks for."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax

from tpu_models.kernels.tpu.chips import LANES
from weight_mapping.arrays import round_up

_KERNELS = ("pallas_call", "mpmd_map")
_COLLECTIVES = {
    "all_gather": "all-gather",
    "all_to_all": "all-to-all",
    "reduce_scatter": "reduce-scatter",
    "psum": "all-reduce",
    "pmax": "all-reduce",
}


@dataclass(frozen=True)
class Kernel:
    """The bytes are those of its buffers on one core. The compiler adds what it spills from registers."""

    calls: int
    vector_bytes: int
    vector_limit: int | None
    """What it asks the compiler for."""
    scalar_bytes: int


@dataclass(frozen=True)
class Collective:
    calls: int
    bytes: int
    """That one device receives in all of them. The body of a loop counts once."""


def equations(jaxpr: Any, inside_kernels: bool = False) -> Iterator[Any]:
    """Every equation, those of a function once for each of its calls."""
    for equation in jaxpr.eqns:
        yield equation
        if inside_kernels or equation.primitive.name not in _KERNELS:
            for inner in _bodies(equation):
                yield from equations(inner, inside_kernels)


def kernel_calls(jaxpr: Any) -> list[Any]:
    return [each for each in equations(jaxpr) if each.primitive.name in _KERNELS]


def kernels(jaxpr: Any) -> dict[str, Kernel]:
    """By name. Where several share one, the most that any of them takes."""
    calls = kernel_calls(jaxpr)
    counts = Counter(call.params["name"] for call in calls)
    found: dict[str, Kernel] = {}
    for call in {id(call): call for call in calls}.values():
        name = call.params["name"]
        held = _buffers(call)
        if other := found.get(name):
            held |= Counter(vmem=other.vector_bytes, smem=other.scalar_bytes)
        limit = getattr(call.params["compiler_params"], "vmem_limit_bytes", None)
        found[name] = Kernel(counts[name], held["vmem"], limit, held["smem"])
    return found


def collectives(jaxpr: Any, mesh: Mapping[str, int]) -> dict[str, Collective]:
    """Without those that the compiler adds when it splits the program, such as a dense layer's all-reduce."""
    calls = Counter[str]()
    received = Counter[str]()
    for equation in equations(jaxpr):
        if name := _COLLECTIVES.get(equation.primitive.name):
            axes = equation.params.get("axis_name") or equation.params["axes"]
            devices = math.prod(mesh[axis] for axis in jax.tree.leaves(axes))
            size = sum(_bytes(each.aval.shape, each.aval.dtype) for each in equation.invars)
            parts = {"all-gather": devices, "all-reduce": 2}.get(name, 1)
            calls[name] += 1
            received[name] += size * parts * (devices - 1) // devices
    return {name: Collective(calls[name], received[name]) for name in sorted(calls)}


def _bodies(equation: Any) -> list[Any]:
    values = (
        x for value in equation.params.values() for x in (value if isinstance(value, tuple) else [value])
    )
    return [body for value in values if hasattr(body := getattr(value, "jaxpr", value), "eqns")]


def _buffers(call: Any) -> Counter[str]:
    """The bytes in each memory: the kernel's blocks and scratch, and what it allocates as it runs."""
    (body,) = _bodies(call)
    scopes = [each for each in equations(body, True) if each.primitive.name == "run_scoped"]
    refs = [*body.invars, *(ref for scope in scopes for ref in scope.params["jaxpr"].invars)]
    held = Counter[str]()
    for ref in refs:
        # A block with no place of its own is pipelined through two buffers.
        place, copies = ("vmem", 2) if ref.aval.memory_space is None else (str(ref.aval.memory_space), 1)
        if place in ("vmem", "smem"):
            *lead, last = ref.aval.shape or (1,)
            held[place] += copies * _bytes((*lead, round_up(last, LANES)), ref.aval.dtype)
    return held


def _bytes(shape: tuple[int, ...], dtype: Any) -> int:
    return math.prod(shape) * jax.dtypes.itemsize_bits(dtype) // 8
