"""The decoder: a stack of blocks between an embedding and a head."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from tpu_models.cache import LayerSpec
from tpu_models.kernels.dense import capped
from tpu_models.layers import summary
from tpu_models.layers.arrays import concrete
from tpu_models.layers.config import DecoderConfig
from tpu_models.layers.linear import Embedding, LearnedPositions, Linear
from tpu_models.layers.masked import Cache, CachedPass, MaskedPass
from tpu_models.layers.norm import Norm, RMSNorm
from tpu_models.layers.params import Init
from tpu_models.layers.passes import DensePass, Pass, RecordingPass
from weight_mapping.errors import ConfigError, InputError

Readout = str | Sequence[str] | Callable[[jax.Array, DensePass], Any]

_NO_CACHE = "pass `cache=tpu_models.init_cache(...)`, or generate with `tpu_models.LLM`"
_ADVICE = {
    "use_cache": _NO_CACHE,
    "past_key_values": _NO_CACHE,
    "cache_position": _NO_CACHE,
    "labels": "`tpu_models.loss` does",
    "output_hidden_states": 'pass `readout="hidden"`, or a list of blocks such as `readout=["layers.0"]`',
    "output_attentions": "`tpu_models.capture` gives attention weights",
    "output_router_logits": "`tpu_models.capture` gives a router's output",
    "return_dict": "a call returns the logits themselves",
    "logits_to_keep": 'pass `readout="hidden"`, and give the rows that you need to `model.logits`',
}
"""For arguments of transformers' models."""


class Block(nnx.Module):
    """Attention, then a feed-forward layer, each behind a `norm` and added to the stream.

    The two are the attributes `mixer_name` and `mlp_name`, as the checkpoint calls them.
    """

    self_attn: Any
    mlp: Any

    def __init__(
        self,
        config: DecoderConfig,
        init: Init,
        self_attn: Any,
        mlp: Any,
        mlp_name: str = "mlp",
        *,
        norm: Norm = RMSNorm,
        mixer_name: str = "self_attn",
    ) -> None:
        self.input_layernorm = norm(init, config.hidden_size, config.rms_norm_eps)
        self.mixer_name = mixer_name
        setattr(self, mixer_name, self_attn)
        self.post_attention_layernorm = norm(init, config.hidden_size, config.rms_norm_eps)
        self.mlp_name = mlp_name
        setattr(self, mlp_name, mlp)

    def __call__(self, x: jax.Array, pass_: Pass) -> jax.Array:
        with jax.named_scope(self.mixer_name):
            x = x + mixer_of(self)(self.input_layernorm(x), pass_)
        with jax.named_scope(self.mlp_name):
            return x + getattr(self, self.mlp_name)(self.post_attention_layernorm(x), pass_.live)


def mixer_of(block: Any) -> Any:
    """The layer of a block through which tokens see each other."""
    return getattr(block, getattr(block, "mixer_name", "self_attn"))


class CausalLM(nnx.Module):
    origin: Any = None
    """Where the loader found the model."""
    towers: tuple[str, ...] = ()
    """The attributes that hold its encoders."""
    displaced: Any = None
    """The base model's weights whose places an adapter's files have taken, if there are any."""
    task: str = "generate"
    """Or `embed` for a model without a head, or `classify` for one whose head is `score`."""
    score: Linear
    pad_token_id: int | None = None
    """A classifier reads the last token that is not this one."""

    def __init__(
        self,
        config: DecoderConfig,
        init: Init,
        layers: Sequence[Block],
        *,
        norm: Norm = RMSNorm,
        embed_scale: float = 1.0,
        softcap: float | None = None,
        learned_positions: bool = False,
    ) -> None:
        """`softcap` bounds the logits. `learned_positions` adds `embed_positions` to the embeddings."""
        width = config.hidden_size
        self.config = config
        self.embed_tokens = Embedding(init, config.vocab_size, width, embed_scale, config.pad_token_id)
        self.embed_positions = (
            LearnedPositions(init, config.max_position_embeddings, width) if learned_positions else None
        )
        self.layers = nnx.List(layers)
        self.norm = norm(init, width, config.rms_norm_eps)
        axes = ("embed", width), ("vocab", config.vocab_size)
        self.lm_head = None if config.tie_word_embeddings else Linear(init, *axes)
        self.softcap = softcap
        _connect_sources([mixer_of(layer) for layer in layers])

    def __call__(
        self,
        input_ids: Any = None,
        attention_mask: Any = None,
        *,
        position_ids: Any = None,
        segment_ids: Any = None,
        remat: bool = False,
        readout: Readout = "logits",
        cache: Cache | None = None,
        **inputs: Any,
    ) -> Any:
        """Float32 logits `[B, T, vocab]` for integer tokens `[B, T]`, or what `readout` asks for.

        A classifier gives `[B, labels]`, for each row's last token that is not padding.

        Args:
            input_ids: The tokens.
            attention_mask: One at tokens and zero at padding. Or bool `[B, 1, T, T]`, which says what each
                token sees, in place of the causal mask.
            position_ids: By default they count from zero in each sequence.
            segment_ids: Tokens with different ones do not see each other, which packs sequences in a row.
            remat: A gradient keeps only each layer's input, and computes the layer again.
            readout: `logits`; `hidden`, the states `[B, T, D]` after the final norm; a list of blocks such
                as `["layers.3"]`, for a dict of their outputs; or a function of the hidden states and the
                `DensePass`, whose result is returned.
            cache: From `init_cache`. The tokens follow those that it holds, and the result is a pair with
                the new cache.
            inputs: `inputs_embeds` in place of the tokens' embeddings, and what else the model's processor
                returns, such as `pixel_values`.
        """
        taps = self._taps(readout)
        own_mask = attention_mask if np.ndim(attention_mask) == 4 else None
        _check_combination(own_mask, segment_ids, cache, len(self.layers))
        tokens = _stand_ins(inputs.get("inputs_embeds")) if input_ids is None else input_ids
        padding = attention_mask if own_mask is None else None
        x, pass_ = self.prepare(
            tokens, padding, position_ids=position_ids, segment_ids=segment_ids, remat=remat, **inputs
        )
        if input_ids is None:
            pass_.tokens = None
        if own_mask is not None:
            pass_ = MaskedPass.around(pass_, own_mask)
        if cache is None:
            return self._read(x, pass_, readout, taps)
        pass_ = CachedPass.resuming(pass_, cache, has_positions=position_ids is not None)
        return self._read(x, pass_, readout, taps), pass_.cache

    def _read(self, x: jax.Array, pass_: DensePass, readout: Readout, taps: dict[str, int] | None) -> Any:
        if taps is not None:
            recording = RecordingPass.around(pass_)
            self.decode(x, recording)
            return {name: recording.outputs[index] for name, index in taps.items()}
        hidden = self.decode(x, pass_)
        if callable(readout):
            return readout(hidden, pass_)
        if readout == "hidden":
            return hidden
        return self.logits(self._last(hidden, pass_) if self.task == "classify" else hidden)

    def prepare(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        *,
        position_ids: Any = None,
        segment_ids: Any = None,
        remat: bool = False,
        inputs_embeds: Any = None,
        **others: Any,
    ) -> tuple[jax.Array, DensePass]:
        """A processor's inputs as what `decode` takes: embeddings, and a pass that holds their positions.

        A model with a tower overrides this, and puts the tower's rows among the embeddings.
        """
        self._refuse(others)
        tokens = self._checked(input_ids, attention_mask=attention_mask, segment_ids=segment_ids)
        if inputs_embeds is None:
            x = self.embed(tokens)
        else:
            x = jnp.asarray(inputs_embeds)
            wanted = [*tokens.shape, self.config.hidden_size]
            if list(x.shape) != wanted or not jnp.issubdtype(x.dtype, jnp.floating):
                raise InputError(f"`inputs_embeds` must be floats {wanted}, not {x.dtype}{list(x.shape)}.")
            x = x.astype(self.embed_tokens.dtype)
        x = _checked_by_mask(x, attention_mask)
        pass_ = DensePass.of(tokens.shape, attention_mask, position_ids, segment_ids, remat)
        pass_.tokens = tokens
        if self.embed_positions is not None:
            self.embed_positions.check(tokens.shape[1], position_ids, segment_ids)
        return x, pass_

    def embed(self, tokens: jax.Array) -> jax.Array:
        with jax.named_scope("embed_tokens"):
            return self.embed_tokens(tokens)

    def decode(self, x: jax.Array, pass_: Pass) -> jax.Array:
        """Every layer and the final norm."""
        by_layer = self.layer_inputs(x, pass_)
        if self.embed_positions is not None:
            x = x + self.embed_positions(pass_.positions).astype(x.dtype)
        for index, layer in enumerate(self.layers):
            pass_.shared.update({name: values[..., index, :] for name, values in by_layer.items()})
            x = pass_.run(index, layer, x)
            if index in pass_.additions:
                x = (x + pass_.additions[index]).astype(x.dtype)
        return self.norm(x)

    def layer_inputs(self, x: jax.Array, pass_: Pass) -> dict[str, jax.Array]:
        """Arrays `[..., layers, width]`, of which each layer finds its own part in `pass_.shared`."""
        return {}

    def logits(self, x: jax.Array) -> jax.Array:
        if self.task == "embed":
            raise InputError('This model has no head, and so no logits. Pass `readout="hidden"`.')
        if self.task == "classify":
            return self.score(x, jnp.float32)
        with jax.named_scope("lm_head"):
            logits = self.embed_tokens.attend(x) if self.lm_head is None else self.lm_head(x, jnp.float32)
            return capped(logits, self.softcap)

    def prepare_for_serving(self) -> None:
        """An engine calls this on its own copy of the model, which never returns to the base weights."""
        if self.displaced is not None:
            del self.displaced

    def head_only(self) -> Self:
        """A view that can compute `logits` and nothing else, so that a transformation need not trace more."""
        view = copy.copy(self)
        vars(view).update(dict.fromkeys(("layers", *self.towers), nnx.List()))
        return view

    @property
    def cache_specs(self) -> tuple[LayerSpec, ...]:
        return tuple(mixer_of(layer).cache for layer in self.layers)

    def __repr__(self) -> str:
        return summary.as_text(self)

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return summary.as_html(self)

    def _last(self, hidden_BTD: jax.Array, pass_: DensePass) -> jax.Array:
        counts = jnp.ones(hidden_BTD.shape[:2], bool) if pass_.live is None else pass_.live
        if self.pad_token_id is not None and pass_.tokens is not None:
            counts &= pass_.tokens != self.pad_token_id
        last = jnp.argmax(jnp.arange(counts.shape[1]) * counts, axis=1)
        return jnp.take_along_axis(hidden_BTD, last[:, None, None], axis=1)[:, 0]

    def _taps(self, readout: Readout) -> dict[str, int] | None:
        """The index of each block that a readout names, or None if it is of another kind."""
        if callable(readout) or (isinstance(readout, str) and readout in ("logits", "hidden")):
            return None
        blocks = {f"layers.{index}": index for index in range(len(self.layers))}
        if not isinstance(readout, list | tuple) or not all(str(name) in blocks for name in readout):
            raise InputError(
                f'`readout` must be "logits", "hidden", a function, or a list of blocks from "layers.0" to '
                f'"layers.{len(blocks) - 1}", not {readout!r:.80}.'
            )
        return {name: blocks[name] for name in readout}

    def _refuse(self, others: Mapping[str, Any]) -> None:
        """Token types are accepted because processors return them, and switches if they ask for nothing."""
        for name, value in others.items():
            idle = value is None or (value is False and name in _ADVICE)
            if idle or name in ("mm_token_type_ids", "token_type_ids"):
                continue
            is_media = any(word in name for word in ("pixel", "image", "video", "grid", "aspect", "audio"))
            reason = "it reads text only" if is_media and not self.towers else _ADVICE.get(name)
            raise InputError(f"This model takes no `{name}`{f': {reason}' if reason else ''}.")

    def _checked(self, input_ids: Any, **alike: Any) -> jax.Array:
        tokens = input_ids if isinstance(input_ids, jax.Array) else np.asarray(input_ids)
        if tokens.ndim != 2 or not tokens.size or not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise InputError(
                f"Tokens must be integers [batch, length], not {tokens.dtype}{list(tokens.shape)}."
            )
        for name, array in alike.items():
            if array is not None and np.shape(array) != tokens.shape:
                raise InputError(f"`{name}` is {list(np.shape(array))}, and the tokens {list(tokens.shape)}.")
        # Traced ids cannot be checked: the embedding gives NaN for those out of range.
        if concrete(tokens):
            ids = np.asarray(tokens)
            size = self.config.vocab_size
            if (wrong := ids[(ids < 0) | (ids >= size)]).size:
                raise InputError(f"Token id {wrong[0]} is outside the vocabulary, 0 to {size - 1}.")
        return jnp.asarray(tokens)


def require_model(model: object) -> None:
    if not isinstance(model, CausalLM):
        raise ConfigError(f"This takes a model that `load` returned, not a {type(model).__name__}.")


def _stand_ins(inputs_embeds: Any) -> np.ndarray:
    """Tokens of the right shape, for a call that has only embeddings."""
    if np.ndim(inputs_embeds) != 3:
        raise InputError("Give tokens `[batch, length]`, or `inputs_embeds` `[batch, length, width]`.")
    return np.zeros(np.shape(inputs_embeds)[:2], np.int32)


def _check_combination(own_mask: Any, segment_ids: Any, cache: Any, layers: int) -> None:
    if sum(each is not None for each in (own_mask, segment_ids, cache)) > 1:
        raise InputError("Give only one of a mask of your own, `segment_ids` and `cache`.")
    if cache is not None and not (isinstance(cache, Cache) and len(cache.layers) == layers):
        raise InputError("`cache` must come from `tpu_models.init_cache` for this model.")


def _connect_sources(mixers: Sequence[Any]) -> None:
    """Tell each layer whose keys and values a later one reads."""
    for index, mixer in enumerate(mixers):
        if (source := getattr(mixer.cache, "source", None)) is None:
            continue
        if not 0 <= source < index or mixers[source].cache != dataclasses.replace(mixer.cache, source=None):
            raise ConfigError(
                f"Layer {index} cannot read the keys and values of layer {source}. That must be an earlier "
                "layer with its own, of the same sizes and reach."
            )
        mixers[source].lends = source


def _checked_by_mask(x_BTD: jax.Array, attention_mask: Any) -> jax.Array:
    """Refuse an additive mask, which would be read as its opposite. One that is traced gives NaN instead."""
    if attention_mask is None:
        return x_BTD
    if not concrete(attention_mask):
        return jnp.where((attention_mask >= 0).all(), x_BTD, jnp.nan)
    mask = np.asarray(attention_mask)
    if (wrong := mask[~(mask >= 0)]).size:
        raise InputError(
            f"`attention_mask` must be 1 at tokens and 0 at padding, and it holds {wrong[0]}. If it is an "
            "additive mask, pass `attention_mask == 0`."
        )
    return x_BTD
