"""Calling a user's reward functions, and turning their answers into advantages."""

import copy
import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from tpu_models.engine.requests.params import check_number
from tpu_models.training.tuning.rows import Row
from weight_mapping.errors import ConfigError, InputError


class Rewards:
    def __init__(self, functions: Any, weights: Any) -> None:
        functions = list(functions) if isinstance(functions, list | tuple) else [functions]
        if not functions or not all(map(callable, functions)):
            raise ConfigError(f"`reward_funcs` must be a function or a list of them, not {functions!r:.80}.")
        weights = [1.0] * len(functions) if weights is None else weights
        if not isinstance(weights, list | tuple) or len(weights) != len(functions):
            raise ConfigError(f"`reward_weights` must be a list of {len(functions)}, not {weights!r:.80}.")
        for weight in weights:
            check_number("reward_weights", weight, Real, -1e30)
        names = [getattr(each, "__name__", type(each).__name__) for each in functions]
        self.weights = [float(weight) for weight in weights]
        self._functions = {
            name if names.count(name) == 1 else f"{name}_{number}": function
            for number, (name, function) in enumerate(zip(names, functions, strict=True))
        }

    def __call__(
        self, rows: Sequence[Row], columns: Sequence[str], completions: list[Any], ids: list[list[int]]
    ) -> tuple[np.ndarray, dict[str, float]]:
        """Each completion's reward, which is NaN if every function gave None, and the metrics."""
        arguments = {name: [row.get(name) for row in rows] for name in columns}
        arguments["prompts"] = arguments.pop("prompt")
        arguments |= {"completions": completions, "completion_ids": ids}
        scores = {
            name: _checked(name, function(**copy.deepcopy(arguments)), len(rows))
            for name, function in self._functions.items()
        }
        table = np.ma.masked_invalid(list(scores.values()))
        total = (table * np.array(self.weights)[:, None]).sum(0)
        if not total.count():
            raise InputError("The reward functions returned None for every completion of a step.")
        metrics = {"reward": float(total.mean()), "reward_std": float(total.std())}
        for name, values in zip(scores, table, strict=True):
            if values.count():
                metrics[f"rewards/{name}/mean"] = float(values.mean())
        return total.filled(np.nan), metrics


def advantages(rewards_PG: np.ndarray, scaled: bool) -> np.ndarray:
    """Each reward less its group's mean, over the group's standard deviation. 0 for a reward of NaN."""
    rewards = np.ma.masked_invalid(rewards_PG)
    # Subtracting a member first makes a group of equal rewards exactly zero.
    centered = rewards - rewards.max(1, keepdims=True)
    centered -= centered.mean(1, keepdims=True)
    return np.ma.filled(centered / (rewards.std(1, ddof=1, keepdims=True) + 1e-4) if scaled else centered, 0)


def _checked(name: str, values: Any, count: int) -> list[float]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple) or len(values) != count:
        raise InputError(
            f"The reward function `{name}` must return a list with a number for each of the {count} "
            f"completions, not {values!r:.80}."
        )
    values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
    for value in values:
        if value is not None and not (isinstance(value, Real) and math.isfinite(value)):
            raise InputError(
                f"The reward function `{name}` returned {value!r:.80}, which is not a finite number. "
                "It may return None for a completion that it cannot judge."
            )
    return [math.nan if value is None else float(value) for value in values]
