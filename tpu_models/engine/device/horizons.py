"""Tells `longrope` which of a step's requests are long."""

import numpy as np

from tpu_models.engine.device.batches import Placed
from tpu_models.engine.device.inputs import StepInput
from tpu_models.engine.device.programs import Batch


class Horizons(StepInput):
    """A request that can pass the original context is long from its first token, so no key goes stale."""

    def __init__(self, short_length: int) -> None:
        self._short_length = short_length

    def fill(self, batch: Batch, placed: Placed) -> Batch:
        if all(request.horizon < self._short_length for _, (request, _, _) in placed):
            return batch
        batch = self.blank(batch)
        for row, (request, start, end) in placed:
            batch.positions[row : row + end - start, 1] = request.horizon
        return batch

    def blank(self, batch: Batch) -> Batch:
        return batch._replace(positions=np.stack([batch.positions] * 2, axis=1))
