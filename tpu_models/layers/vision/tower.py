"""What vision towers share: attention within segments, rotation by place, and rows that replace tokens."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from tpu_models.kernels.dense import MASKED, einsum
from tpu_models.layers.arrays import concrete
from tpu_models.layers.decoder import CausalLM
from tpu_models.layers.passes import Pass
from tpu_models.layers.rope import Rope
from weight_mapping.errors import InputError

_QUERY_TILE = 128


class VisionLM(CausalLM):
    """A decoder with a tower. The engine encodes by pieces: a tile, an image or a step of a video."""

    @property
    def feature_width(self) -> int:
        """Of the tower's rows: an embedding, and perhaps a term to add after each of the first layers."""
        return self.config.hidden_size

    def encode(self, *inputs: jax.Array) -> jax.Array:
        """The `[rows, feature_width]` that stand for pixels, from what `Processor.inputs` gives."""
        raise NotImplementedError

    def processor(self, folder: Path | None, vocabulary: Callable[[str], int | None]) -> Any:
        """The `Processor` that makes the tower's inputs, by the settings in a checkpoint's folder."""
        raise NotImplementedError

    def _pixels(self, name: str, values: Any, *shape: int) -> jax.Array:
        """One of the processor's arrays, checked, in the dtype of the model's activations."""
        values = values if isinstance(values, jax.Array) else np.asarray(values)
        if values.shape[1:] != shape or not values.size or not jnp.issubdtype(values.dtype, jnp.floating):
            raise InputError(
                f"`{name}` must be floats [n, {', '.join(map(str, shape))}], as the model's processor gives "
                f"them, not {values.dtype}{list(values.shape)}."
            )
        return jnp.asarray(values, self.embed_tokens.dtype)


class SegmentAttention(nnx.Module):
    """The base of a tower's attention layers."""

    def attend(
        self, q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array, longest: int
    ) -> jax.Array:
        """`segment_attention`, on inputs that may have a batch axis."""
        attend = partial(segment_attention, segments_P=segments, longest=longest)
        return (jax.vmap(attend) if q.ndim == 4 else attend)(q, k, v)


def place(x_BTD: jax.Array, chosen_BT: jax.Array, rows: jax.Array, kind: str, real: Any = None) -> jax.Array:
    """Put the rows, or the first `real` of them, in order at the chosen tokens.

    Under `jit`, counts that differ give NaN.
    """
    count = chosen_BT.sum()
    real = len(rows) if real is None else real
    if concrete(count) and concrete(real) and count != real:
        raise InputError(f"There are {count} {kind} tokens, but the pixels make {real} rows for them.")
    taken = rows[jnp.cumsum(chosen_BT).reshape(chosen_BT.shape) - 1]
    return jnp.where(count == real, jnp.where(chosen_BT[..., None], taken, x_BTD), jnp.nan)


def widen(x: jax.Array, width: int) -> jax.Array:
    """Embeddings padded with zeros to a tower's `feature_width`."""
    return jnp.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, width - x.shape[-1])])


def narrow(features: jax.Array, hidden_size: int, pass_: Pass) -> jax.Array:
    """The embeddings among these features. The pass gets the rest, to add to the first layers' outputs."""
    x, *later = jnp.split(features, features.shape[-1] // hidden_size, axis=-1)
    for layer, term in enumerate(later):
        pass_.add_after(layer, term)
    return x


def axial_angles(rope: Rope, places_P2: jax.Array, head_size: int) -> jax.Array:
    """`[P, 1, H / 2]`: each of a patch's two coordinates turns half of a head."""
    angles = places_P2[..., None].astype(jnp.float32) * rope.frequencies(head_size // 2)
    return angles.reshape(len(places_P2), 1, -1)


@partial(jax.jit, static_argnames="longest")
def segment_attention(
    q_PNH: jax.Array, k_PNH: jax.Array, v_PNH: jax.Array, segments_P: jax.Array, *, longest: int
) -> jax.Array:
    """Each row sees its own segment: at most `longest` neighbours. Segment -1 is padding, and gives 0.

    One tile of queries meets only the keys that can share a segment with it, so memory is linear in P.
    """
    count, heads, size = q_PNH.shape
    tile = min(_QUERY_TILE, longest, count)
    span = min(count, tile + 2 * longest)
    extra = -count % tile
    q_INTH = jnp.pad(q_PNH, ((0, extra), (0, 0), (0, 0))).reshape(-1, tile, heads, size).swapaxes(1, 2)
    k_NPH = k_PNH.swapaxes(0, 1)
    v_NPH = v_PNH.swapaxes(0, 1)

    def attend(query: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
        q_NTH, own_T, start = query
        k_NSH, v_NSH = (lax.dynamic_slice_in_dim(x, start, span, axis=1) for x in (k_NPH, v_NPH))
        seen = own_T[:, None] == lax.dynamic_slice_in_dim(segments_P, start, span)
        scores = jnp.where(seen, einsum("nth,nsh->nts", q_NTH, k_NSH) * size**-0.5, MASKED)
        return einsum("nts,nsh->nth", jax.nn.softmax(scores).astype(v_NSH.dtype), v_NSH)

    starts = np.clip(np.arange(0, count, tile) - longest, 0, count - span)
    result = lax.map(
        jax.checkpoint(attend), (q_INTH, jnp.pad(segments_P, (0, extra)).reshape(-1, tile), starts)
    )
    result = result.swapaxes(1, 2).reshape(-1, heads, size)[:count]
    return jnp.where(segments_P[:, None, None] < 0, 0, result).astype(q_PNH.dtype)
