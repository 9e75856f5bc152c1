"""Grouped-query attention."""

import jax
from flax import nnx

from tpu_models.cache import KV, CacheSpec, Full, Reach
from tpu_models.layers.config import DecoderConfig
from tpu_models.layers.linear import Linear, project
from tpu_models.layers.norm import RMSNorm
from tpu_models.layers.params import Init, Spec
from tpu_models.layers.passes import Pass


class Attention(nnx.Module):
    """Biases follow the config unless `qkv_bias` or `out_bias` says otherwise."""

    def __init__(
        self,
        config: DecoderConfig,
        init: Init,
        *,
        reach: Reach | None = None,
        qk_norm: bool = False,
        sinks: bool = False,
        qkv_bias: bool | None = None,
        out_bias: bool | None = None,
    ) -> None:
        size, heads = config.head_size, config.num_attention_heads
        outer = ("embed", config.hidden_size)
        queries, keys = ("heads", heads * size), ("kv_heads", config.kv_heads * size)
        qkv_bias, out_bias = (
            config.attention_bias if bias is None else bias for bias in (qkv_bias, out_bias)
        )
        self.q_proj = Linear(init, outer, queries, bias=qkv_bias)
        self.k_proj = Linear(init, outer, keys, bias=qkv_bias)
        self.v_proj = Linear(init, outer, keys, bias=qkv_bias)
        self.o_proj = Linear(init, queries, outer, bias=out_bias)
        self.q_norm = RMSNorm(init, size, config.rms_norm_eps) if qk_norm else None
        self.k_norm = RMSNorm(init, size, config.rms_norm_eps) if qk_norm else None
        self.sinks = init((heads,), Spec(("heads",), "zeros", exact=True)) if sinks else None
        self.rope = config.rope
        self.cache = CacheSpec(KV(config.kv_heads, size), reach or Full())

    def __call__(self, x: jax.Array, pass_: Pass) -> jax.Array:
        size = self.cache.stores.dim
        q, k, v = (
            y.reshape(*x.shape[:-1], -1, size) for y in project(x, self.q_proj, self.k_proj, self.v_proj)
        )
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = self.position(q, k, pass_.positions)
        sinks = None if self.sinks is None else self.sinks[...]
        heads = pass_.attend(q, k, v, spec=self.cache, scale=size**-0.5, sinks_N=sinks)
        return self.o_proj(heads.reshape(*x.shape[:-1], -1))

    def position(self, q: jax.Array, k: jax.Array, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Make queries and keys depend on where their tokens are."""
        return self.rope(q, positions), self.rope(k, positions)
