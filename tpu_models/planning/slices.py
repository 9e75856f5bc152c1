"""TPU slices, by the names that Google Cloud gives them."""

import math
import re
from dataclasses import dataclass

from tpu_models.kernels.tpu.chips import CHIPS, Chip
from weight_mapping.errors import ConfigError

_FLAT = ("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
_CUBES = ("2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8", "4x8x8")
_ALIASES = {"v5litepod": "v5e", "v7x": "tpu7x"}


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
        """Its number counts cores."""
        return f"{self.chip.name}-{self.devices * self.chip.cores}"


def of(chip: Chip) -> list[Slice]:
    """From the smallest up."""
    return [Slice(chip, topology) for topology in (_FLAT if chip.cores * chip.devices == 1 else _CUBES)]


def find(name: str) -> Slice:
    """By its size, as `v6e-8`, or by its topology, as `v6e-2x4`."""
    kind, *size = re.split("[-:]", name.strip().lower(), maxsplit=1)
    chip = CHIPS.get(_ALIASES.get(kind, kind))
    if chip is None:
        kinds = ", ".join(CHIPS)
        raise ConfigError(f"Unknown TPU {name!r:.60}. Name a slice such as v6e-8; the kinds are {kinds}.")
    for each in of(chip):
        if size in ([each.topology], each.name.split("-")[1:]):
            return each
    names = ", ".join(each.name for each in of(chip))
    raise ConfigError(f"There is no slice {name!r:.60}. Choose from {names}.")
