"""Rotary position embeddings."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np

from tpu_models.fields import Positive, Size, read
from weight_mapping.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class Rope:
    """The plain rotation, and the base of the scaled ones."""

    rope_theta: Positive
    partial_rotary_factor: Annotated[float, 0, 1] = 1.0
    """The share of a head that is turned, from its start."""

    def rotary_size(self, head_size: int) -> int:
        """The `dim` of its frequencies, for heads of this size."""
        return int(head_size * self.partial_rotary_factor)

    def check(self, head_size: int) -> None:
        size = self.rotary_size(head_size)
        if size <= 0 or size % 2:
            share = " times `partial_rotary_factor`" * (size != head_size)
            raise ConfigError(f"The config is inconsistent: RoPE needs an even `head_dim`{share}.")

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
        frequencies = self.frequencies_for(self.rotary_size(x_TNH.shape[-1]), positions_T)
        angles = positions_T[..., None, None].astype(jnp.float32) * frequencies
        return rotate(x_TNH, angles, self.amplitude, adjacent=adjacent)


def rotate(x: jax.Array, angles: jax.Array, amplitude: float = 1.0, *, adjacent: bool = False) -> jax.Array:
    """Turn the pairs at the start of the last axis, one for each of `angles`. The rest stays."""
    if (size := 2 * angles.shape[-1]) < x.shape[-1]:
        turned = rotate(x[..., :size], angles, amplitude, adjacent=adjacent)
        return jnp.concatenate([turned, x[..., size:]], axis=-1)
    cos = jnp.cos(angles)
    sin = jnp.sin(angles)
    # XLA takes a sine for cheap, and repeats it for every head and layer. It keeps the result of a division.
    length = (cos * cos + sin * sin) / amplitude
    cos = cos / length
    sin = sin / length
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

        low = pair_making(self.beta_fast or 32)
        high = pair_making(self.beta_slow or 1)
        if self.truncate:
            low = math.floor(low)
            high = math.ceil(high)
        low = max(low, 0)
        high = min(high, dim - 1)
        slowed = np.clip((np.arange(dim // 2, dtype=np.float32) - low) / (high - low or 0.001), 0, 1)
        plain = super().frequencies(dim)
        return plain / self.factor * slowed + plain * (1 - slowed)


@dataclass(frozen=True, kw_only=True)
class ProportionalRope(Rope):
    """Has the pairs and frequencies of a whole head, and turns only the fastest `partial_rotary_factor`."""

    factor: Positive = 1.0

    def rotary_size(self, head_size: int) -> int:
        return head_size

    def frequencies(self, dim: int) -> np.ndarray:
        turned = np.arange(dim // 2) < self.partial_rotary_factor * dim // 2
        return super().frequencies(dim) * turned / self.factor


@dataclass(frozen=True, kw_only=True)
class LongRope(Rope):
    """LongRoPE (arXiv 2402.13753). A sequence beyond the original context takes the long factors throughout.

    A dense call goes by its largest position. An engine's step mixes sequences, so where one is long, its
    positions are `[T, 2]`: each token's own, and the last that its request can reach.
    """

    factor: Positive
    short_factor: tuple[Positive, ...]
    long_factor: tuple[Positive, ...]
    original_max_position_embeddings: Annotated[int, 2, 2**31 - 1]
    attention_factor: float | None = None

    @property
    def amplitude(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        return math.sqrt(1 + math.log(max(self.factor, 1), self.original_max_position_embeddings))

    def check(self, head_size: int) -> None:
        super().check(head_size)
        pairs = self.rotary_size(head_size) // 2
        if {len(self.short_factor), len(self.long_factor)} != {pairs}:
            raise ConfigError(f"The config's `short_factor` and `long_factor` need {pairs} values each.")

    def frequencies(self, dim: int, long: bool = False) -> np.ndarray:
        return super().frequencies(dim) / np.array(self.long_factor if long else self.short_factor, "f")

    def __call__(self, x_TNH: jax.Array, positions_T: jax.Array, *, adjacent: bool = False) -> jax.Array:
        last = positions_T.max() if x_TNH.ndim == 4 else jnp.zeros((), int)
        if positions_T.ndim == x_TNH.ndim - 1:
            positions_T, last = positions_T.T
        dim = self.rotary_size(x_TNH.shape[-1])
        is_long = last[..., None, None] >= self.original_max_position_embeddings
        frequencies = jnp.where(is_long, self.frequencies(dim, long=True), self.frequencies(dim))
        angles = positions_T[..., None, None].astype(jnp.float32) * frequencies
        return rotate(x_TNH, angles, self.amplitude, adjacent=adjacent)


_TYPES: dict[str, type[Rope]] = {
    "default": Rope,
    "dynamic": DynamicRope,
    "linear": LinearRope,
    "llama3": Llama3Rope,
    "longrope": LongRope,
    "proportional": ProportionalRope,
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


def read_rope(config: Mapping[str, Any], theta: float, context: int, partial: float | None = None) -> Rope:
    """From `rope_parameters`, or from `rope_theta` and `rope_scaling`.

    `theta` and `partial` are the model's defaults. With no `partial`, the model turns whole heads only.
    """
    given = rope_settings(config)
    original = "original_max_position_embeddings"
    values = {"rope_theta": config.get("rope_theta") or theta, original: context}
    values |= {key: value for key, value in given.items() if value is not None}
    values[original] = config.get(original) or values[original]
    kind = values.get("rope_type", values.get("type", "default"))
    if str(kind) not in _TYPES:
        raise ConfigError(f"RoPE type {kind!r} is not supported. These are: {', '.join(_TYPES)}.")
    share = config.get("partial_rotary_factor")
    share = values.setdefault("partial_rotary_factor", partial if share is None else share)
    if partial is None and kind != "proportional" and share not in (None, 1):
        raise ConfigError("This architecture takes no `partial_rotary_factor` other than 1.")
    if kind in ("yarn", "longrope") and isinstance(values[original], int) and values[original]:
        values.setdefault("factor", context / values[original])
    return read(_TYPES[str(kind)], values | {"max_position_embeddings": context})
