"""TPU slices, by the names that Google Cloud gives them."""

import math
import re
from dataclasses import dataclass

from weight_mapping.errors import ConfigError

_FLAT = ("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
_CUBES = ("2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8", "4x8x8")


@dataclass(frozen=True)
class Chip:
    name: str
    generation: int
    memory: int
    """The bytes that the compiler lets a program have on one device."""
    bandwidth: float
    """Of one device's memory, in bytes a second."""
    topologies: tuple[str, ...]
    counted: int = 1
    """What each chip adds to the number in a slice's name, which for some counts cores."""
    devices: int = 1
    """The devices that JAX sees in each chip."""

    @property
    def slices(self) -> list["Slice"]:
        """From the smallest up."""
        return [Slice(self, topology) for topology in self.topologies]


@dataclass(frozen=True)
class Slice:
    chip: Chip
    topology: str

    @property
    def chips(self) -> int:
        return math.prod(map(int, self.topology.split("x")))

    @property
    def devices(self) -> int:
        return self.chips * self.chip.devices

    @property
    def name(self) -> str:
        return f"{self.chip.name}-{self.chips * self.chip.counted}"


CHIPS = (
    Chip("v4", 4, int(30.75 * 2**30), 1.23e12, _CUBES, counted=2),
    Chip("v5e", 5, int(15.75 * 2**30), 0.82e12, _FLAT),
    Chip("v5p", 5, int(95.74 * 2**30), 2.46e12, _CUBES, counted=2),
    Chip("v6e", 6, int(31.25 * 2**30), 1.64e12, _FLAT),
    Chip("tpu7x", 7, int(94.75 * 2**30), 3.7e12, _CUBES, counted=2, devices=2),
)
_ALIASES = {"v5litepod": "v5e", "v7x": "tpu7x"}


def find(name: str) -> Slice:
    """By its size, as `v6e-8`, or by its topology, as `v6e-2x4`."""
    kind, *size = re.split("[-:]", name.strip().lower(), maxsplit=1)
    chip = next((chip for chip in CHIPS if chip.name == _ALIASES.get(kind, kind)), None)
    if chip is None:
        kinds = ", ".join(chip.name for chip in CHIPS)
        raise ConfigError(f"Unknown TPU {name!r:.60}. Name a slice such as v6e-8; the kinds are {kinds}.")
    for each in chip.slices:
        if size in ([each.topology], each.name.split("-")[1:]):
            return each
    names = ", ".join(each.name for each in chip.slices)
    raise ConfigError(f"There is no slice {name!r:.60}. Choose from {names}.")
