"""Which TPU a program is for, and whether tokamax has kernels for it."""

import importlib.metadata
import re

LANES = 128
"""The width of a vector register, to which kernels pad an array's last axis."""
FIRST_WITH_KERNELS = 5
_TOKAMAX = (0, 0, 18)


def round_up(size: int, unit: int) -> int:
    return size + -size % unit


def generation(device_kind: str) -> int:
    """6 for `TPU v6 lite`, and 0 for what is no TPU."""
    found = re.match(r"TPU ?v?(\d+)", device_kind)
    return int(found[1]) if found else 0


def why_no_kernels(generation: int) -> str | None:
    if generation < FIRST_WITH_KERNELS:
        return f"they need a TPU v{FIRST_WITH_KERNELS} or later"
    try:
        version = importlib.metadata.version("tokamax")
    except importlib.metadata.PackageNotFoundError:
        version = "0"
    if tuple(map(int, re.findall(r"\d+", version))) < _TOKAMAX:
        return "they need the tpu extra, `pip install '.[tpu]'`, on Python 3.12 or later"
    return None
