"""Leaving a model's vision tower out."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from tpu_models.checkpoints.checkpoint import Opened, create


def without_towers(opened: Opened, dtype: str) -> Opened:
    """The decoder alone. The config stays whole, so `save` will not write the model as if it were."""
    towers = opened.model.towers
    if not towers:
        return opened

    def kept(by_path: Mapping[str, Any]) -> dict[str, Any]:
        return {path: value for path, value in by_path.items() if path.partition(".")[0] not in towers}

    model = create(opened.config | {"vision_config": None}, dtype, opened.dtype)
    record = opened.record
    if record and isinstance(record.get("activations"), Mapping):
        record = record | {"activations": kept(record["activations"])}
    return dataclasses.replace(opened, model=model, weights=kept(opened.weights), record=record)
