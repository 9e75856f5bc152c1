"""The base weights under a fine-tune: replacing some, putting them back, and finding those that changed."""

import copy
import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from quantization.ops import dequantize
from quantization.recipes import Recipe
from quantization.report import Match, Report, summarize
from quantization.rules import Rule
from quantization.tensor import QuantizedTensor, Weight
from tpu_models import sharding
from tpu_models.checkpoints.formats.peft import Finetune
from tpu_models.checkpoints.load import open_model
from tpu_models.checkpoints.meshes import bytes_per_device
from tpu_models.checkpoints.variables import INPUT_ORDER, modules
from tpu_models.layers.linear import Linear
from tpu_models.layers.params import Init, Quantized
from weight_mapping import arrays
from weight_mapping.errors import CheckpointError, ConfigError, Error
from weight_mapping.planning import fold
from weight_mapping.tensor import Tensor

EMBEDDING = "embed_tokens.weight"
HEAD = "lm_head.weight"
_ABSENT = "absent"
_log = logging.getLogger("tpu_models")


class Displaced:
    """The first value of each attribute that a fine-tune has replaced, by its module's path and its name.

    It is opaque to JAX, so these arrays are neither trained, donated nor counted.
    """

    def __init__(self) -> None:
        self.values: dict[tuple[str, str], Any] = {}


def base_config(model: Any) -> Any:
    """The model's config before any fine-tune resized or untied it."""
    return model.displaced.values.get(("", "config"), model.config) if model.displaced else model.config


def restore(model: Any) -> None:
    """Put back what the last fine-tune replaced."""
    if model.displaced is None:
        return
    owners = modules(model)
    for (path, name), value in reversed(model.displaced.values.items()):
        if value is _ABSENT:
            delattr(owners[path], name)
        else:
            setattr(owners[path], name, copy.copy(value) if isinstance(value, nnx.Variable) else value)
    del model.displaced


def check(model: Any, finetune: Finetune) -> None:
    """Refuse what `apply` could not do."""
    config = base_config(model)
    tables = [path for path in (EMBEDDING, HEAD) if path in finetune.weights]
    if tables and (size := finetune.weights[tables[0]].shape[0]) != config.vocab_size:
        shared = config.tie_word_embeddings and _module(tables[0]) not in finetune.copies
        if len(tables) == 1 and not shared:
            raise CheckpointError(
                f"The adapter resizes {tables[0]} to {size} tokens, and lacks the other of the embedding and "
                "the head. Save it with `save_embedding_layers=True`."
            )
    abstract = any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(model))
    if abstract and (finetune.weights or finetune.rows or finetune.deltas):
        raise ConfigError("The adapter changes base weights, and an abstract model has none.")


def apply(model: Any, finetune: Finetune) -> None:
    """Give a base model the fine-tune's whole weights, rows and differences, and a head if it needs one."""
    editor = _Editor(model)
    weights = dict(finetune.weights)
    rows = dict(finetune.rows)
    if model.lm_head is None:
        _resolve_tie(editor, finetune, weights, rows)
    for path, tensor in weights.items():
        editor.replace(path, arrays.materialize(tensor))
    for path, (ids, values) in rows.items():
        editor.replace(path, editor.value(path).at[ids].set(values))
    for path, delta in finetune.deltas.items():
        editor.replace(path, editor.value(path) + arrays.materialize(delta))
    size = model.embed_tokens.weight.get_value().shape[0]
    if size != model.config.vocab_size:
        editor.set("", "config", dataclasses.replace(model.config, vocab_size=size))
    if editor.decoded:
        editor.set("", "quantization", report_of_decoding(model, editor.decoded, editor.bytes_before))


def _resolve_tie(
    editor: "_Editor", finetune: Finetune, weights: dict[str, Tensor], rows: dict[str, Any]
) -> None:
    """As in PEFT, what is stored for either end of a tied table changes both, unless that end is a copy."""
    shared = [
        weights[path]
        for path in (EMBEDDING, HEAD)
        if path in weights and _module(path) not in finetune.copies
    ]
    if shared:
        weights.setdefault(EMBEDDING, shared[0])
        weights.setdefault(HEAD, shared[0])
    if EMBEDDING in rows and _module(HEAD) not in finetune.copies:
        rows.setdefault(HEAD, rows[EMBEDDING])
    stored = [weights[path] for path in (EMBEDDING, HEAD) if path in weights]
    same = not stored or (len(stored) == 2 and arrays.equal(*stored))
    if same and rows.get(HEAD) is rows.get(EMBEDDING) and _module(HEAD) not in finetune.adapters:
        weights.pop(HEAD, None)
        rows.pop(HEAD, None)
    else:
        editor.set("", "lm_head", nnx.data(separate_head(editor.model)))
        editor.set("", "config", dataclasses.replace(editor.model.config, tie_word_embeddings=False))


def separate_head(model: Any) -> Linear:
    """A head with its own copy of the embedding's table. A shared array could not be donated twice."""
    table = model.embed_tokens
    tokens, width = table.weight.get_value().shape
    head = Linear(Init(table.dtype), ("embed", width), ("vocab", tokens))
    head.weight = jax.tree.map(lambda x: x if isinstance(x, jax.ShapeDtypeStruct) else x.copy(), table.weight)
    head.activations = table.activations
    return head


class _Editor:
    """Changes a model, and keeps what it replaces in `model.displaced`."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.decoded: list[str] = []
        self.bytes_before = bytes_per_device(model, {})
        self._owners = modules(model)

    def set(self, path: str, name: str, value: Any) -> None:
        if self.model.displaced is None:
            self.model.displaced = Displaced()
        owner = self._owner(path)
        self.model.displaced.values.setdefault((path, name), vars(owner).get(name, _ABSENT))
        setattr(owner, name, value)

    def value(self, parameter: str) -> jax.Array:
        """A matrix's weight in float32, decoded."""
        layer = self._owner(_module(parameter))
        weight = dequantize(layer.weight.get_value())
        if getattr(layer, "input_order", None) is None:
            return weight
        places = jnp.argsort(layer.input_order[...])
        return jnp.take_along_axis(weight, places[None] if weight.ndim == 2 else places[..., None], axis=1)

    def replace(self, parameter: str, values: Any) -> None:
        path, _, name = parameter.rpartition(".")
        owner = self._owner(path)
        old = getattr(owner, name)
        quantized = isinstance(old, Quantized)
        new = beside(old, values.astype(self.model.embed_tokens.dtype if quantized else old.dtype))
        if not quantized and jnp.array_equal(
            new, old[...]
        ):  # PEFT also stores weights that it did not train.
            return
        self.set(path, name, (nnx.Param if quantized else type(old))(new, spec=old.spec))
        if quantized:
            self.set(path, "input_order", None)
            self.set(path, "activations", None)
            self.decoded.append(path)

    def _owner(self, path: str) -> Any:
        return self.model.lm_head if path == _module(HEAD) else self._owners[path]


def report_of_decoding(model: Any, decoded: Sequence[str], bytes_before: int) -> Report:
    """The model's report, with a note that these layers are no longer quantized. Warns of that."""
    note = f"Adapters turned these quantized layers into floats: {summarize(decoded)}"
    _log.warning(note)
    # A report also tells `save` that the model has left the format that its config may name.
    report = getattr(model, "quantization", None) or Report(
        Recipe((Rule(),), "as published"), (Match(tuple(decoded), 0, 0),), bytes_before, bytes_before
    )
    return dataclasses.replace(report, bytes_after=bytes_per_device(model, {}), notes=(*report.notes, note))


def split_of(variable: nnx.Variable) -> tuple[Any, ...]:
    """The mesh axes that split each axis of a variable."""
    codes = jax.tree.leaves(variable)[0]
    return (*getattr(getattr(codes, "sharding", None), "spec", ()), *[None] * codes.ndim)[: codes.ndim]


def beside(variable: nnx.Variable, array: Any, split: tuple[Any, ...] | None = None) -> Any:
    """The array on the devices that hold a variable, and by default split as that is."""
    codes = jax.tree.leaves(variable)[0]
    where = getattr(codes, "sharding", None)
    if isinstance(where, NamedSharding):
        fitting = []
        for axes, size in zip(split or split_of(variable), array.shape, strict=True):
            count = sharding.shards(where.mesh.shape, (axes,) if isinstance(axes, str) else axes or ())
            fitting.append(None if size % count else axes)
        where = NamedSharding(where.mesh, PartitionSpec(*fitting))
    if isinstance(codes, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=where)
    # Committed only if the weight is, or a training step would compile again for its own results.
    return jax.device_put(array, where if getattr(codes, "committed", False) else None)


def changed(model: Any, weights: Mapping[str, Weight]) -> list[str]:
    """Which of the model's weights differ from its source's. Quantized ones cannot have been trained."""
    origin = model.origin
    try:
        if origin is None:
            raise CheckpointError("It was not made by `load`.")
        source = open_model(
            origin.folder,
            dtype=model.embed_tokens.dtype,
            weights=origin.weights,
            hf_overrides=origin.overrides,
            seed=origin.seed,
        ).weights
    except Error as error:
        _log.warning(
            "Only the adapters are saved, and no weight that was trained beside them, because the model "
            f"cannot be compared with its source. {error}"
        )
        return []
    source.setdefault(HEAD, source[EMBEDDING])
    floats = {
        p: w for p, w in weights.items() if not isinstance(w, QuantizedTensor) and not p.endswith(INPUT_ORDER)
    }
    if added := sorted({fold(path) for path in floats if path not in source}):
        _log.warning(f"PEFT's format has no place for {', '.join(added[:4])}, so they are not saved.")

    def differs(original: Weight, weight: Tensor) -> bool:
        return isinstance(original, QuantizedTensor) or not arrays.equal(
            arrays.cast(original, weight.dtype), weight
        )

    return [path for path, weight in floats.items() if path in source and differs(source[path], weight)]


def _module(parameter: str) -> str:
    return parameter.rpartition(".")[0]
