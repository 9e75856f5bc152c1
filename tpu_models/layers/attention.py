"""Grouped-query attention."""

from typing import Any, Literal

import jax
from flax import nnx

from tpu_models.cache import KV, CacheSpec, Full, Reach
from tpu_models.layers.config import DecoderConfig
from tpu_models.layers.linear import Linear, project
from tpu_models.layers.norm import Norm, RMSNorm
from tpu_models.layers.params import Init, Spec
from tpu_models.layers.passes import Pass
from tpu_models.layers.rope import Rope


class Attention(nnx.Module):
    """What is not given follows the config.

    Args:
        reach: How far back a token sees. By default, to the start.
        qk_norm: Each head of the queries and keys goes through a `norm` before RoPE.
        sinks: Each head has one more logit in its softmax, with a value of zero.
        qkv_bias: Whether the three input projections have biases.
        out_bias: Whether the output projection has one.
        rope: This layer's rotation, or None for none.
        scale: Multiplies the scores. By default it is one over the root of the head size.
        norm: The class of the queries' and keys' norms.
        softcap: Scores become `softcap * tanh(score / softcap)`.
        heads: The number and size of this layer's key heads.
        two_way: The tokens of one image also see the later ones among them.
        source: The index of an earlier layer, whose keys and values this one reads in place of its own.
    """

    lends: int | None = None
    """The layer's own index, if it is another's `source`. `CausalLM` sets it."""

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
        rope: Rope | Literal["config"] | None = "config",
        scale: float | None = None,
        norm: Norm = RMSNorm,
        softcap: float | None = None,
        heads: KV | None = None,
        two_way: bool = False,
        source: int | None = None,
    ) -> None:
        heads = heads or KV(config.kv_heads, config.head_size)
        outer = ("embed", config.hidden_size)
        queries = ("heads", config.num_attention_heads * heads.dim)
        keys = ("kv_heads", heads.heads * heads.dim)
        qkv_bias = config.attention_bias if qkv_bias is None else qkv_bias
        out_bias = config.attention_bias if out_bias is None else out_bias
        own = source is None
        self.q_proj = Linear(init, outer, queries, bias=qkv_bias)
        self.k_proj: Any = Linear(init, outer, keys, bias=qkv_bias) if own else None
        self.v_proj: Any = Linear(init, outer, keys, bias=qkv_bias) if own else None
        self.o_proj = Linear(init, queries, outer, bias=out_bias)
        self.q_norm = norm(init, heads.dim, config.rms_norm_eps) if qk_norm else None
        self.k_norm = norm(init, heads.dim, config.rms_norm_eps) if qk_norm and own else None
        sink = Spec(("heads",), "zeros", exact=True)
        self.sinks = init((config.num_attention_heads,), sink) if sinks else None
        self.rope: Any = config.rope if rope == "config" else rope
        self.scale = heads.dim**-0.5 if scale is None else scale
        self.cache = CacheSpec(heads, reach or Full(), softcap, two_way, source)

    def __call__(self, x: jax.Array, pass_: Pass) -> jax.Array:
        if self.cache.source is None:
            q, k, v = self.project(x)
            q, k = self.position(q, k, pass_.positions)
        else:
            q = self.by_head(self.q_proj(x), self.q_norm)
            q, _ = self.position(q, q, pass_.positions)
            k, v = pass_.shared[f"keys and values {self.cache.source}"]
        if self.lends is not None:
            pass_.shared[f"keys and values {self.lends}"] = (k, v)
        sinks = None if self.sinks is None else self.sinks[...]
        heads = pass_.attend(q, k, v, spec=self.cache, scale=self.scale, sinks_N=sinks)
        return self.o_proj(heads.reshape(*x.shape[:-1], -1))

    def project(self, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Queries, keys and values by head, before RoPE."""
        q, k, v = project(x, self.q_proj, self.k_proj, self.v_proj)
        return self.by_head(q, self.q_norm), self.by_head(k, self.k_norm), self.by_head(v)

    def by_head(self, y: jax.Array, norm: Any = None) -> jax.Array:
        y = y.reshape(*y.shape[:-1], -1, self.cache.stores.dim)
        return y if norm is None else norm(y)

    def position(self, q: jax.Array, k: jax.Array, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Make queries and keys depend on where their tokens are."""
        return (q, k) if self.rope is None else (self.rope(q, positions), self.rope(k, positions))
