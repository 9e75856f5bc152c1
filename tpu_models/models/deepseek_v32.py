"""DeepSeek V3.2 and GLM-5: DeepSeek V3, whose tokens attend only to those that an indexer picks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from flax import nnx

from tpu_models.cache import CacheSpec, Full, Indexed
from tpu_models.fields import Positive, Size
from tpu_models.layers import Block, CausalLM, GatedMLP, Init, LayerNorm, Linear, Pass
from tpu_models.layers.mla import LatentAttention
from tpu_models.models import deepseek_v3
from tpu_models.models.architecture import Architecture, Rules
from tpu_models.models.deepseek_v3 import DeepseekMoe, DeepseekV3Config, prediction
from weight_mapping import Rule

_KEY_EPS = 1e-6


@dataclass(frozen=True, kw_only=True)
class DeepseekV32Config(DeepseekV3Config):
    max_position_embeddings: Size = 163840
    q_lora_rank: Size = 1536
    index_topk: Size = 2048
    index_head_dim: Size = 128
    index_n_heads: Size = 64
    indexer_rope_interleave: bool = False
    mlp_layer_types: tuple[Literal["dense", "sparse"], ...] = ()

    def check(self) -> None:
        super().check()
        self.require_each_layer("mlp_layer_types")
        self.require(
            self.index_head_dim >= self.qk_rope_head_dim, "`qk_rope_head_dim` exceeds `index_head_dim`"
        )

    def has_experts(self, layer: int) -> bool:
        types = self.mlp_layer_types
        return types[layer] == "sparse" if types else layer >= self.first_k_dense_replace

    def picks(self, layer: int) -> bool:
        """Whether that layer has an indexer. One without takes the picks of the layer before."""
        return True


@dataclass(frozen=True, kw_only=True)
class Glm5Config(DeepseekV32Config):
    max_position_embeddings: Size = 202752
    rms_norm_eps: Positive = 1e-5
    q_lora_rank: Size = 2048
    qk_nope_head_dim: Size = 192
    v_head_dim: Size = 256
    n_group: Size = 1
    topk_group: Size = 1
    index_n_heads: Size = 32
    indexer_rope_interleave: bool = True
    indexer_types: tuple[Literal["full", "shared"], ...] = ()
    index_topk_freq: int = 1
    index_skip_topk_offset: int = 2

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> Self:
        pattern = values.get("index_topk_pattern")
        if isinstance(pattern, str):
            pattern = [{"F": "full", "S": "shared"}.get(letter, letter) for letter in pattern]
        return super().read({**values, "indexer_types": values.get("indexer_types") or pattern})

    def check(self) -> None:
        super().check()
        self.require_each_layer("indexer_types")
        self.require(self.picks(0), "the first layer must have an indexer")

    def picks(self, layer: int) -> bool:
        if self.indexer_types:
            return self.indexer_types[layer] == "full"
        return max(layer - self.index_skip_topk_offset + 1, 0) % max(self.index_topk_freq, 1) == 0


class Indexer(nnx.Module):
    """Scores earlier tokens with small heads that share one key. It takes no gradient."""

    def __init__(self, config: DeepseekV32Config, init: Init) -> None:
        outer = ("embed", config.hidden_size)
        self.wq_b = Linear(
            init, (None, config.q_lora_rank), (None, config.index_n_heads * config.index_head_dim)
        )
        self.wk = Linear(init, outer, (None, config.index_head_dim))
        self.k_norm = LayerNorm(init, config.index_head_dim, _KEY_EPS)
        self.weights_proj = Linear(init, outer, (None, config.index_n_heads))
        self.config = config

    def __call__(self, x: jax.Array, q_latent: jax.Array, positions: jax.Array) -> tuple[jax.Array, ...]:
        """Queries, the key and each head's weight. Factors that change no ranking are left out."""
        config = self.config

        def turned(y: jax.Array) -> jax.Array:
            y = y.reshape(*x.shape[:-1], -1, config.index_head_dim)
            rotary, plain = jnp.split(y, [config.qk_rope_head_dim], axis=-1)
            rotary = config.rope(rotary, positions, adjacent=config.indexer_rope_interleave)
            return jnp.concatenate([rotary, plain], axis=-1)

        k = self.wk(x)
        weights = self.weights_proj(x, jnp.float32)
        return jax.lax.stop_gradient((turned(self.wq_b(q_latent)), turned(self.k_norm(k)), weights))


class SparseAttention(LatentAttention):
    def __init__(self, config: DeepseekV32Config, init: Init, *, picks: bool = True) -> None:
        super().__init__(config, init)
        self.indexer = Indexer(config, init) if picks else None
        latent = self.cache.stores
        self.cache = CacheSpec(
            Indexed(latent.dim, latent.value_dim, config.index_head_dim, config.index_topk), Full()
        )

    def choose_keys(self, x: jax.Array, q_latent: jax.Array, pass_: Pass) -> None:
        if self.indexer is not None:
            pass_.pick(*self.indexer(x, q_latent, pass_.positions), spec=self.cache)


def build(config: DeepseekV32Config, init: Init) -> CausalLM:
    def block(index: int) -> Block:
        mlp = DeepseekMoe(config, init) if config.has_experts(index) else GatedMLP(config, init)
        return Block(config, init, SparseAttention(config, init, picks=config.picks(index)), mlp)

    return CausalLM(config, init, [block(index) for index in range(config.num_hidden_layers)])


def rules(config: DeepseekV32Config) -> Rules:
    return (
        *deepseek_v3.rules(config),
        Rule("{L}.self_attn.indexer.{module:wq_b|wk|k_norm|weights_proj}.{kind:weight|bias}"),
    )


_MTP = prediction(SparseAttention)
DEEPSEEK_V32 = Architecture(
    ("DeepseekV32ForCausalLM", "deepseek_v32"), DeepseekV32Config, build, rules, prediction=_MTP
)
GLM5 = Architecture(("GlmMoeDsaForCausalLM", "glm_moe_dsa"), Glm5Config, build, rules, prediction=_MTP)
