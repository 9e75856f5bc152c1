"""The one training loop."""

import hashlib
import logging
import math
import sys
from collections import defaultdict
from contextlib import ExitStack
from typing import Any

import grain
import numpy as np
from tqdm.auto import tqdm

from tpu_models import sharding
from tpu_models.checkpoints.save import save
from tpu_models.engine.frontend.tokenizer import Tokenizer
from tpu_models.engine.settings import context_of
from tpu_models.kernels.records import keep_compilations
from tpu_models.layers.decoder import CausalLM
from tpu_models.training.lora import save_lora
from tpu_models.training.tuning.batches import choose_shape, micro_batches
from tpu_models.training.tuning.examples import Encoder
from tpu_models.training.tuning.folder import History, RunFolder
from tpu_models.training.tuning.learner import Learner
from tpu_models.training.tuning.objectives import Objective
from tpu_models.training.tuning.settings import Settings
from weight_mapping.errors import Error

_ADAPTER_RATE = 1e-4
_SAMPLED_STEPS = 16
_SHOWN = ("loss", "reward", "eval_loss", "eval_reward")
_log = logging.getLogger("tpu_models")


class DivergenceError(Error, FloatingPointError):
    """A loss, a gradient or a weight is not finite."""


class Loop:
    """A step's examples and samples follow from the seed and its number, so no iterator is saved."""

    def __init__(
        self, model: CausalLM, objective: Objective, data: Any, settings: Settings, tokenizer: Tokenizer
    ) -> None:
        self._model = model
        self._objective = objective
        self._settings = settings
        self._tokenizer = tokenizer
        max_length = objective.max_length(settings.max_length, context_of(model.config))
        encoder = Encoder(tokenizer, model.config.vocab_size, max_length)
        self._examples = objective.read(encoder, data, "data")
        held_out = settings.eval_dataset
        self._held_out = [] if held_out is None else objective.read(encoder, held_out, "eval_dataset")
        self._order = grain.MapDataset.range(len(self._examples)).shuffle(seed=settings.seed).repeat()
        self._epoch_steps = -(-len(self._examples) // settings.examples_per_step)
        self._total = settings.max_steps or math.ceil(settings.num_train_epochs * self._epoch_steps)

        keep_compilations()
        self._learner = Learner(model, objective, settings)
        default_rate = _ADAPTER_RATE if self._learner.has_adapters else objective.learning_rate
        self._rate = default_rate if settings.learning_rate is None else settings.learning_rate
        random = np.random.default_rng(0)
        self._shape = choose_shape(
            [objective.lengths(self._batch(done), random) for done in range(_SAMPLED_STEPS)],
            objective.longest(self._examples + self._held_out),
            sharding.attention_ranks(self._learner.mesh),
        )

    def run(self) -> History:
        settings = self._settings
        with ExitStack() as held:
            folder = None if settings.output_dir is None else RunFolder(settings.output_dir, held)
            identity = self._identity()
            history = folder.history(identity) if folder else []
            resumed = len(history)
            if folder and resumed:
                self._restore(folder)
                folder.record(history[-1])  # At a kill, the writer's thread may still have held it.
                state = "is already at" if resumed >= self._total else "resumes after"
                _log.warning(f"The run in {folder.path} {state} step {resumed} of {self._total}.")
            name = self._objective.name
            bar = held.enter_context(tqdm(desc=name, total=self._total, initial=resumed, disable=None))
            for step in range(resumed + 1, self._total + 1):
                entry = self._step(step)
                if not all(map(math.isfinite, entry.values())):
                    raise self._diverged(entry, folder, resumed)
                history.append(entry)
                self._show(bar, entry)
                if folder:
                    folder.record(entry)
                    if step % settings.save_steps == 0 or step == self._total:
                        folder.save(self._state(), identity, history)
            self._learner.write_back()
            if folder:
                self._save_result(folder)
        return history

    def _batch(self, done: int) -> list[Any]:
        """An epoch's last batch may be short."""
        count = len(self._examples)
        size = self._settings.examples_per_step
        epoch, number = divmod(done, self._epoch_steps)
        places = range(number * size, min((number + 1) * size, count))
        return [self._examples[self._order[epoch * count + place]] for place in places]

    def _step(self, step: int) -> dict[str, Any]:
        settings = self._settings
        work = self._objective.work(self._batch(step - 1), self._learner.policy, (settings.seed, 0, step))
        gradient, sums = self._learner.gradient(micro_batches(work, self._shape))
        rate = self._rate * settings.rate_factor(step - 1, self._total)
        norm, finite = self._learner.update(gradient, work.count, rate)
        del gradient
        entry = {"step": step} | {name: value / work.count for name, value in sums.items()} | work.metrics
        entry |= {"grad_norm": norm, "learning_rate": rate, "epoch": step / self._epoch_steps}
        if not finite:
            return entry | {"update": math.nan}
        if self._held_out and (
            step % (settings.eval_steps or settings.save_steps) == 0 or step == self._total
        ):
            entry |= self._evaluate()
        return entry

    def _evaluate(self) -> dict[str, float]:
        size = self._settings.examples_per_step
        totals: dict[str, float] = defaultdict(float)
        counts: dict[str, float] = defaultdict(float)
        for start in range(0, len(self._held_out), size):
            examples = self._held_out[start : start + size]
            work = self._objective.work(examples, self._learner.policy, (self._settings.seed, 1, start))
            for name, value in self._learner.evaluate(micro_batches(work, self._shape)).items():
                totals[name] += value
                counts[name] += work.count
            for name, value in work.metrics.items():
                totals[name] += value * len(examples)
                counts[name] += len(examples)
        return {f"eval_{name}": totals[name] / counts[name] for name in totals if name != "num_tokens"}

    def _diverged(self, entry: dict[str, Any], folder: RunFolder | None, resumed: int) -> DivergenceError:
        step = entry["step"]
        name = next(name for name, value in entry.items() if not math.isfinite(value))
        outcome = "The model is unchanged."
        if folder and name == "loss" and folder.step == step - 1 > resumed:
            folder.discard_last()  # Its weights gave this loss.
        if folder and folder.step:
            self._restore(folder)
            self._learner.write_back()
            outcome = (
                f"The model has the weights of the last good checkpoint, step {folder.step} in {folder.path}."
            )
        return DivergenceError(
            f"The {name} of step {step} is not finite ({entry[name]}), so the run has stopped. {outcome} "
            "A lower `learning_rate` may help."
        )

    def _identity(self) -> dict[str, Any]:
        """What must not change when a run resumes."""
        digest = hashlib.sha256()
        for example in self._examples:
            for array in self._objective.contents(example):
                digest.update(len(array).to_bytes(8, "little") + array.astype("<i4").tobytes())
        return {
            "method": self._objective.name,
            "model": self._learner.fingerprint(),
            "data": digest.hexdigest(),
            "seed": self._settings.seed,
            "batch_size * gradient_accumulation_steps": self._settings.examples_per_step,
        } | self._objective.options()

    def _state(self) -> dict[str, Any]:
        reference = self._learner.reference
        return self._learner.state | ({"reference": reference} if reference else {})

    def _restore(self, folder: RunFolder) -> None:
        state = dict(folder.restore(self._state()))
        self._learner.reference = state.pop("reference", {})
        self._learner.state = state

    def _save_result(self, folder: RunFolder) -> None:
        if self._learner.has_adapters:
            save_lora(self._model, folder.path)
        else:
            save(
                self._model,
                folder.path,
                "orbax" if self._learner.is_quantized else "safetensors",
                overwrite=True,
            )
        if self._settings.tokenizer is not None:
            self._tokenizer.loaded.save_pretrained(folder.path)

    def _show(self, bar: tqdm, entry: dict[str, Any]) -> None:
        """A bar on a terminal or in a notebook, and lines in a log."""
        step = entry["step"]
        text = ", ".join(f"{name} {entry[name]:.4g}" for name in _SHOWN if name in entry)
        bar.set_postfix_str(text, refresh=False)
        bar.update()
        is_due = step % self._settings.logging_steps == 0 or step in (1, self._total)
        if "eval_loss" in entry or (bar.disable and is_due):
            bar.write(f"Step {step} of {self._total}: {text}", file=sys.stderr)
