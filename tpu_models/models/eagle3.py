"""Eagle3 (arXiv 2503.01840): a small draft that guesses a target's next tokens from its hidden states."""

from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx

from tpu_models.cache import CacheSpec
from tpu_models.fields import Count, Size
from tpu_models.layers import Attention, Block, Frozen, GatedMLP, Init, Linear, RMSNorm, Spec
from tpu_models.layers.linear import Embedding
from tpu_models.layers.passes import Pass
from tpu_models.models.architecture import ATTENTION, DECODER, GATED_MLP, QK_NORM, Rules
from tpu_models.models.qwen2 import Qwen2Config
from weight_mapping import Ignore, Rule

RULES: Rules = (
    *(*DECODER, *ATTENTION, *QK_NORM, *GATED_MLP),
    Rule("{module:fc|input_norm}.weight"),
    Rule("fc_norm.{tap}.weight"),
    Rule("{L}.hidden_norm.weight"),
    Rule("d2t"),
    Ignore("t2d", why="follows from d2t"),
)


@dataclass(frozen=True, kw_only=True)
class Eagle3Config(Qwen2Config):
    """`vocab_size` is the target's. Keys have the meaning that vLLM gives them."""

    model_type: Literal["llama", "qwen3"] = "llama"
    max_position_embeddings: Size = 2048
    mlp_bias: bool = False
    draft_vocab_size: Size
    target_hidden_size: Size
    eagle_aux_hidden_state_layer_ids: tuple[Count, ...]
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False

    def check(self) -> None:
        super().check()
        self.require(not (self.fc_norm and self.norm_before_fc), "`fc_norm` excludes `norm_before_fc`")
        self.require(self.draft_vocab_size <= self.vocab_size, "`draft_vocab_size` exceeds `vocab_size`")


class JoiningBlock(Block):
    """The first layer. Its input is a token's embedding and a hidden state, side by side."""

    def __init__(self, config: Eagle3Config, init: Init, self_attn: Attention, mlp: GatedMLP) -> None:
        super().__init__(config, init, self_attn, mlp)
        self.hidden_norm = RMSNorm(init, config.hidden_size, config.rms_norm_eps)
        self.norm_before_residual = config.norm_before_residual
        for name in ("q_proj", "k_proj", "v_proj"):
            narrow = getattr(self_attn, name).weight
            axes = ("embed", 2 * config.hidden_size), (narrow.spec.axes[0], narrow.get_value().shape[0])
            setattr(self_attn, name, Linear(init, *axes, bias=config.attention_bias))

    def __call__(self, x: jax.Array, pass_: Pass) -> jax.Array:
        embedded, hidden = jnp.split(x, 2, axis=-1)
        normed = self.hidden_norm(hidden)
        attended = self.self_attn(jnp.concatenate([self.input_layernorm(embedded), normed], axis=-1), pass_)
        x = (normed if self.norm_before_residual else hidden) + attended
        return x + getattr(self, self.mlp_name)(self.post_attention_layernorm(x))


class Eagle3(nnx.Module):
    """Position i pairs the target's taps at i with the embedding of token i + 1, and predicts token i + 2.

    `embed_tokens` and `lm_head` are None where the draft borrows the target's.
    """

    def __init__(
        self, config: Eagle3Config, init: Init, *, embedding: bool = False, head: bool = True
    ) -> None:
        def block(index: int) -> Block:
            attention = Attention(
                config, init, reach=config.reach(index), qk_norm=config.model_type == "qwen3"
            )
            mlp = GatedMLP(config, init, bias=config.mlp_bias)
            return (Block if index else JoiningBlock)(config, init, attention, mlp)

        self.config = config
        width = config.hidden_size
        tap = config.target_hidden_size
        eps = config.rms_norm_eps
        joined = len(self.taps) * tap
        tokens = config.draft_vocab_size
        self.embed_tokens = Embedding(init, config.vocab_size, width) if embedding else None
        self.input_norm = RMSNorm(init, joined, eps) if config.norm_before_fc else None
        self.fc_norm = nnx.List([RMSNorm(init, tap, eps) for _ in self.taps]) if config.fc_norm else None
        self.fc = Linear(init, (None, joined), ("embed", width))
        self.layers = nnx.List([block(index) for index in range(config.num_hidden_layers)])
        self.norm = RMSNorm(init, width, eps)
        self.lm_head = Linear(init, ("embed", width), ("vocab", tokens)) if head else None
        offsets = jax.ShapeDtypeStruct((tokens,), jnp.int32)
        self.d2t = Frozen(offsets, spec=Spec((None,), "zeros")) if tokens < config.vocab_size else None

    @property
    def taps(self) -> tuple[int, ...]:
        """The target's layers whose inputs are joined. One past the last is the input of its final norm."""
        return self.config.eagle_aux_hidden_state_layer_ids

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]:
        return tuple(layer.self_attn.cache for layer in self.layers)

    def fuse(self, taps: jax.Array) -> jax.Array:
        """The joined taps, as a hidden state of the draft."""
        if self.input_norm is not None:
            taps = self.input_norm(taps)
        if self.fc_norm is not None:
            parts = zip(self.fc_norm, jnp.split(taps, len(self.taps), axis=-1), strict=True)
            taps = jnp.concatenate([norm(part) for norm, part in parts], axis=-1)
        return self.fc(taps)

    def step(self, embedded: jax.Array, hidden: jax.Array, pass_: Pass) -> tuple[jax.Array, jax.Array]:
        """The state that `logits` takes, and the `hidden` of the next step."""
        x = jnp.concatenate([embedded, hidden], axis=-1)
        for index, layer in enumerate(self.layers):
            x = pass_.run(index, layer, x)
        normed = self.norm(x)
        return normed, normed if self.config.norm_output else x

    def logits(self, x: jax.Array) -> jax.Array:
        """Float32, over the draft's vocabulary. With no `lm_head`, the target's `logits` takes its place."""
        assert self.lm_head is not None
        return self.lm_head(x, jnp.float32)

    def target_ids(self, draft_ids: jax.Array) -> jax.Array:
        return draft_ids if self.d2t is None else draft_ids + self.d2t[...][draft_ids]


def default_taps(layers: int) -> tuple[int, ...]:
    """An early, a middle and a late layer of a target that has so many."""
    return tuple(sorted(min(max(tap, 0), layers - 1) for tap in (2, layers // 2, layers - 3)))
