"""`sft`, `dpo` and `grpo`."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import jax

from tpu_models.dependencies import DependencyError
from tpu_models.engine.frontend.tokenizer import Tokenizer
from tpu_models.engine.requests.params import MAX_N, check_number
from tpu_models.layers.decoder import CausalLM
from tpu_models.training.tuning.grpo import LOSS_TYPES, Grpo
from tpu_models.training.tuning.objectives import Dpo, Objective, Sft
from tpu_models.training.tuning.rewards import Rewards
from tpu_models.training.tuning.settings import POSITIVE, Settings, check_choice
from weight_mapping import hub
from weight_mapping.errors import ConfigError

_EXTRA = ("grain", "orbax", "pyarrow", "tensorboardX")


@dataclass(frozen=True)
class Run:
    output_dir: Any
    history: list[dict[str, Any]] = field(repr=False)
    """The metrics of each step, from the first one of a resumed run on."""


def sft(model: Any, data: Any, **options: Any) -> Run:
    """Train a model in place on demonstrations: its adapters if it has any, and else every float weight.

    Args:
        model: A model that `load` returned.
        data: A list of dicts, a data set, or a JSON Lines, JSON, CSV or Parquet file. A row has `text`,
            `messages`, `prompt` and `completion`, or `input_ids`. Only the assistant's tokens count.
        options: `output_dir`, `max_steps`, `num_train_epochs`, `learning_rate`, `lr_scheduler_type`,
            `warmup_steps`, `weight_decay`, `max_grad_norm`, `batch_size`, `gradient_accumulation_steps`,
            `gradient_checkpointing`, `max_length`, `seed`, `save_steps`, `eval_dataset`, `eval_steps`,
            `logging_steps` and `tokenizer`. With the `output_dir` of an earlier run, it resumes.
    """
    return _train(model, data, Settings.of(options), lambda _: Sft())


def dpo(model: Any, data: Any, *, beta: float = 0.1, **options: Any) -> Run:
    """Train a model in place on rows of `prompt`, `chosen` and `rejected`. The options are those of `sft`.

    A higher `beta` keeps it closer to the reference, which is the model with its adapters off or, if it
    has none, as it was at the start.
    """
    check_number("beta", beta, Real, POSITIVE)
    settings = Settings.of(options)
    return _train(model, data, settings, lambda _: Dpo(float(beta), settings.examples_per_step))


def grpo(
    model: Any,
    data: Any,
    reward_funcs: Callable[..., Any] | Sequence[Callable[..., Any]] = (),
    *,
    reward_weights: Sequence[float] | None = None,
    num_generations: int = 8,
    max_completion_length: int = 64,
    beta: float = 0.0,
    temperature: float = 1.0,
    loss_type: str = "dapo",
    scale_rewards: str | bool = "group",
    **options: Any,
) -> Run:
    """Train a model in place on rewards for its own completions of each row's `prompt`.

    Args:
        model, data, options: As for `sft`. `batch_size` counts prompts.
        reward_funcs: Each is called with `prompts`, `completions`, `completion_ids` and the other columns,
            and returns a number or None for each completion.
        reward_weights: One for each function. By default their rewards are added.
        num_generations: Completions of each prompt.
        max_completion_length: In tokens.
        beta: The weight of the KL penalty, against the same reference as in `dpo`.
        temperature: For sampling, and for the log-probabilities in the loss.
        loss_type: `dapo` averages over all tokens, `grpo` within each completion first, and `dr_grpo`
            divides by `max_completion_length`.
        scale_rewards: `group` divides advantages by their group's standard deviation, and `none` does not.
    """
    check_number("num_generations", num_generations, Integral, 2, MAX_N)
    check_number("max_completion_length", max_completion_length, Integral, 1)
    check_number("beta", beta, Real, 0)
    check_number("temperature", temperature, Real, 1e-3)
    check_choice("loss_type", loss_type, LOSS_TYPES)
    if not isinstance(scale_rewards, bool):
        check_choice("scale_rewards", scale_rewards, ("group", "none"))
    rewards = Rewards(reward_funcs, reward_weights)

    def objective(tokenizer_folder: Path | None) -> Grpo:
        return Grpo(
            rewards=rewards,
            tokenizer_folder=tokenizer_folder,
            num_generations=int(num_generations),
            max_completion_length=int(max_completion_length),
            beta=float(beta),
            temperature=float(temperature),
            loss_type=loss_type,
            scale_rewards=scale_rewards in (True, "group"),
        )

    return _train(model, data, Settings.of(options), objective)


def require_extra() -> None:
    if missing := [name for name in _EXTRA if find_spec(name) is None]:
        raise DependencyError(f"Training needs {', '.join(missing)}: pip install '.[train]'")


def _train(model: Any, data: Any, settings: Settings, objective: Callable[[Path | None], Objective]) -> Run:
    require_extra()
    _check_model(model)
    from tpu_models.training.tuning.loop import Loop

    with _folder_of(settings.tokenizer) as given:
        tokenizer = Tokenizer(given or model.origin.folder)
        tokenizer.wait()
        history = Loop(model, objective(given), data, settings, tokenizer).run()
    return Run(settings.output_dir, history)


def _check_model(model: Any) -> None:
    if not isinstance(model, CausalLM) or model.origin is None:
        raise ConfigError(f"A trainer takes a model that `load` returned, not {model!r:.80}.")
    if model.task != "generate":
        raise ConfigError(f"A trainer takes a model that generates text. This one's task is `{model.task}`.")
    for leaf in jax.tree.leaves(model):
        if isinstance(leaf, jax.ShapeDtypeStruct) or (isinstance(leaf, jax.Array) and leaf.is_deleted()):
            raise ConfigError("The model has no values: it is abstract, or was donated to a jitted function.")
        if not getattr(leaf, "is_fully_addressable", True):
            raise ConfigError("The trainers run on one host, and this model spans several.")


@contextmanager
def _folder_of(tokenizer: Any) -> Iterator[Path | None]:
    """The engine reads a tokenizer from a folder, so one that is given as an object is written to one."""
    if tokenizer is None:
        yield None
    elif isinstance(tokenizer, str | os.PathLike):
        yield hub.locate(tokenizer, None, weights=False)
    elif hasattr(tokenizer, "save_pretrained") and hasattr(tokenizer, "encode"):
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            yield Path(folder)
    else:
        raise ConfigError(
            f"`tokenizer` must be a folder, a hub id or transformers' own, not {tokenizer!r:.80}."
        )
