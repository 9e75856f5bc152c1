"""The block outputs that requests may steer or capture."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from weight_mapping.errors import ConfigError, InputError


class Taps:
    def __init__(self, names: Any, layers: int, width: int) -> None:
        known = {f"layers.{index}": index for index in range(layers)}
        names = [names] if isinstance(names, str) else names or ()
        if not isinstance(names, list | tuple) or not all(str(name) in known for name in names):
            raise ConfigError(
                f'`taps` lists blocks from "layers.0" to "layers.{layers - 1}", not {names!r:.80}.'
            )
        self.blocks: Mapping[str, int] = {name: known[name] for name in names}
        self.width = width

    def vectors(self, steer: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Checked copies."""
        vectors = {}
        for name, given in steer.items():
            self._column(name, "steer")
            try:
                vector = np.array(given, np.float32)
            except (TypeError, ValueError):
                vector = np.zeros(0, np.float32)
            if vector.shape != (self.width,) or not np.isfinite(vector).all():
                raise InputError(f"`steer` needs {self.width} finite numbers for {name}, not {given!r:.80}.")
            vectors[name] = vector
        return vectors

    def columns(self, capture: Sequence[str]) -> dict[str, int]:
        """Where each block's output lies in a readout of the engine's states."""
        return {name: self._column(name, "capture") for name in capture}

    def _column(self, name: str, field: str) -> int:
        if name not in self.blocks:
            raise InputError(
                f"`{field}` names {name!r:.80}, and the engine's taps are {list(self.blocks)}. "
                "List the block in `LLM(taps=...)`."
            )
        return list(self.blocks).index(name)
