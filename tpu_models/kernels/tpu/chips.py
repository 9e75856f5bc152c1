"""The TPUs, and whether tokamax has kernels for them."""

import importlib.metadata
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

LANES = 128
"""The width of a vector register, to which kernels pad an array's last axis."""
SCALAR_MEMORY = 2**20
"""The bytes of SMEM in one core, on every chip."""
FIRST_WITH_KERNELS = 5
_TOKAMAX = (0, 0, 18)


@dataclass(frozen=True)
class Chip:
    name: str
    kind: str
    """JAX's `device_kind`."""
    generation: int
    memory: int
    """The bytes that the compiler lets a program have on one device."""
    bandwidth: float
    """Of one device's memory in bytes a second, as Google states it."""
    vector_memory: int
    """The bytes of VMEM in one core."""
    cores: int = 1
    """In one device."""
    devices: int = 1
    """The devices that JAX sees in each chip."""

    def abstract_mesh(self, sizes: Mapping[str, int]) -> AbstractMesh:
        """Under it, programs are traced for this chip on any machine."""
        device = AbstractDevice(self.kind, self.cores, "tpu")
        automatic = (AxisType.Auto,) * len(sizes)
        return AbstractMesh(tuple(sizes.values()), tuple(sizes), automatic, abstract_device=device)


CHIPS = {
    chip.name: chip
    for chip in (
        Chip("v4", "TPU v4", 4, int(30.75 * 2**30), 1.23e12, 16 * 2**20, cores=2),
        Chip("v5e", "TPU v5 lite", 5, int(15.75 * 2**30), 0.82e12, 128 * 2**20),
        Chip("v5p", "TPU v5", 5, int(95.74 * 2**30), 2.765e12, 64 * 2**20, cores=2),
        Chip("v6e", "TPU v6 lite", 6, int(31.25 * 2**30), 1.64e12, 128 * 2**20),
        Chip("tpu7x", "TPU7x", 7, int(94.75 * 2**30), 3.7e12, 64 * 2**20, devices=2),
    )
}


def to_lanes(x: jax.Array) -> jax.Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % LANES)])


def chip_of(device_kind: str) -> Chip:
    """One that is not listed gets the least vector memory of those with kernels, and no stated figures."""
    for chip in CHIPS.values():
        if device_kind in (chip.kind, f"TPU {chip.name}"):
            return chip
    found = re.match(r"TPU ?v?(\d+)", device_kind)
    generation = int(found[1]) if found else 0
    return replace(
        CHIPS["tpu7x"], name=device_kind, kind=device_kind, generation=generation, memory=0, bandwidth=0
    )


def why_no_kernels(generation: int) -> str | None:
    if generation < FIRST_WITH_KERNELS:
        return f"they need a TPU v{FIRST_WITH_KERNELS} or later"
    try:
        version = importlib.metadata.version("tokamax")
    except importlib.metadata.PackageNotFoundError:
        version = "0"
    if tuple(map(int, re.findall(r"\d+", version))) < _TOKAMAX:
        return "they need tokamax 0.0.18, which the tpu extra installs on Python 3.12 or later"
    return None
