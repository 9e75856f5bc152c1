"""Writing a fine-tune so that PEFT loads it."""

import math
import re
import statistics
from pathlib import Path

from tpu_models.checkpoints.checkpoint import Origin
from tpu_models.checkpoints.destination import Destination
from tpu_models.checkpoints.formats.peft import files
from tpu_models.checkpoints.formats.peft.finetune import Finetune, peft_name
from weight_mapping import hub, safetensors
from weight_mapping.files import json_bytes
from weight_mapping.tensor import Tensor


def write_finetune(folder: hub.Source, finetune: Finetune, origin: Origin | None) -> None:
    """Its values are lazy tensors. An earlier adapter in the folder is replaced."""
    named = {peft_name(path, origin): adapter for path, adapter in finetune.adapters.items()}
    ranks = {re.escape(name): a.shape[0] for name, (a, _, _) in named.items()}
    alphas = {re.escape(name): _plain(scale * a.shape[0]) for name, (a, _, scale) in named.items()}
    rank = statistics.mode(ranks.values())
    alpha = statistics.mode(alphas.values())
    optional = {
        "use_dora": bool(finetune.magnitudes),
        "lora_bias": bool(finetune.biases),
        "modules_to_save": sorted(peft_name(path, origin) for path in finetune.copies),
    }
    plain = not (any(optional.values()) or finetune.weights or "embed_tokens" in finetune.adapters)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": origin and _base_name(origin.folder),
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {name: each for name, each in ranks.items() if each != rank},
        "alpha_pattern": {name: each for name, each in alphas.items() if each != alpha},
        "target_modules": list(named),
        **{key: value for key, value in optional.items() if value},
        # The one place where PEFT takes a new key in silence.
        "auto_mapping": {files.VERSION_KEY: 1 if plain else 2},
    }
    target = Destination.at(folder, overwrite=True)
    with target.writing(None):
        target.write(target.stage / files.WEIGHTS, safetensors.encode(_tensors(finetune, origin)))
        target.write(target.stage / files.CONFIG, [json_bytes(config)])
        target.publish([files.WEIGHTS, files.CONFIG], replaces=lambda entry: entry.name == files.PICKLED)


def _tensors(finetune: Finetune, origin: Origin | None) -> dict[str, Tensor]:
    found: dict[tuple[str, str], Tensor] = {}
    for path, (a, b, _) in finetune.adapters.items():
        is_embedding = path == "embed_tokens"
        found[path, files.EMBEDDING_A if is_embedding else files.A] = a
        found[path, files.EMBEDDING_B if is_embedding else files.B] = b
    found |= {(path, files.MAGNITUDE): each for path, each in finetune.magnitudes.items()}
    found |= {(path, files.BIAS): each for path, each in finetune.biases.items()}
    for parameter, tensor in finetune.weights.items():
        path, _, name = parameter.rpartition(".")
        found[path, f"base_layer.{name}" if path in finetune.adapters else name] = tensor
    return {f"{files.ROOT}{peft_name(path, origin)}.{key}": each for (path, key), each in found.items()}


def _plain(number: float) -> float:
    return round(number) if math.isclose(number, round(number), rel_tol=1e-12) else number


def _base_name(folder: Path) -> str:
    cached = re.search(r"models--([^/]+?)--([^/]+)/snapshots/[^/]+$", str(folder))
    return "/".join(cached.groups()) if cached else str(folder)
