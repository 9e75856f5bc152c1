"""The decoder: a stack of blocks between an embedding and a head."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from tpu_models.cache import CacheSpec
from tpu_models.layers import summary
from tpu_models.layers.config import DecoderConfig
from tpu_models.layers.linear import Embedding, Linear
from tpu_models.layers.norm import RMSNorm
from tpu_models.layers.params import Init
from tpu_models.layers.passes import DensePass, Pass
from weight_mapping.errors import InputError


class Block(nnx.Module):
    """Attention, then a feed-forward layer, each behind a norm and added to the stream."""

    def __init__(
        self, config: DecoderConfig, init: Init, self_attn: Any, mlp: Any, mlp_name: str = "mlp"
    ) -> None:
        self.input_layernorm = RMSNorm(init, config.hidden_size, config.rms_norm_eps)
        self.self_attn = self_attn
        self.post_attention_layernorm = RMSNorm(init, config.hidden_size, config.rms_norm_eps)
        self.mlp_name = mlp_name
        setattr(self, mlp_name, mlp)

    def __call__(self, x: jax.Array, pass_: Pass) -> jax.Array:
        with jax.named_scope("self_attn"):
            x = x + self.self_attn(self.input_layernorm(x), pass_)
        with jax.named_scope(self.mlp_name):
            return x + getattr(self, self.mlp_name)(self.post_attention_layernorm(x), pass_.live)


class CausalLM(nnx.Module):
    origin: Any = None
    """Where the loader found the model."""
    towers: tuple[str, ...] = ()
    """The attributes that hold its encoders."""

    def __init__(self, config: DecoderConfig, init: Init, layers: Sequence[Block]) -> None:
        self.config = config
        self.embed_tokens = Embedding(init, config.vocab_size, config.hidden_size)
        self.layers = nnx.List(layers)
        self.norm = RMSNorm(init, config.hidden_size, config.rms_norm_eps)
        axes = ("embed", config.hidden_size), ("vocab", config.vocab_size)
        self.lm_head = None if config.tie_word_embeddings else Linear(init, *axes)

    def __call__(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        *,
        position_ids: Any = None,
        segment_ids: Any = None,
        remat: bool = False,
        **others: Any,
    ) -> jax.Array:
        """Float32 logits `[B, T, vocab]` for integer tokens `[B, T]`.

        `attention_mask` is zero at padding. Tokens with different `segment_ids` do not see each other, which
        packs several sequences in a row. Token types are accepted because processors return them.
        With `remat`, a gradient keeps only each layer's input, and computes the layer again.
        """
        tokens = self._checked(input_ids, others, attention_mask=attention_mask, segment_ids=segment_ids)
        pass_ = DensePass.of(tokens.shape, attention_mask, position_ids, segment_ids, remat)
        return self.logits(self.decode(self.embed(tokens), pass_))

    def embed(self, tokens: jax.Array) -> jax.Array:
        with jax.named_scope("embed_tokens"):
            return self.embed_tokens(tokens)

    def decode(self, x: jax.Array, pass_: Pass) -> jax.Array:
        """Every layer and the final norm."""
        for index, layer in enumerate(self.layers):
            x = pass_.run(index, layer, x)
        return self.norm(x)

    def logits(self, x: jax.Array) -> jax.Array:
        with jax.named_scope("lm_head"):
            return self.embed_tokens.attend(x) if self.lm_head is None else self.lm_head(x, jnp.float32)

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]:
        return tuple(layer.self_attn.cache for layer in self.layers)

    def __repr__(self) -> str:
        return summary.as_text(self)

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return summary.as_html(self)

    def _checked(self, input_ids: Any, others: Mapping[str, Any], **alike: Any) -> jax.Array:
        for name, value in others.items():
            if value is not None and name not in ("mm_token_type_ids", "token_type_ids"):
                raise InputError(
                    f"This model takes no `{name}`{'' if self.towers else ': it reads text only'}."
                )
        tokens = input_ids if isinstance(input_ids, jax.Array) else np.asarray(input_ids)
        if tokens.ndim != 2 or not tokens.size or not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise InputError(
                f"Tokens must be integers [batch, length], not {tokens.dtype}{list(tokens.shape)}."
            )
        for name, array in alike.items():
            if array is not None and np.shape(array) != tokens.shape:
                raise InputError(f"`{name}` is {list(np.shape(array))}, and the tokens {list(tokens.shape)}.")
        # Traced ids cannot be checked: the embedding gives NaN for those out of range.
        if not isinstance(tokens, jax.core.Tracer) and getattr(tokens, "is_fully_addressable", True):
            ids, size = np.asarray(tokens), self.config.vocab_size
            if (wrong := ids[(ids < 0) | (ids >= size)]).size:
                raise InputError(f"Token id {wrong[0]} is outside the vocabulary, 0 to {size - 1}.")
        return jnp.asarray(tokens)
