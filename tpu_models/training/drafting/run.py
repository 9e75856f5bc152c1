"""One run of `train-draft`, from prompts to a saved draft."""

import gc
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from tpu_models.checkpoints.formats.eagle3 import read_config
from tpu_models.engine.llm import LLM
from tpu_models.engine.requests.params import SamplingParams
from tpu_models.models.eagle3 import Eagle3Config
from tpu_models.training.drafting import recording, start, training
from tpu_models.training.drafting.examples import Batches, Example, Rows, joined
from tpu_models.training.drafting.folder import DraftFolder, digest, draft_config
from tpu_models.training.drafting.training import Acceptance, State
from weight_mapping.errors import ConfigError, Error, InputError

_SAMPLE_ROWS = 20_000
_REPORT_SECONDS = 30
_SAVE_SECONDS = 300


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The flags of the command, which explains them."""

    max_tokens: int
    temperature: float
    draft_vocab_size: int
    intermediate_size: int | None
    depth: int
    steps: int | None
    minutes: float | None
    batch_tokens: int
    learning_rate: float
    restart: bool


@dataclass
class Run:
    plan: Plan
    folder: DraftFolder
    target: dict[str, Any]
    """All that the target's answers depend on, with its `name_or_path` and `architectures`."""
    report: Callable[[str], None]
    _reported: float = field(default_factory=time.monotonic)

    def __call__(
        self, open_llm: Callable[[], LLM], prompts: Sequence[Any], held_out: Sequence[Any]
    ) -> Acceptance:
        with self.folder.held():
            llm = open_llm()
            plan = self.plan
            verifier = {key: self.target[key] for key in ("name_or_path", "architectures")}
            model = llm.engine.model
            values = draft_config(model, verifier, plan.draft_vocab_size, plan.intermediate_size)
            config = read_config(values, model, "The draft")
            tests = [self._job(llm, n, each, "held-out prompt") for n, each in enumerate(held_out)]
            lessons = [self._job(llm, n, each, "prompt") for n, each in enumerate(prompts)]
            identity = np.frombuffer(
                digest([values, [job[0].path.name for job in lessons]]).encode(), np.uint8
            )
            saved = {} if plan.restart else self.folder.load_state()
            if saved and not np.array_equal(saved["identity"], identity):
                raise ConfigError(
                    f"{self.folder.path} holds a draft for another model, other prompts or other sizes. Pass "
                    "--restart to replace it; the answers that still apply are kept."
                )
            self._record(llm, config, [*tests, *lessons])
            examples, tested = (_answered([job[0] for job in jobs]) for jobs in (lessons, tests))
            state = State.of(saved) if saved else self._start(config, model, examples)
            counters = saved.get("counters", np.zeros(3))
            del llm, model, saved
            gc.collect()

            def save(state: State, counters: np.ndarray) -> Acceptance:
                draft = training.finished(config, state)
                self.folder.save_state(state.flat() | {"counters": counters, "identity": identity})
                self.folder.save_draft(values, draft)
                return training.measure(draft, tested)

            return save(*self._train(config, jax.device_put(state), counters, examples, save))

    def _job(self, llm: LLM, number: int, prompt: Any, kind: str) -> tuple[Example, Any, SamplingParams]:
        """A prompt's file, its tokens and how to answer it. Held-out answers are greedy."""
        held_out = kind != "prompt"
        # A prefix that the cache has is neither computed nor learnt from. Scoring a prompt bypasses the
        # cache, so that the draft does meet the system message, and is always measured with it.
        whole = held_out or number % 4 == 0
        temperature = 0.0 if held_out else self.plan.temperature
        settings = {"max_tokens": self.plan.max_tokens, "temperature": temperature}
        params = SamplingParams(**settings, seed=number, prompt_logprobs=0 if whole else None)  # type: ignore[arg-type]
        try:
            if isinstance(prompt, str) and llm.get_tokenizer().chat_template:
                prompt = [{"role": "user", "content": prompt}]
            if isinstance(prompt, list):
                prompt, params = llm.frontend.render_turn(prompt, params)
            submission = llm.frontend.prepare(prompt)
            if submission.attachments:
                raise InputError("Drafts train on text alone.")
        except InputError as error:
            raise InputError(f"{kind.capitalize()} {number + 1}: {error}") from None
        example = self.folder.example(self.target, submission.tokens, settings, whole)
        return example, {"prompt_token_ids": submission.tokens}, params

    def _record(self, llm: LLM, config: Eagle3Config, jobs: Sequence[tuple[Example, Any, Any]]) -> None:
        missing = list({job[0]: job for job in jobs if not job[0].path.exists()}.values())
        if not missing:
            return
        self.report(f"Generating {len(missing):,} answers.")
        answers = recording.answers(llm, config.eagle_aux_hidden_state_layer_ids, missing)
        for done, (example, prompt, answer, states) in enumerate(answers, 1):
            self.folder.write(example.path, Example.encode(prompt + answer, len(prompt), states))
            self._progress(f"Answer {done:,} of {len(missing):,}")

    def _start(self, config: Eagle3Config, model: Any, examples: Sequence[Example]) -> State:
        answers = (example.answer() for example in examples)
        ids, counts = start.vocabulary(answers, config.draft_vocab_size, config.vocab_size)
        sample: list[Rows] = []
        size = 0
        for index in np.random.default_rng(0).permutation(len(examples)):
            sample.append(examples[index].rows())
            if (size := size + len(sample[-1].label)) >= _SAMPLE_ROWS:
                break
        return State.new(
            *start.start(config, joined(sample, size), ids, counts, recording.tables(model, ids))
        )

    def _train(
        self,
        config: Eagle3Config,
        state: State,
        counters: np.ndarray,
        examples: Sequence[Example],
        save: Callable[[State, np.ndarray], Acceptance],
    ) -> tuple[State, np.ndarray]:
        """`counters` are the steps done, the examples taken and the seconds spent."""
        plan = self.plan
        step = int(counters[0])
        positions = sum(map(len, examples))
        batches = Batches(examples, plan.batch_tokens, int(counters[1]))
        epochs = max(3 * positions // (batches.lines * batches.length), 1)
        steps = plan.steps or (math.inf if plan.minutes else epochs)
        self.report(f"Training on {positions:,} positions of {len(examples):,} answers, from step {step}.")
        saved = time.monotonic()
        began = saved - counters[2]
        while (done := max(step / steps, counters[2] / 60 / (plan.minutes or math.inf))) < 1:
            rate = plan.learning_rate * min((step + 1) / 10, 1, (1 - done) / 0.8)
            # Further steps multiply the cost, and teach little until the first one is good.
            state, loss = training.update(config, 1 if done < 0.5 else plan.depth, state, next(batches), rate)
            if not np.isfinite(loss):
                raise Error(
                    f"The loss is {loss} at step {step}. Run this again with a lower --learning-rate."
                )
            step += 1
            counters = np.array([step, batches.taken, time.monotonic() - began])
            self._progress(f"Step {step:,}, {done:.0%} done, loss {loss:.3f}")
            if time.monotonic() - saved > _SAVE_SECONDS:
                self.report(f"Saved step {step:,}: {save(state, counters)}")
                saved = time.monotonic()
        self.report(f"Trained for {step:,} steps.")
        return state, counters

    def _progress(self, line: str) -> None:
        if time.monotonic() - self._reported >= _REPORT_SECONDS:
            self._reported = time.monotonic()
            self.report(line)


def _answered(examples: Sequence[Example]) -> list[Example]:
    """Those with a token to draft: the first of an answer is always the target's own."""
    if not (kept := [example for example in examples if len(example.answer()) > 2]):
        raise InputError(
            "The model ends its answers at once, which leaves nothing to learn. Try other prompts."
        )
    return kept
