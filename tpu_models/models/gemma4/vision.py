"""Gemma 4's tower: an image of any shape as a padded list of patches, which are pooled in squares."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from tpu_models.layers import Frozen, Init, Linear, RMSNorm, Spec
from tpu_models.layers.arrays import as_array, concrete
from tpu_models.layers.linear import Axis
from tpu_models.layers.mlp import ACTIVATIONS
from tpu_models.layers.norm import unit_rms
from tpu_models.layers.remat import call_block
from tpu_models.layers.rope import rotate
from tpu_models.layers.vision.blocks import Holder
from tpu_models.layers.vision.tower import SegmentAttention
from tpu_models.models.gemma4.config import TowerConfig
from weight_mapping import Rule
from weight_mapping.errors import InputError


class ClippedLinear(nnx.Module):
    """The smaller models bound its input and its output."""

    def __init__(self, config: TowerConfig, init: Init, inputs: Axis, outputs: Axis) -> None:
        self.linear = Linear(init, inputs, outputs)
        self.clips = config.use_clipped_linears
        if self.clips:
            self.input_min, self.output_min = (init((), Spec((), "-inf"), Frozen) for _ in range(2))
            self.input_max, self.output_max = (init((), Spec((), "inf"), Frozen) for _ in range(2))

    def __call__(self, x: jax.Array) -> jax.Array:
        if not self.clips:
            return self.linear(x)
        y = self.linear(jnp.clip(x, self.input_min[...], self.input_max[...]).astype(x.dtype))
        return jnp.clip(y, self.output_min[...], self.output_max[...]).astype(x.dtype)


class PatchAttention(SegmentAttention):
    def __init__(self, config: TowerConfig, init: Init) -> None:
        outer = ("embed", config.hidden_size)
        queries = ("heads", config.num_attention_heads * config.head_dim)
        keys = ("kv_heads", config.num_key_value_heads * config.head_dim)
        self.q_proj = ClippedLinear(config, init, outer, queries)
        self.k_proj = ClippedLinear(config, init, outer, keys)
        self.v_proj = ClippedLinear(config, init, outer, keys)
        self.o_proj = ClippedLinear(config, init, queries, outer)
        self.q_norm = RMSNorm(init, config.head_dim, config.rms_norm_eps)
        self.k_norm = RMSNorm(init, config.head_dim, config.rms_norm_eps)
        self.config = config

    def __call__(self, x_PD: jax.Array, angles: jax.Array, images_P: jax.Array, longest: int) -> jax.Array:
        size = self.config.head_dim

        def turned(y: jax.Array, gain: float) -> jax.Array:
            """Each coordinate turns its own half of a head."""
            return rotate(y.reshape(len(y), -1, 2, size // 2), angles, gain).reshape(y.shape)

        q, k, v = (
            each(x_PD).reshape(len(x_PD), -1, size) for each in (self.q_proj, self.k_proj, self.v_proj)
        )
        q = turned(self.q_norm(q), size**0.5)  # Undoes the scale of `attend`: this tower has none.
        k = turned(self.k_norm(k), 1.0)
        v = unit_rms(v, self.config.rms_norm_eps).astype(v.dtype)
        k, v = (jnp.repeat(y, q.shape[1] // y.shape[1], axis=1) for y in (k, v))
        return self.o_proj(self.attend(q, k, v, images_P, longest).reshape(len(x_PD), -1))


class PatchMLP(nnx.Module):
    def __init__(self, config: TowerConfig, init: Init) -> None:
        outer = ("embed", config.hidden_size)
        inner = ("mlp", config.intermediate_size)
        self.gate_proj = ClippedLinear(config, init, outer, inner)
        self.up_proj = ClippedLinear(config, init, outer, inner)
        self.down_proj = ClippedLinear(config, init, inner, outer)
        self.activation = config.hidden_activation

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down_proj(ACTIVATIONS[self.activation](self.gate_proj(x)) * self.up_proj(x))


class PatchBlock(nnx.Module):
    def __init__(self, config: TowerConfig, init: Init) -> None:
        norm = (init, config.hidden_size, config.rms_norm_eps)
        self.input_layernorm = RMSNorm(*norm)
        self.self_attn = PatchAttention(config, init)
        self.post_attention_layernorm = RMSNorm(*norm)
        self.pre_feedforward_layernorm = RMSNorm(*norm)
        self.mlp = PatchMLP(config, init)
        self.post_feedforward_layernorm = RMSNorm(*norm)

    def __call__(self, x: jax.Array, angles: jax.Array, images: jax.Array, *, longest: int) -> jax.Array:
        attended = self.self_attn(self.input_layernorm(x), angles, images, longest)
        x = x + self.post_attention_layernorm(attended)
        return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))


class Gemma4Tower(nnx.Module):
    def __init__(self, config: TowerConfig, init: Init) -> None:
        width = config.hidden_size
        self.config = config
        self.patch_embedder: Any = Holder(
            input_proj=Linear(init, (None, 3 * config.patch_size**2), ("embed", width)),
            position_embedding_table=init(
                (2, config.position_embedding_size, width), Spec((None, None, "embed"))
            ),
        )
        self.encoder: Any = Holder(
            layers=nnx.List([PatchBlock(config, init) for _ in range(config.num_hidden_layers)])
        )
        if config.standardize:
            self.std_bias = init((width,), Spec((None,), "zeros"), Frozen)
            self.std_scale = init((width,), Spec((None,), "ones"), Frozen)

    def __call__(
        self, patches_BPC: jax.Array, places_BP2: jax.Array, dtype: Any, remat: bool = False
    ) -> tuple[jax.Array, jax.Array]:
        """Float32 rows for each image in turn, and which of them are not padding. Padding's place is -1."""
        config = self.config
        count, length, _ = patches_BPC.shape
        live = (places_BP2 >= 0).any(-1).ravel()
        places_BP2 = jnp.maximum(places_BP2, 0)
        places = places_BP2.reshape(-1, 2)
        table = self.patch_embedder.position_embedding_table[...]
        x = self.patch_embedder.input_proj((2 * patches_BPC - 1).astype(dtype).reshape(count * length, -1))
        x = (x + table[0, places[:, 0]] + table[1, places[:, 1]]).astype(dtype)
        angles = places[:, None, :, None].astype(jnp.float32) * config.rope.frequencies(config.head_dim // 2)
        images = jnp.where(live, jnp.arange(count).repeat(length), -1)
        for index, layer in enumerate(self.encoder.layers):
            x = call_block(f"encoder.layers.{index}", layer, x, angles, images, remat=remat, longest=length)

        side = config.pooling_kernel_size
        each = length // side**2
        across = (places_BP2[..., 0].max(axis=1, keepdims=True) + 1) // side
        squares = places_BP2[..., 0] // side + across * (places_BP2[..., 1] // side)
        squares = jnp.where(live, squares.ravel() + images * each, -1)
        rows = jax.ops.segment_sum(x.astype(jnp.float32), squares, count * each)
        rows *= config.hidden_size**0.5 / side**2
        if config.standardize:
            rows = (rows - self.std_bias[...]) * self.std_scale[...]
        return rows, jax.ops.segment_sum(live.astype(int), squares, count * each) > 0


def checked(config: TowerConfig, pixel_values: Any, image_position_ids: Any) -> tuple[jax.Array, jax.Array]:
    """A processor's two arrays."""
    if image_position_ids is None:
        raise InputError("`pixel_values` needs `image_position_ids`, as the model's processor gives them.")
    patches = as_array(pixel_values)
    places = as_array(image_position_ids)
    numbers = 3 * config.patch_size**2
    pooled = config.pooling_kernel_size**2
    fits = patches.size and patches.shape[2:] == (numbers,) and patches.shape[1] % pooled == 0
    if not fits or not jnp.issubdtype(patches.dtype, jnp.floating):
        raise InputError(
            f"`pixel_values` must be floats [images, a multiple of {pooled}, {numbers}], as the model's "
            f"processor gives them, not {patches.dtype}{list(patches.shape)}."
        )
    wanted = (*patches.shape[:2], 2)
    if places.shape != wanted or not jnp.issubdtype(places.dtype, jnp.integer):
        raise InputError(
            f"`image_position_ids` must be integers {list(wanted)}, not {places.dtype}{list(places.shape)}."
        )
    if concrete(largest := places.max()) and largest >= config.position_embedding_size:
        raise InputError(f"`image_position_ids` must be below {config.position_embedding_size}.")
    return patches, places


_LAYER = "vision_tower.encoder.{L}."
_PARTS = "_proj.{part:linear.weight|input_min|input_max|output_min|output_max}"
RULES = (
    Rule("vision_tower.patch_embedder.{name:input_proj.weight|position_embedding_table}"),
    Rule(_LAYER + "self_attn.{p:q|k|v|o}" + _PARTS),
    Rule(_LAYER + "mlp.{p:gate|up|down}" + _PARTS),
    Rule(_LAYER + "self_attn.{p:q|k}_norm.weight"),
    Rule(_LAYER + "{name:input|post_attention|pre_feedforward|post_feedforward}_layernorm.weight"),
    Rule("vision_tower.std_{name:bias|scale}"),
    Rule("embed_vision.embedding_projection.weight"),
)
