"""Adds each request's steering vectors to the outputs of the engine's tapped blocks."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from tpu_models.engine.device.batches import Placed
from tpu_models.engine.device.inputs import StepInput
from tpu_models.engine.device.programs import Batch
from tpu_models.layers.decoder import CausalLM
from tpu_models.layers.passes import PagedPass


class Vectors(NamedTuple):
    by_block: dict[int, Any]
    """`[sequences + 1, D]`, of which the first row is zero."""
    rows: Any
    """Each token's."""

    def apply(self, model: CausalLM, x_TD: jax.Array, pass_: PagedPass) -> jax.Array:
        for block, vectors in self.by_block.items():
            pass_.add_after(block, vectors[self.rows])
        return x_TD


class Steering(StepInput):
    """A request's vectors are among its `extras`, under the names of their blocks."""

    def __init__(self, taps: Mapping[str, int], width: int) -> None:
        self._taps = taps
        self._width = width

    def fill(self, batch: Batch, placed: Placed) -> Batch:
        steered = [each for each in placed if not self._taps.keys().isdisjoint(each[1][0].submission.extras)]
        if not steered:
            return batch
        payload = self._zeros(batch)
        for row, (first, (request, start, end)) in enumerate(steered, 1):
            payload.rows[first : first + end - start] = row
            for name, block in self._taps.items():
                payload.by_block[block][row] = request.submission.extras.get(name, 0)
        return batch.with_payload(payload)

    def blank(self, batch: Batch) -> Batch:
        return batch.with_payload(self._zeros(batch))

    def _zeros(self, batch: Batch) -> Vectors:
        shape = (len(batch.lengths) + 1, self._width)
        by_block = {block: np.zeros(shape, np.float32) for block in self._taps.values()}
        return Vectors(by_block, np.zeros(len(batch.tokens), np.int32))
