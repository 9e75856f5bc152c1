"""NVFP4: e2m1 codes in pairs, an e4m3 scale for every 16 inputs, and one float32 for the whole matrix.

In memory the two levels of scales are one float32 product, which is what every kernel takes.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np

from quantization import views
from quantization.formats.base import FLOATS, Layout, Source
from quantization.tensor import F32, FP4, FP8, Stored
from weight_mapping.arrays import materialize
from weight_mapping.errors import CheckpointError
from weight_mapping.tensor import Tensor

GROUP = 16
LAYOUT = Layout(FP4, columns=GROUP, scale=F32)
_BYTES = (np.dtype(np.uint8),)


@dataclass(frozen=True)
class Spelling:
    """One publisher's suffixes after a weight's name."""

    codes: str
    matrix_scale: str
    divides: bool
    """Whether the matrix's scale is stored as its inverse."""

    def decode(self, weight: str, source: Source) -> Stored:
        pairs = source.take(weight + self.codes, _BYTES, (None, None))
        codes = views.mapped(views.unpacked(pairs, 4), FP4, np.asarray)
        if codes.shape[1] % GROUP:
            raise CheckpointError(f"{weight} has {codes.shape[1]} inputs; NVFP4 needs a multiple of {GROUP}.")
        scales = source.take(weight + "_scale", (FP8, *_BYTES), LAYOUT.blocks(codes.shape))
        if scales.dtype != FP8:
            source.extras[weight + "_scale"] = scales
        name = weight + self.matrix_scale
        outer = _number(source.carry(name, FLOATS, None), name)
        apply = np.divide if self.divides else np.multiply
        return Stored(
            codes, views.mapped(scales, F32, lambda part: apply(part.view(FP8).astype(F32), outer()))
        )

    def encode(self, name: str, weight: Stored, extras: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Rounding to e4m3 takes away the error of the float32 product, so the scales return exactly."""
        stored = {
            name + self.codes: views.packed(views.mapped(weight.codes, np.uint8, np.asarray), 4, np.uint8)
        }
        key = name + self.matrix_scale
        if key not in extras:  # Random weights, whose scales are all equal.
            first = views.reshaped(views.strided(weight.scale, weight.scale.shape), ())
            stored[key] = views.mapped(first, F32, lambda x: np.asarray(1 / x if self.divides else x))
        outer = _number(extras[key] if key in extras else stored[key], key)

        def narrow(scales: np.ndarray) -> np.ndarray:
            wide = scales * outer() if self.divides else scales / outer()
            if not np.allclose(wide.astype(FP8).astype(F32), wide, rtol=1e-6, atol=0):
                raise CheckpointError(
                    f"The scales of {name} were changed to values that NVFP4 cannot hold. Save it as Orbax."
                )
            return wide.astype(FP8)

        if name + "_scale" in extras:  # As plain bytes.
            return stored
        return stored | {name + "_scale": views.mapped(weight.scale, FP8, narrow)}


def _number(tensor: Tensor, name: str) -> Callable[[], np.ndarray]:
    """Reads the matrix's scale when it is first needed."""
    if any(size != 1 for size in tensor.shape):
        raise CheckpointError(f"{name} has the shape {list(tensor.shape)}, but NVFP4 needs one number.")

    @cache
    def value() -> np.ndarray:
        number = materialize(tensor).astype(F32).reshape(())
        if not 0 < number < np.inf:
            raise CheckpointError(f"{name} is {number}, but NVFP4 needs a positive number.")
        return number

    return value
