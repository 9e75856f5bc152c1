"""What requests add to a step beside their tokens: image features, adapters and the like."""

from abc import ABC, abstractmethod
from typing import Any

from tpu_models.engine.device.batches import Placed
from tpu_models.engine.device.programs import Batch
from tpu_models.layers.decoder import CausalLM


class StepInput(ABC):
    """The host's side of one such addition. It puts a `Payload` into the batches that need it.

    A batch that needs none runs the plain program, and costs nothing more. Data that belongs to a request
    goes in `Submission.extras`, which keeps its pages apart from those of other data.
    """

    @abstractmethod
    def fill(self, batch: Batch, placed: Placed) -> Batch:
        """The batch with what its requests need. It must not write into the arrays of `batch`."""

    @abstractmethod
    def blank(self, batch: Batch) -> Batch:
        """A batch of padding in the shapes that `fill` can give it, for compiling ahead."""

    def set_model(self, model: CausalLM, weights: list[Any]) -> None:  # noqa: B027
        """The runner has new weights. `weights` are the model's leaves."""

    def reset(self) -> None:  # noqa: B027
        """Forget what depends on the weights, or what an interrupted step may have damaged."""

    def warmup(self, max_length: int) -> None:  # noqa: B027
        """Compile programs of its own."""
