"""What a trainer minimizes, and the two objectives whose examples are fixed: SFT and DPO."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpu_models.layers.decoder import CausalLM
from tpu_models.training.tuning.batches import Work
from tpu_models.training.tuning.examples import Encoder, Labelled

Sums = dict[str, jax.Array]


class Objective:
    """All that differs between the trainers."""

    name: str
    learning_rate: float
    """The default without adapters, which is TRL's."""
    needs_reference = False
    temperature = 1.0

    def options(self) -> dict[str, Any]:
        """Those that a resumed run must share."""
        return {}

    def max_length(self, given: int | None, context: int) -> int:
        return min(given or 1024, context)

    def read(self, encoder: Encoder, data: Any, name: str) -> list[Any]:
        raise NotImplementedError

    def contents(self, example: Any) -> Iterable[np.ndarray]:
        """The arrays that tell this example from any other."""
        return (array for each in example for array in (each.input_ids, each.labels))

    def longest(self, examples: Sequence[Any]) -> int:
        """The most tokens that a unit of these examples can have."""
        return max(self.lengths(examples, np.random.default_rng(0)))

    def lengths(self, examples: Sequence[Any], random: np.random.Generator) -> list[int]:
        """Of the units that a step on these examples may have."""
        raise NotImplementedError

    def work(self, examples: Sequence[Any], policy: Callable[[], CausalLM], seed: Sequence[int]) -> Work:
        """`policy` gives the model with its present weights."""
        raise NotImplementedError

    def sums(self, scores: jax.Array, batch: Mapping[str, jax.Array]) -> Sums:
        """The `loss` and other metrics of a micro-batch, before they are divided by the step's count.

        `scores` are the log-probabilities, 0 where a token does not count, as are `batch["reference"]`.
        """
        raise NotImplementedError


class Sft(Objective):
    name = "sft"
    learning_rate = 2e-5

    def read(self, encoder: Encoder, data: Any, name: str) -> list[list[Labelled]]:
        return encoder.demonstrations(data, name)

    def lengths(self, examples: Sequence[Any], random: np.random.Generator) -> list[int]:
        return [len(each) for example in examples for each in example]

    def work(self, examples: Sequence[Any], policy: Callable[[], CausalLM], seed: Sequence[int]) -> Work:
        sequences = [each for example in examples for each in example]
        count = sum(each.counted for each in sequences)
        return Work([[each] for each in sequences], count, metrics={"num_tokens": count})

    def sums(self, scores: jax.Array, batch: Mapping[str, jax.Array]) -> Sums:
        return {"loss": -scores.sum()}


class Dpo(Objective):
    """The sigmoid loss of arXiv 2305.18290."""

    name = "dpo"
    learning_rate = 1e-6
    needs_reference = True

    def __init__(self, beta: float, max_pairs: int) -> None:
        self._beta = beta
        self._max_pairs = max_pairs

    def options(self) -> dict[str, Any]:
        return {"beta": self._beta}

    def read(self, encoder: Encoder, data: Any, name: str) -> list[list[Labelled]]:
        return encoder.pairs(data, name)

    def lengths(self, examples: Sequence[Any], random: np.random.Generator) -> list[int]:
        return [sum(map(len, pair)) for pair in examples]

    def work(self, examples: Sequence[Any], policy: Callable[[], CausalLM], seed: Sequence[int]) -> Work:
        return Work(list(examples), len(examples))

    def sums(self, scores: jax.Array, batch: Mapping[str, jax.Array]) -> Sums:
        def by_side(values: jax.Array) -> jax.Array:
            totals = jax.ops.segment_sum(values.ravel(), batch["segment_ids"].ravel(), 2 * self._max_pairs)
            return totals.reshape(-1, 2).T

        chosen, rejected = self._beta * by_side(scores - batch["reference"])
        present = by_side(batch["attention_mask"].astype(jnp.int32))[0] > 0
        return {
            "loss": -jnp.where(present, jax.nn.log_sigmoid(chosen - rejected), 0).sum(),
            "rewards/chosen": chosen.sum(),
            "rewards/rejected": rejected.sum(),
            "rewards/margins": (chosen - rejected).sum(),
            "rewards/accuracies": (chosen > rejected).sum(),
        }
