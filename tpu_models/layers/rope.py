"""Rotary position embeddings."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpu_models.fields import Positive, Size, read
from weight_mapping.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class Rope:
    """The plain rotation, and the base of the scaled ones."""

    rope_theta: Positive

    @property
    def amplitude(self) -> float:
        return 1.0

    def frequencies(self, dim: int) -> np.ndarray:
        """In float32 from the start, as the models were trained: far positions magnify the rounding."""
        exponents = np.arange(0, dim, 2, dtype=np.float32) / np.float32(dim)
        return 1 / (self.rope_theta ** exponents.astype(np.float64)).astype(np.float32)

    def frequencies_for(self, dim: int, positions: jax.Array) -> Any:
        """Those of a call with these positions."""
        return self.frequencies(dim)

    def __call__(self, x_TNH: jax.Array, positions_T: jax.Array, *, adjacent: bool = False) -> jax.Array:
        """Rotate each pair: neighbours if `adjacent`, else one number from each half of the head."""
        frequencies = self.frequencies_for(x_TNH.shape[-1], positions_T)
        angles = positions_T[..., None, None].astype(jnp.float32) * frequencies
        return rotate(x_TNH, angles, self.amplitude, adjacent=adjacent)


def rotate(x: jax.Array, angles: jax.Array, amplitude: float = 1.0, *, adjacent: bool = False) -> jax.Array:
    """Turn the pairs of the last axis by `angles`, which is half as long."""
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    # XLA takes a sine for cheap, and repeats it for every head and layer. It keeps the result of a division.
    length = (cos * cos + sin * sin) / amplitude
    cos, sin = cos / length, sin / length
    a, b = (x[..., ::2], x[..., 1::2]) if adjacent else jnp.split(x, 2, axis=-1)
    turned = jnp.stack([a * cos - b * sin, b * cos + a * sin], axis=-1 if adjacent else -2)
    return turned.reshape(x.shape).astype(x.dtype)


@dataclass(frozen=True, kw_only=True)
class LinearRope(Rope):
    factor: Positive

    def frequencies(self, dim: int) -> np.ndarray:
        return super().frequencies(dim) / self.factor


@dataclass(frozen=True, kw_only=True)
class DynamicRope(Rope):
    """Plain within the context. A call that goes beyond it raises the base for all of its positions."""

    factor: Positive
    max_position_embeddings: Size

    def frequencies_for(self, dim: int, positions: jax.Array) -> Any:
        if positions.ndim == 1:  # An engine's step, which mixes sequences and stays within the context.
            return self.frequencies(dim)
        excess = jnp.maximum((positions.max() + 1) / self.max_position_embeddings - 1, 0)
        exponents = np.arange(0, dim, 2, dtype=np.float32) / max(dim - 2, 1)
        return self.frequencies(dim) / (1 + self.factor * excess) ** exponents


@dataclass(frozen=True, kw_only=True)
class Llama3Rope(Rope):
    """Slows the waves that are long beside the original context, and blends those in between."""

    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive
    original_max_position_embeddings: Size

    def frequencies(self, dim: int) -> np.ndarray:
        plain = super().frequencies(dim)
        turns = self.original_max_position_embeddings * plain / (2 * math.pi)
        # Llama 4 Scout has equal factors, which makes the blend a step.
        width = max(self.high_freq_factor - self.low_freq_factor, 1e-9)
        kept = np.clip((turns - self.low_freq_factor) / width, 0, 1)
        return plain / self.factor * (1 - kept) + plain * kept


@dataclass(frozen=True, kw_only=True)
class YarnRope(Rope):
    """YaRN (arXiv 2309.00071)."""

    factor: Positive
    original_max_position_embeddings: Size
    attention_factor: float | None = None
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    truncate: bool = True

    def gain(self, weight: float = 1.0) -> float:
        return 1 + 0.1 * weight * math.log(max(self.factor, 1))

    @property
    def amplitude(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self.gain(self.mscale) / self.gain(self.mscale_all_dim)
        return self.gain()

    def frequencies(self, dim: int) -> np.ndarray:
        def pair_making(turns: float) -> float:
            wavelength = self.original_max_position_embeddings / turns
            return dim / 2 * math.log(wavelength / (2 * math.pi), self.rope_theta)

        low, high = pair_making(self.beta_fast or 32), pair_making(self.beta_slow or 1)
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, dim - 1)
        slowed = np.clip((np.arange(dim // 2, dtype=np.float32) - low) / (high - low or 0.001), 0, 1)
        plain = super().frequencies(dim)
        return plain / self.factor * slowed + plain * (1 - slowed)


_TYPES: dict[str, type[Rope]] = {
    "default": Rope,
    "dynamic": DynamicRope,
    "linear": LinearRope,
    "llama3": Llama3Rope,
    "yarn": YarnRope,
}


def rope_settings(config: Mapping[str, Any], plain: str = "default") -> dict[str, Any]:
    """`rope_scaling` or `rope_parameters`. `plain` is an architecture's own name for the unscaled type."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(given, Mapping) or any(isinstance(value, Mapping) for value in given.values()):
        raise ConfigError(f"The config's RoPE settings must be one flat object, not {given!r:.80}.")
    return {key: "default" if value == plain else value for key, value in given.items()}


def read_axial_rope(config: Mapping[str, Any]) -> Rope:
    """A vision tower's, which is never scaled."""
    rope = read_rope({**config, "rope_scaling": rope_settings(config, plain="axial")}, 10_000.0, 1)
    if type(rope) is not Rope:
        raise ConfigError("A vision tower's RoPE cannot be scaled.")
    return rope


def read_rope(config: Mapping[str, Any], theta: float, context: int) -> Rope:
    """From `rope_parameters`, or from `rope_theta` and `rope_scaling`. `theta` is the model's default."""
    given = rope_settings(config)
    original = "original_max_position_embeddings"
    values = {"rope_theta": config.get("rope_theta") or theta, original: context}
    values |= {key: value for key, value in given.items() if value is not None}
    values[original] = config.get(original) or values[original]
    kind = values.get("rope_type", values.get("type", "default"))
    if str(kind) not in _TYPES:
        raise ConfigError(f"RoPE type {kind!r} is not supported. These are: {', '.join(_TYPES)}.")
    if values.get("partial_rotary_factor", config.get("partial_rotary_factor")) not in (None, 1):
        raise ConfigError("A `partial_rotary_factor` other than 1 is not supported.")
    if kind == "yarn" and isinstance(values[original], int):
        values.setdefault("factor", context / values[original])
    return read(_TYPES[str(kind)], values | {"max_position_embeddings": context})
