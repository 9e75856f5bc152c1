"""Fitting an adapter's files to a model."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tpu_models import models
from tpu_models.checkpoints.formats.peft import experts, files, renames
from tpu_models.checkpoints.formats.peft.files import Files
from tpu_models.checkpoints.formats.peft.finetune import Adapter, Finetune, linears, peft_name
from tpu_models.checkpoints.variables import mapped_shapes, modules
from tpu_models.layers.linear import Linear
from tpu_models.layers.moe import Experts, Router
from weight_mapping import hub
from weight_mapping.errors import CheckpointError, ConfigError
from weight_mapping.planning import fold, prefixed

_EMBEDDING = "embed_tokens"
_HEAD = "lm_head"
_TABLES = (f"{_EMBEDDING}.weight", f"{_HEAD}.weight")
_WITHIN_EXPERTS = re.compile(r"(.+?)((\.base_layer)*|\.\d+\.\w+)")


def largest_rank(source: hub.Source) -> int:
    shapes = [parts[files.A].shape for parts in Files(source).layers.values() if files.A in parts]
    return max((shape[0] for shape in shapes if shape), default=1)


def read_adapter(source: hub.Source, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Adapter]:
    """Plain float32 adapters, as an engine's slots hold them, for linear layers with these `[out, in]`."""
    stored = Files(source)
    renames.to_ours(stored, {f"{path}.weight": shape for path, shape in shapes.items()})
    paths = _by_their_name(shapes)
    beyond = [f"`{key}`" for key in ("use_dora", "lora_bias") if stored.config.get(key)]
    beyond += [f"trained tokens of {name}" for name in stored.tokens]
    beyond += sorted({f"the whole of {fold(name)}" for name in stored.weights})
    beyond += sorted({f"an adapter on {fold(name)}" for name in stored.layers if name not in paths})
    if beyond:
        raise ConfigError(
            f"A request's adapter can hold only plain LoRA matrices of this model's linear layers, and "
            f"{stored.folder} has {', '.join(beyond[:4])}. If it is for this model, put it on the model with "
            "`load_lora`, and give that to `LLM`."
        )
    return {paths[name]: stored.adapter(name, shapes[paths[name]])[0] for name in stored.layers}


def read_finetune(source: hub.Source, model: Any, vocabulary: int) -> Finetune:
    """All that the files hold, checked against a model whose base has `vocabulary` tokens."""
    stored = Files(source)
    found = Finetune()
    owners = modules(model)
    paths = _by_their_name([*owners, _HEAD])
    shapes = mapped_shapes(model)
    renames.to_ours(stored, shapes)
    parameters = _by_their_name([*(path for path in shapes if ".lora." not in path), *_TABLES])
    strays = [name for name in stored.weights if name not in parameters]
    found.weights = {parameters[name]: each for name, each in stored.weights.items() if name in parameters}

    # A fine-tune that added tokens stores its whole tables.
    sizes = [found.weights[path].shape[:1] for path in _TABLES if path in found.weights]
    table = (max((size[0] for size in sizes if size), default=vocabulary), model.config.hidden_size)
    shapes |= dict.fromkeys(_TABLES, table)
    for path, tensor in found.weights.items():
        files.require_shapes(path, {"weight": tensor}, {"weight": shapes[path]})
        files.require_finite(path, tensor)
    ends = tuple(stored.names("modules_to_save"))
    found.copies = {path for name, path in paths.items() if name.endswith(ends)}
    found.copies |= {path for path in owners if ends and peft_name(path, model.origin).endswith(ends)}

    adaptable = {*linears(model), _HEAD}
    for name in stored.layers:
        path = paths.get(name, "")
        match = _WITHIN_EXPERTS.fullmatch(name)
        if path == _EMBEDDING:
            _add(found, path, *stored.adapter(name, table[::-1], (files.EMBEDDING_A, files.EMBEDDING_B)))
        elif path in adaptable:
            _add(found, path, *stored.adapter(name, shapes[f"{path}.weight"]))
        elif path and isinstance(owners[path], Router):
            found.deltas[f"{path}.weight"] = experts.router_delta(stored, name, shapes[f"{path}.weight"])
        elif match and match[1] in paths and isinstance(owners.get(paths[match[1]]), Experts):
            if not any(each.startswith(f"{paths[match[1]]}.") for each in found.deltas):
                found.deltas |= experts.deltas(stored, match[1], paths[match[1]], model)
        else:
            strays.append(name)
    for name, rows in stored.tokens.items():
        if paths.get(name) in (_EMBEDDING, _HEAD):
            ids = _token_ids(stored, name, table[0])
            files.require_shapes(name, {"rows": rows}, {"rows": (len(ids), table[1])})
            found.rows[f"{paths[name]}.weight"] = ids, files.floats(name, rows)
        else:
            strays.append(name)
    if strays:
        raise CheckpointError(
            f"{stored.folder} has tensors that this model has no place for: "
            f"{', '.join(sorted(set(map(fold, strays)))[:4])}. It may be for another model."
        )
    for path in found.biases:
        if isinstance(layer := owners.get(path), Linear) and not layer.packable:
            raise CheckpointError(f"`lora_bias` is not supported on {path}, which an engine splits in two.")
    return found


def _add(found: Finetune, path: str, adapter: Adapter, others: Mapping[str, np.ndarray]) -> None:
    found.adapters[path] = adapter
    if files.MAGNITUDE in others:
        found.magnitudes[path] = others[files.MAGNITUDE]
    if files.BIAS in others:
        found.biases[path] = others[files.BIAS]


def _by_their_name(paths: Iterable[str]) -> dict[str, str]:
    """Our paths, by every name that transformers may have for each."""
    return {prefixed(f"{path}.", option)[:-1]: path for path in paths if path for option in models.dialects()}


def _token_ids(stored: Files, name: str, vocabulary: int) -> np.ndarray:
    ids = stored.config.get("trainable_token_indices")
    if isinstance(ids, dict):
        ids = next((own for end, own in ids.items() if stored.aliases.get(name, name).endswith(end)), None)
    if not isinstance(ids, list) or not all(type(token) is int and 0 <= token < vocabulary for token in ids):
        raise CheckpointError(
            f"In {files.CONFIG}, `trainable_token_indices` must list ids below {vocabulary} for {name}. "
            "If tokens were added, save the adapter with `save_embedding_layers=True`."
        )
    return np.array(ids, np.int32)
