"""What a checkpoint holds and where each tensor goes, from its headers."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from quantization import formats
from quantization.lazy import packed_bytes
from tpu_models import models
from tpu_models.checkpoints.checkpoint import Opened
from tpu_models.checkpoints.formats import huggingface, orbax, synthetic
from tpu_models.checkpoints.variables import count_parameters
from weight_mapping import Ignore, folder, hub
from weight_mapping.files import readable
from weight_mapping.planning import fold

_SIZES = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
_Found = Iterator[tuple[str, str, Any]]
"""A stored tensor's name, where it goes, and its shape and dtype."""


class Row(NamedTuple):
    tensor: str
    shape: str
    dtype: str
    target: str


class Description(NamedTuple):
    facts: dict[str, str]
    rows: Counter[Row]
    """With the number of tensors that each stands for."""


def describe(source: hub.Source, revision: str | None = None, *, folded: bool = True) -> Description:
    """A hub model's weights are not downloaded. `folded` joins the rows of all layers and experts."""
    kind, opened = _open(hub.locate(source, revision, weights=False), source, revision)
    config = opened.config
    form = formats.find(opened.config)
    steps = [form and form.method, opened.record and "a recipe"]
    facts = {
        "architecture": models.find(config).names[0],
        "format": kind,
        "parameters": f"{count_parameters(opened.model):,}",
        "size": readable(sum(map(packed_bytes, opened.weights.values()))),
        "dtype": opened.dtype,
        "quantization": ", then ".join(str(step) for step in steps if step) or "none",
        **{key: f"{getattr(opened.model.config, key):,}" for key in _SIZES},
    }
    found = (*(orbax.leaves(opened) if kind == "orbax" else _mapped(opened)), *_unmapped(opened))
    spell = fold if folded else str
    rows = (Row(spell(name), str(list(part.shape)), part.dtype.name, spell(to)) for name, to, part in found)
    return Description(facts, Counter(rows))


def _open(path: Path, source: hub.Source, revision: str | None) -> tuple[str, Opened]:
    config = folder.read_config(path)
    models.find(config)  # An unknown architecture matters more than any fault in its weights.
    if orbax.holds(path):
        return "orbax", orbax.read(path, config, "auto")
    names = folder.file_names(path)
    if hub.is_hub_id(source) and not hub.has_weights(path):
        stored = hub.remote_tensors(str(source), revision)
        kind = "pickled, and not downloaded" if stored is None else "safetensors"
    elif any(name.endswith((".safetensors", ".bin", ".gguf")) for name in names):
        stored = folder.read_tensors(path)
        kind = "pickled" if folder.entry_file(names, path) in folder.PICKLED else "safetensors"
    else:
        stored = None
        kind = "no weights"
    if stored is None:
        return f"{kind}; these are the tensors that the config calls for", synthetic.make(config, "auto")
    return kind, huggingface.read(config, stored, "auto", compare=False)


def _mapped(opened: Opened) -> _Found:
    form = formats.find(opened.config)
    dialect = opened.dialect
    for link in huggingface.plan_of(opened).links:
        shape = opened.weights[link.targets[0]].shape
        target = ", ".join(link.targets) + (f" {list(shape)}" if link.relation.sides else "")
        tensors = huggingface.sources(link, opened.weights)
        if tied := {head: tensors[name] for head, name in dialect.tied.items() if name in tensors}:
            tensors = tied if dialect.head_only else tensors | tied
        for name, tensor in (form.encode(tensors, opened.extras) if form else tensors).items():
            if name not in opened.extras:
                yield name, target, tensor


def _unmapped(opened: Opened) -> _Found:
    rules = models.find(opened.config).rules_for(opened.model.config)
    ignores = [rule for rule in rules if isinstance(rule, Ignore)]
    for name, tensor in (opened.ignored | opened.extras).items():
        why = next((f"ignored: {rule.why}" for rule in ignores if rule.matches(name)), "part of the format")
        yield name, why, tensor
