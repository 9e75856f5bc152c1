"""Eagle3 drafts in their published dialects: the original, SpecForge's and AngelSlim's, and speculators."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from tpu_models.checkpoints.checkpoint import Config, Dialect, Opened, main_dtype
from tpu_models.checkpoints.variables import mapped_shapes
from tpu_models.fields import section
from tpu_models.layers.decoder import CausalLM
from tpu_models.layers.params import Init
from tpu_models.models.eagle3 import RULES, Eagle3, Eagle3Config, default_taps
from weight_mapping import arrays, folder, hub
from weight_mapping.errors import CheckpointError, ConfigError
from weight_mapping.planning import plan
from weight_mapping.tensor import InMemory, Tensor

_TAPS = "eagle_aux_hidden_state_layer_ids"
_SHARED_KEYS = ("draft_vocab_size", "target_hidden_size", "norm_before_fc", "fc_norm", "norm_output", _TAPS)


def open_draft(source: hub.Source, target: CausalLM, *, revision: str | None = None) -> Opened:
    """Account for every tensor, and read only `d2t`. The target may be abstract, and gives the dtype."""
    path = hub.locate(source, revision, weights=False)
    values = folder.read_config(path)
    config = read_config(values, target, source)
    if hub.is_hub_id(source) and not hub.has_weights(path):
        path = hub.locate(source, revision)
    stored = {_canonical(name): tensor for name, tensor in folder.read_tensors(path).items()}

    embedding = "embed_tokens.weight" in stored
    head = "lm_head.weight" in stored or config.draft_vocab_size < config.vocab_size
    if not (embedding and head) and config.hidden_size != target.config.hidden_size:
        raise ConfigError(
            f"{source} does not fit this model: it borrows the model's {'head' if embedding else 'embedding'}"
            f", but has a hidden size of {config.hidden_size}, and the model {target.config.hidden_size}."
        )
    init = Init(jnp.dtype(target.embed_tokens.dtype))
    model = Eagle3(config, init, embedding=embedding, head=head)
    if model.d2t is None and "d2t" in stored and arrays.materialize(stored.pop("d2t")).any():
        raise CheckpointError(f"{source} has the whole vocabulary, so its d2t must be zero, and is not.")
    mapping = plan(RULES, mapped_shapes(model), {name: tensor.shape for name, tensor in stored.items()})
    weights: dict[str, Any] = {
        name: _offsets(tensor, config, source) if name == "d2t" else _floats(name, tensor, init.dtype)
        for name, tensor in mapping.load(stored).items()
    }
    return Opened(values, model, weights, main_dtype(stored.values(), "bfloat16"), Dialect(mapping.prefixes))


def read_config(values: Config, target: CausalLM, source: object) -> Eagle3Config:
    """Any dialect's config.json, checked against the target."""
    values = _flattened(values, source)
    theirs = target.config
    layers = theirs.num_hidden_layers
    defaults = {
        "draft_vocab_size": values.get("vocab_size"),
        "target_hidden_size": values.get("hidden_size"),
        "head_dim": 128 if values.get("model_type") == "qwen3" else None,
        _TAPS: default_taps(layers),
    }
    if values.get("use_sliding_window") is None and values.get("sliding_window"):
        defaults |= {"use_sliding_window": True, "max_window_layers": 0}
    config = Eagle3Config.read(values | {key: values.get(key) or each for key, each in defaults.items()})
    for what, own, other in (
        ("hidden size", config.target_hidden_size, theirs.hidden_size),
        ("vocabulary", config.vocab_size, theirs.vocab_size),
    ):
        if own != other:
            raise ConfigError(
                f"{source} does not fit this model: it was made for a {what} of {own}, and the model has "
                f"{other}. Use a draft of this model, or make one with `tpu-models train-draft`."
            )
    taps = config.eagle_aux_hidden_state_layer_ids
    if max(taps) > layers:
        raise ConfigError(
            f"{source} does not fit this model: it reads the inputs of layers {list(taps)}, and the model "
            f"has {layers} layers."
        )
    config.require(list(taps) == sorted(taps), f"`{_TAPS}` must be in the order of the layers")
    return config


def _flattened(values: Config, source: object) -> Config:
    """One flat config, whose keys mean what they do in vLLM."""
    if "quantization_config" in values:
        raise ConfigError(f"{source} is a quantized draft, which is not supported. Use its original.")
    if (kind := values.get("speculators_model_type")) is not None:
        if kind != "eagle3":
            raise ConfigError(f"{source} is a speculator of the type {kind!r:.40}. Only eagle3 is supported.")
        layer = dict(section(values, "transformer_layer_config") or {})
        shared = {key: values.get(key) for key in _SHARED_KEYS}
        return layer | shared | {"norm_before_residual": values.get("norm_before_residual", True)}
    if "draft_vocab_size" not in values and "eagle3" not in str(values.get("architectures")).lower():
        raise ConfigError(f"{source} is not an Eagle3 draft: its config has no `draft_vocab_size`.")
    nested: Mapping[str, Any] = section(values, "eagle_config") or {}
    if not nested.get("use_aux_hidden_state", True):
        raise ConfigError(f"{source} sets `use_aux_hidden_state` to false, which is not supported.")
    if isinstance(taps := nested.get(_TAPS), list):  # SpecForge counts the outputs of layers.
        taps = [tap + 1 if type(tap) is int else tap for tap in taps]
    return values | {_TAPS: taps or values.get(_TAPS)}


def _canonical(name: str) -> str:
    return name.removeprefix("model.").replace("midlayer.", "layers.0.")


def _floats(name: str, tensor: Tensor, dtype: np.dtype) -> Tensor:
    if not jnp.issubdtype(tensor.dtype, jnp.floating) or tensor.dtype.itemsize == 1:
        raise CheckpointError(f"The draft's {name} is {tensor.dtype}. Quantized drafts are not supported.")
    return arrays.cast(tensor, dtype)


def _offsets(d2t: Tensor, config: Eagle3Config, source: object) -> Tensor:
    if d2t.dtype.kind not in "iu":
        raise CheckpointError(
            f"The d2t of {source} is {d2t.dtype}, which rounds token ids: it needs integers."
        )
    offsets = arrays.materialize(d2t).astype(np.int64)
    ids = offsets + np.arange(len(offsets))
    if ids.min() < 0 or ids.max() >= config.vocab_size or len(np.unique(ids)) < len(ids):
        raise CheckpointError(
            f"The d2t of {source} must give each draft token its own id below {config.vocab_size}, by an "
            f"offset. It gives {len(np.unique(ids))} ids from {ids.min()} to {ids.max()}."
        )
    return InMemory(offsets.astype(np.int32))
