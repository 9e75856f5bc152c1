"""Multi-head latent attention (arXiv 2405.04434)."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from quantization.ops import round_activations
from tpu_models.cache import CacheSpec, Full, Latent
from tpu_models.fields import Size
from tpu_models.kernels.base import UpWeights
from tpu_models.layers.config import DecoderConfig
from tpu_models.layers.linear import Linear, PerHeadLinear, project
from tpu_models.layers.norm import RMSNorm
from tpu_models.layers.params import Init
from tpu_models.layers.passes import PagedPass, Pass
from tpu_models.layers.rope import YarnRope

_LATENT_EPS = 1e-6  # transformers does not give these two norms the config's value.


@dataclass(frozen=True, kw_only=True)
class LatentConfig(DecoderConfig):
    q_lora_rank: Size | None = 1536
    kv_lora_rank: Size = 512
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Size = 64
    v_head_dim: Size = 128
    rope_interleave: bool = True

    @property
    def head_size(self) -> int:
        return self.qk_rope_head_dim


class UpProjection(Linear):
    """From the latent to each head's key and value."""

    packable = False  # An engine packs its two halves instead.


class Absorbed(nnx.Module):
    """The up-projection, split so that it applies to queries and to results and never to the cache."""

    def __init__(self, init: Init, up: UpProjection, heads: int, key_size: int) -> None:
        def split(up: UpProjection) -> tuple[jax.Array, jax.Array]:
            weight = up.merged().astype(init.dtype)
            keys, values = jnp.split(weight.reshape(heads, -1, weight.shape[1]), [key_size], axis=1)
            return keys, values.swapaxes(1, 2)

        abstract = isinstance(jax.tree.leaves(up)[0], jax.ShapeDtypeStruct)
        keys, values = jax.eval_shape(split, up) if abstract else split(up)
        self.keys = PerHeadLinear(init, keys)
        self.values = PerHeadLinear(init, values)
        self.activations = up.activations


class LatentAttention(nnx.Module):
    def __init__(self, config: LatentConfig, init: Init) -> None:
        heads = config.num_attention_heads
        plain = config.qk_nope_head_dim
        rotary = config.qk_rope_head_dim
        outer = ("embed", config.hidden_size)
        queries = ("heads", heads * (plain + rotary))
        rank = config.kv_lora_rank
        bias = config.attention_bias
        if config.q_lora_rank is None:
            self.q_proj = Linear(init, outer, queries)
        else:
            self.q_a_proj = Linear(init, outer, (None, config.q_lora_rank), bias=bias)
            self.q_a_layernorm = RMSNorm(init, config.q_lora_rank, _LATENT_EPS)
            self.q_b_proj = Linear(init, (None, config.q_lora_rank), queries)
        self.kv_a_proj_with_mqa = Linear(init, outer, (None, rank + rotary), bias=bias)
        self.kv_a_layernorm = RMSNorm(init, rank, _LATENT_EPS)
        self.kv_b_proj: UpProjection | Absorbed = UpProjection(
            init, (None, rank), ("heads", heads * (plain + config.v_head_dim))
        )
        self.o_proj = Linear(init, ("heads", heads * config.v_head_dim), outer, bias=bias)
        self.config = config
        self.init = init
        self.cache = CacheSpec(Latent(rank + rotary, rank), Full())
        self.scale = (plain + rotary) ** -0.5
        if isinstance(config.rope, YarnRope):
            self.scale *= config.rope.gain(config.rope.mscale_all_dim) ** 2

    def prepare_for_serving(self) -> None:
        """An engine calls this on its own copy of the model."""
        if isinstance(self.kv_b_proj, UpProjection):
            heads = self.config.num_attention_heads
            plain = self.config.qk_nope_head_dim
            self.kv_b_proj = Absorbed(self.init, self.kv_b_proj, heads, plain)

    def __call__(self, x: jax.Array, pass_: Pass) -> jax.Array:
        config = self.config
        up = self.kv_b_proj
        by_head = (*x.shape[:-1], config.num_attention_heads, -1)
        if config.q_lora_rank is None:
            q, kv = project(x, self.q_proj, self.kv_a_proj_with_mqa)
        else:
            q, kv = project(x, self.q_a_proj, self.kv_a_proj_with_mqa)
            q = self.q_a_layernorm(q)
            self.choose_keys(x, q, pass_)
            q = self.q_b_proj(q)
        q, q_rotary = jnp.split(q.reshape(by_head), [config.qk_nope_head_dim], axis=-1)
        latent, k_rotary = jnp.split(kv[..., None, :], [config.kv_lora_rank], axis=-1)
        latent = self.kv_a_layernorm(latent)
        q_rotary = config.rope(q_rotary, pass_.positions, adjacent=config.rope_interleave)
        k_rotary = config.rope(k_rotary, pass_.positions, adjacent=config.rope_interleave)

        if isinstance(up, Absorbed):
            latent = round_activations(latent, up.activations) if up.activations else latent
            heads = self._attend_to_latents(up, q, q_rotary, _joined(latent, k_rotary), pass_)
        else:
            k, v = jnp.split(up(latent).reshape(by_head), [config.qk_nope_head_dim], axis=-1)
            k = _joined(k, jnp.broadcast_to(k_rotary, q_rotary.shape))
            heads = pass_.attend(_joined(q, q_rotary), k, v, spec=self.cache, scale=self.scale)
        return self.o_proj(heads.reshape(*x.shape[:-1], -1))

    def choose_keys(self, x: jax.Array, q_latent: jax.Array, pass_: Pass) -> None:
        """A sparse subclass has the pass pick them here."""

    def _attend_to_latents(
        self, up: Absorbed, q: jax.Array, q_rotary: jax.Array, k: jax.Array, pass_: Pass
    ) -> jax.Array:
        """Absorbing suits a few queries. For a large step a backend may expand the cache as it reads it."""
        how: dict[str, Any] = {"spec": self.cache, "scale": self.scale}
        if isinstance(pass_, PagedPass):
            weights = UpWeights(up.keys.weight.get_value(), up.values.weight.get_value())
            whole = _joined(q, q_rotary)
            (pages,) = pass_.pools
            (batch,) = pass_.batches
            if pass_.backend.expands(whole, weights, pages, batch, self.cache):
                heads, pass_.pools[0] = pass_.backend.attend_expanded(whole, k, weights, pages, batch, **how)
                return heads
        return up.values(pass_.attend(_joined(up.keys(q), q_rotary), k, None, **how))


def _joined(plain: jax.Array, rotary: jax.Array) -> jax.Array:
    return jnp.concatenate([plain, rotary], axis=-1)
