"""GRPO (arXiv 2402.03300), with one update for each batch that the engine samples."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpu_models.engine.llm import LLM
from tpu_models.engine.requests.outputs import CompletionOutput
from tpu_models.engine.requests.params import SamplingParams
from tpu_models.layers.decoder import CausalLM
from tpu_models.training.loss import IGNORED
from tpu_models.training.tuning.batches import Work
from tpu_models.training.tuning.examples import Encoder, Labelled, Prompt
from tpu_models.training.tuning.objectives import Objective, Sums
from tpu_models.training.tuning.rewards import Rewards, advantages
from weight_mapping.errors import ConfigError

LOSS_TYPES = ("dapo", "grpo", "dr_grpo")
_MAX_CORRECTION = 3.0
_MAX_SEQUENCES = 256
"""In the engine at once, which bounds its cache."""


@dataclass(kw_only=True)
class Grpo(Objective):
    rewards: Rewards
    tokenizer_folder: Path | None
    num_generations: int
    max_completion_length: int
    beta: float
    temperature: float
    loss_type: str
    scale_rewards: bool

    name = "grpo"
    learning_rate = 1e-6

    def __post_init__(self) -> None:
        self.needs_reference = self.beta > 0
        self._llm: LLM | None = None
        self._decode: Callable[[list[int]], str] = lambda _: ""
        self._end_tokens: list[int] = []
        self._columns: dict[str, None] = {}
        self._longest = 0

    def options(self) -> dict[str, Any]:
        names = (
            "num_generations",
            "max_completion_length",
            "beta",
            "temperature",
            "loss_type",
            "scale_rewards",
        )
        return {name: getattr(self, name) for name in names} | {"reward_weights": self.rewards.weights}

    def max_length(self, given: int | None, context: int) -> int:
        """Of a prompt."""
        if self.max_completion_length >= context:
            raise ConfigError(
                f"`max_completion_length` of {self.max_completion_length} leaves no place for a prompt in "
                f"the model's context of {context}."
            )
        return min(given or context, context - self.max_completion_length)

    def read(self, encoder: Encoder, data: Any, name: str) -> list[Prompt]:
        prompts = encoder.prompts(data, name)
        self._longest = max(self._longest, self.longest(prompts))
        self._columns |= {str(column): None for prompt in prompts for column in prompt.row}
        if encoder.tokenizer.exists:
            self._decode = encoder.tokenizer.decoder(True)
        if any(map(_is_chat, prompts)):
            self._end_tokens = encoder.turns.end_tokens
        return prompts

    def contents(self, example: Prompt) -> Iterable[np.ndarray]:
        return [np.array(example.tokens, np.int32)]

    def longest(self, examples: Sequence[Prompt]) -> int:
        return max(len(prompt.tokens) for prompt in examples) + self.max_completion_length

    def lengths(self, examples: Sequence[Prompt], random: np.random.Generator) -> list[int]:
        """A guess: completions end anywhere, a share of them at the limit, and some groups teach nothing."""
        kept = examples[: int(random.integers(len(examples))) + 1]
        sizes = random.integers(self.max_completion_length, size=(len(kept), self.num_generations)) + 1
        sizes[random.random(sizes.shape) < random.random()] = self.max_completion_length
        return [len(prompt.tokens) + size for prompt, row in zip(kept, sizes, strict=True) for size in row]

    def work(self, examples: Sequence[Prompt], policy: Callable[[], CausalLM], seed: Sequence[int]) -> Work:
        outputs = self._sample(examples, policy(), seed)
        prompts = [prompt for prompt in examples for _ in range(self.num_generations)]
        ids = [list(output.token_ids) for output in outputs]
        completions = [
            [{"role": "assistant", "content": text}] if _is_chat(prompt) else text
            for prompt, text in zip(prompts, map(self._decode, ids), strict=True)
        ]
        rewards, metrics = self.rewards([each.row for each in prompts], list(self._columns), completions, ids)
        gains = advantages(rewards.reshape(len(examples), -1), self.scale_rewards).ravel()
        total = sum(map(len, ids))
        metrics["completions/mean_length"] = total / len(ids)
        metrics["completions/clipped_ratio"] = sum(x.finish_reason == "length" for x in outputs) / len(ids)
        work = Work([], total, {"advantage": [], "sampled": [], "weight": []}, metrics)
        for prompt, output, gain in zip(prompts, outputs, gains, strict=True):
            tokens = [*prompt.tokens, *output.token_ids]
            sampled = [
                x[token].logprob for token, x in zip(output.token_ids, output.logprobs or (), strict=True)
            ]
            # With no advantage and no penalty there is no gradient. A NaN must still reach the loss.
            if not gain and not self.beta and math.isfinite(sum(sampled)):
                continue
            divisor = {"dapo": total / len(ids), "grpo": len(sampled), "dr_grpo": self.max_completion_length}
            work.units.append([Labelled.of(tokens, [(len(prompt.tokens), len(tokens))])])
            work.columns["advantage"].append(np.full(len(tokens), gain))
            work.columns["sampled"].append(np.pad(sampled, (len(prompt.tokens), 0)))
            work.columns["weight"].append(np.full(len(tokens), total / len(ids) / divisor[self.loss_type]))
        return work

    def sums(self, scores: jax.Array, batch: Mapping[str, jax.Array]) -> Sums:
        counted = batch["labels"] != IGNORED
        present = jax.lax.stop_gradient(scores)
        ratio = jnp.exp(scores - present)  # 1, with the gradient of the log-probability.
        # The engine rounds differently, so it sampled from a policy that is close to this one.
        correction = jnp.minimum(jnp.exp(present - batch["sampled"]), _MAX_CORRECTION)
        losses = -ratio * batch["advantage"] * correction
        sums = {}
        if self.beta:
            gap = batch["reference"] - scores
            divergence = (jnp.expm1(gap) - gap) * ratio
            losses += self.beta * divergence
            sums["kl"] = divergence.sum()
        return sums | {"loss": jnp.where(counted, losses * batch["weight"], 0).sum()}

    def _sample(
        self, prompts: Sequence[Prompt], model: CausalLM, seed: Sequence[int]
    ) -> list[CompletionOutput]:
        if self._llm is None:
            self._llm = LLM(
                model,
                tokenizer=self.tokenizer_folder,
                max_model_len=self._longest,
                max_num_seqs=_MAX_SEQUENCES,
                logprobs_mode="processed_logprobs",
            )
        else:
            self._llm.update_weights(model)
        # Each setting that generation_config.json may hold is turned off, or the samples would be off-policy.
        params = [
            SamplingParams(
                n=self.num_generations,
                temperature=self.temperature,
                top_p=1.0,
                top_k=0,
                min_p=0.0,
                repetition_penalty=1.0,
                min_tokens=0,
                max_tokens=self.max_completion_length,
                stop_token_ids=self._end_tokens,
                logprobs=0,
                seed=int(each),
            )
            for each in np.random.SeedSequence(seed).generate_state(len(prompts), np.uint64)
        ]
        results = self._llm.generate([{"prompt_token_ids": prompt.tokens} for prompt in prompts], params)
        return [output for result in results for output in result.outputs]


def _is_chat(prompt: Prompt) -> bool:
    return isinstance(prompt.row["prompt"][0], dict)
