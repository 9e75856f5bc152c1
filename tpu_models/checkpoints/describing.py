"""What a checkpoint holds and where each tensor goes, from its headers."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from quantization import formats
from quantization.tensor import QuantizedTensor, Weight
from tpu_models import models
from tpu_models.checkpoints import huggingface, orbax, synthetic
from tpu_models.checkpoints.loading import open_folder
from tpu_models.checkpoints.opened import Opened
from tpu_models.checkpoints.placing import stored_bytes
from tpu_models.checkpoints.variables import count_parameters
from weight_mapping import Ignore, folder, hub
from weight_mapping.files import readable
from weight_mapping.planning import fold

_SIZES = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "vocab_size")


@dataclass(frozen=True)
class Row:
    tensor: str
    shape: str
    dtype: str
    target: str


@dataclass(frozen=True)
class Description:
    facts: dict[str, str]
    rows: Counter[Row]
    """With the number of tensors that each stands for."""


def describe(source: hub.Source, revision: str | None = None, *, folded: bool = True) -> Description:
    """A hub model's weights are not downloaded. `folded` joins the rows of all layers and experts."""
    path = hub.locate(source, revision, weights=False)
    config = folder.read_config(path)
    architecture = models.find(config)
    if orbax.holds(path):
        kind, opened = "Orbax", open_folder(path, "auto", "checkpoint")
    elif hub.is_hub_id(source) and not hub.has_weights(path):
        kind, opened = (
            "safetensors",
            huggingface.read(config, hub.remote_tensors(str(source), revision), "auto", compare=False),
        )
    elif any(name.endswith((".safetensors", ".bin", ".gguf")) for name in folder.file_names(path)):
        kind, opened = (
            "safetensors",
            huggingface.read(config, folder.read_tensors(path), "auto", compare=False),
        )
    else:
        kind, opened = (
            "no weights; the tensors are those that the config calls for",
            synthetic.make(config, "auto"),
        )

    form, settings = formats.find(config), opened.model.config
    stored = [*opened.weights.values(), *opened.ignored.values(), *opened.extras.values()]
    facts = {
        "architecture": str((config.get("architectures") or [config.get("model_type")])[0]),
        "format": kind,
        "parameters": f"{count_parameters(opened.model):,}",
        "weights in memory": readable(sum(map(stored_bytes, stored[: len(opened.weights)]))),
        "dtype": opened.dtype,
        "quantization": ", then ".join(
            [*([form.method] if form else []), *(["a recipe"] if opened.record else [])]
        )
        or "none",
        **{key: f"{getattr(settings, key):,}" for key in _SIZES if getattr(settings, key, None)},
    }
    ignores = [rule for rule in architecture.rules_for(settings) if isinstance(rule, Ignore)]
    spell = fold if folded else str
    rows = Counter(Row(spell(n), str(list(s)), d, spell(t)) for n, s, d, t in _rows(opened, ignores))
    return Description(facts, rows)


def _rows(opened: Opened, ignores: list[Ignore]) -> Iterator[tuple[str, tuple[int, ...], str, str]]:
    for link in huggingface.plan_of(opened).links:
        weight = opened.weights[link.targets[0]]
        target = ", ".join(link.targets) + (f" {list(weight.shape)}" if link.relation.sides else "")
        kind = _kind(weight)
        yield from ((name, link.shape, kind, target) for name in link.sources)
    for name in opened.dialect.tied:
        weight = opened.weights["embed_tokens.weight"]
        yield name, weight.shape, _kind(weight), "embed_tokens.weight (tied)"
    for name, tensor in (opened.ignored | opened.extras).items():
        why = next((rule.why for rule in ignores if rule.matches(name)), "kept for export")
        yield name, tensor.shape, tensor.dtype.name, f"ignored: {why}"


def _kind(weight: Weight) -> str:
    if isinstance(weight, QuantizedTensor):
        return f"{weight.abstract.qvalue.dtype.name} with scales"
    return weight.dtype.name
