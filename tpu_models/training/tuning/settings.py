"""The options that all three trainers take."""

import difflib
import math
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

from tpu_models.engine.requests.params import check_number
from weight_mapping.errors import ConfigError

POSITIVE = math.ulp(0)
_RANGES: dict[str, tuple[type, float, float]] = {
    "max_steps": (Integral, 1, 2**31 - 1),
    "num_train_epochs": (Real, POSITIVE, 2**20),
    "learning_rate": (Real, 0, math.inf),
    "warmup_steps": (Integral, 0, 2**31 - 1),
    "weight_decay": (Real, 0, math.inf),
    "max_grad_norm": (Real, 0, math.inf),
    "batch_size": (Integral, 1, 2**16),
    "gradient_accumulation_steps": (Integral, 1, 2**16),
    "max_length": (Integral, 2, 2**30),
    "seed": (Integral, 0, 2**32 - 1),
    "save_steps": (Integral, 1, math.inf),
    "eval_steps": (Integral, 1, math.inf),
    "logging_steps": (Integral, 1, math.inf),
}
_DECAYS = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}


@dataclass(frozen=True)
class Settings:
    """docs/post-training.md describes each."""

    output_dir: Any = None
    eval_dataset: Any = None
    tokenizer: Any = None
    max_steps: int | None = None
    num_train_epochs: float = 3.0
    learning_rate: float | None = None
    lr_scheduler_type: str = "constant"
    warmup_steps: int = 0
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    batch_size: int = 8
    gradient_accumulation_steps: int = 1
    gradient_checkpointing: bool = False
    max_length: int | None = None
    seed: int = 0
    save_steps: int = 50
    eval_steps: int | None = None
    logging_steps: int = 10

    @classmethod
    def of(cls, given: dict[str, Any]) -> "Settings":
        names = [field.name for field in fields(cls)]
        for name in sorted(given.keys() - set(names)):
            near = difflib.get_close_matches(name, names, 1, 0.5)
            advice = f"Did you mean `{near[0]}`?" if near else f"The options are {', '.join(names)}."
            raise ConfigError(f"This trainer has no option `{name}`. {advice}")
        given = {name: value for name, value in given.items() if value is not None}
        for name in _RANGES.keys() & given.keys():
            check_number(name, given[name], *_RANGES[name])
            given[name] = (int if _RANGES[name][0] is Integral else float)(given[name])
        check_choice("lr_scheduler_type", given.get("lr_scheduler_type", "constant"), tuple(_DECAYS))
        return cls(**given)

    @property
    def examples_per_step(self) -> int:
        return self.batch_size * self.gradient_accumulation_steps

    def rate_factor(self, done: int, total: int) -> float:
        """The share of the learning rate for the step after `done` others, as in transformers."""
        if done < self.warmup_steps:
            return done / self.warmup_steps
        return _DECAYS[self.lr_scheduler_type]((done - self.warmup_steps) / (total - self.warmup_steps))


def check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ConfigError(f"`{name}` must be one of {', '.join(choices)}, not {value!r:.80}.")
