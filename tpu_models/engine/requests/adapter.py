"""A request's LoRA adapter, as plain data."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Adapter:
    """Adapters with the same numbers are equal, wherever they were read from."""

    factors: Mapping[str, tuple[np.ndarray, np.ndarray]] = field(compare=False, repr=False)
    """By a layer's path: `a [rank, in]`, and `b [out, rank]` with the scale folded in."""
    key: bytes

    @classmethod
    def of(cls, factors: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> "Adapter":
        digest = hashlib.sha256()
        for path, (a, b) in sorted(factors.items()):
            digest.update(f"{path} {len(a)} ".encode() + a.tobytes() + b.tobytes())
        return cls(factors, digest.digest())
