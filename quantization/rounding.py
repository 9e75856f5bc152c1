"""From rows of floats to codes and scales. A row is one group, and its result depends on nothing else."""

from dataclasses import dataclass
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import qwix

from quantization.tensor import BF16, FP4, FP8, INT4, INT8
from weight_mapping.arrays import power_of_two

QTYPES = {"int8": INT8, "int4": INT4, "float8_e4m3fn": FP8, "float4_e2m1fn": FP4, "mxfp4": FP4}
RANGES = {INT8: (-127, 127), INT4: (-8, 7), FP8: (-448, 448), FP4: (-6, 6)}
_CHUNK = 1 << 18
_REACHES = np.linspace(6.9, 8.5, 5, dtype=np.float32)


@dataclass(frozen=True)
class Scheme:
    """How one weight is quantized along its input axis."""

    qtype: str
    group: int
    method: str = "absmax"
    """Qwix's calibration method. Plain `absmax` on int4 searches instead."""
    scale: np.dtype = BF16

    @property
    def codes(self) -> np.dtype:
        return QTYPES[self.qtype]

    @property
    def zero_point(self) -> bool:
        name, *bounds = self.method.split(",")
        return name == "minmax" or (len(bounds) == 2 and float(bounds[0]) != -float(bounds[1]))


@cache
def host() -> jax.Device:
    """Quantizing runs on the CPU, so that a recipe gives the same numbers on every backend."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves it out.
        return jax.local_devices()[0]


def quantize(rows: np.ndarray, scheme: Scheme) -> qwix.QArray:
    """Quantize `[n, group]` floats."""
    count = len(rows)
    codes = np.empty(rows.shape, np.uint8)
    scale = np.empty((count, 1), scheme.scale)
    zero_point = np.empty((count, 1), np.uint8)
    # Every call has one shape: nothing is compiled again, and sums cannot depend on how a tensor is sliced.
    step = max(16, power_of_two(_CHUNK // scheme.group))
    with jax.default_device(host()):
        for start in range(0, count, step):
            chunk = rows[start : start + step]
            if len(chunk) < step:
                chunk = np.concatenate([chunk, np.zeros((step - len(chunk), scheme.group), chunk.dtype)])
            for target, part in zip((codes, scale, zero_point), _quantize(chunk, scheme), strict=True):
                target[start : start + step] = np.asarray(part)[: count - start]
    return qwix.QArray(
        codes.view(scheme.codes), scale, zero_point.view(scheme.codes) if scheme.zero_point else None
    )


@partial(jax.jit, static_argnames="scheme")
def _quantize(rows: jax.Array, scheme: Scheme) -> tuple[jax.Array, jax.Array, jax.Array]:
    rows = rows.astype(jnp.float32)
    scale, zero_point = find_scale(rows, scheme)
    codes = to_bits(rows / scale + zero_point, scheme)
    scale = jnp.where(jnp.isfinite(rows).all(1, keepdims=True), scale, jnp.nan)  # XLA's max skips NaNs.
    return codes, scale.astype(scheme.scale), to_bits(zero_point, scheme)


def find_scale(
    rows: jax.Array, scheme: Scheme, importance: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """Each row's scale and zero point, as float32 that the stored dtypes hold exactly."""
    zero_point = jnp.zeros((len(rows), 1))
    if (scheme.qtype, scheme.method) == ("int4", "absmax"):
        scale = _search(rows, importance)
    else:
        named = "mxfp4" if scheme.qtype == "mxfp4" else scheme.codes
        # Qwix wants MXFP4 in groups of 32, and only the largest value matters to it.
        seen = jnp.abs(rows).max(1, keepdims=True).repeat(32, 1) if scheme.qtype == "mxfp4" else rows
        found = qwix.quantize(
            seen, named, channelwise_axes=[0], tiled_axes={1: seen.shape[1]}, calibration_method=scheme.method
        )
        scale = jnp.broadcast_to(found.scale, zero_point.shape)
        if found.zero_point is not None:
            zero_point += found.zero_point.astype(jnp.float32)
        if scheme.scale == BF16 and scheme.qtype != "mxfp4":
            scale *= 1 + 2.0**-8  # Rounds up, so that the largest value is not clipped.
    return jax.lax.reduce_precision(scale, 8, 7) if scheme.scale == BF16 else scale, zero_point


def _search(rows: jax.Array, importance: jax.Array | None) -> jax.Array:
    """The int4 scale with the least weighted squared error, among those that put the largest value near -8.

    The scale takes whichever sign does that, since the negative side has one more code. Without a measured
    `importance` large values count more: plain least squares clips them, which harms a model.
    """
    low = rows.min(1, keepdims=True)
    high = rows.max(1, keepdims=True)
    peak = jnp.where(-low > high, low, high)
    peak = jnp.where(jnp.abs(peak) < 1e-30, 1.0, peak)
    unit = rows / -peak
    codes = jnp.clip(jnp.round(unit * _REACHES[:, None, None]), -8, 7)
    weighted = codes * (1 + 4 * unit**2 if importance is None else importance)
    # One reduction for both sums, which XLA fuses with all of the above.
    overlap, norm = jax.lax.reduce(
        (weighted * unit, weighted * codes), (0.0, 0.0), lambda a, b: (a[0] + b[0], a[1] + b[1]), (2,)
    )
    steps = jnp.where(norm > 0, overlap / norm, 1.0)
    return jnp.take_along_axis(steps, (steps * overlap).argmax(0)[None], 0).T * -peak


def clip(values: jax.Array, scheme: Scheme) -> jax.Array:
    """Symmetric int8 leaves out -128, which integer kernels cannot negate."""
    low, high = RANGES[scheme.codes]
    return jnp.clip(values, -128 if scheme.codes == INT8 and scheme.zero_point else low, high)


def to_bits(values: jax.Array, scheme: Scheme) -> jax.Array:
    """The nearest codes, as the bytes in which NumPy holds them."""
    values = clip(values, scheme)
    if scheme.codes == FP8:
        return values.astype(FP8).view(jnp.uint8)
    if scheme.codes == FP4:
        # The magnitudes are 0 to 2 in halves, then 3, 4 and 6. Ties go to the even code.
        size = jnp.abs(values)
        code = jnp.round(jnp.where(size < 2, size * 2, jnp.where(size < 4, size + 2, size / 2 + 4)))
        return jnp.where(values < 0, code + 8, code).astype(jnp.uint8)
    return jnp.round(values).astype(jnp.int8).view(jnp.uint8) & (0xFF if scheme.codes == INT8 else 0x0F)
