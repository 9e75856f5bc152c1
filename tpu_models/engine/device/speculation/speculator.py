"""A proposer and its pace, as `speculative_config` asks for them."""

import time
from collections.abc import Sequence
from typing import Any

from jax.sharding import Mesh

from tpu_models.checkpoints.checkpoint import Opened
from tpu_models.distributed import hosts
from tpu_models.engine.device.batches import Computed
from tpu_models.engine.device.speculation.config import SpeculativeConfig
from tpu_models.engine.device.speculation.eagle import EagleProposer
from tpu_models.engine.device.speculation.ngram import NgramProposer
from tpu_models.engine.device.speculation.pace import Pace
from tpu_models.engine.device.speculation.proposer import Proposer, Tokens
from tpu_models.engine.device.weights import load_for_serving
from tpu_models.engine.scheduling.plans import NO_TOKEN, StepPlan, StepResult
from tpu_models.kernels.base import Backend, notice
from tpu_models.layers.decoder import CausalLM


class Speculator:
    def __init__(
        self,
        config: SpeculativeConfig,
        target: CausalLM,
        draft: Opened | None,
        backend: Backend,
        mesh: Mesh | None,
    ) -> None:
        self.proposer: Proposer = NgramProposer(config.prompt_lookup_min, config.prompt_lookup_max)
        if draft is not None:
            model: Any = load_for_serving(draft, backend, mesh)
            self.proposer = EagleProposer(target, model, backend, mesh, config.max_drafts)
        self._clock = time.perf_counter()
        self._pace = Pace(config.max_drafts, fixed=config.num_speculative_tokens is not None)
        if hosts.spans_hosts(mesh) and not self._pace.fixed:
            notice(
                "Hosts' clocks would disagree, so each step drafts 3 tokens. Set `num_speculative_tokens`."
            )
            self._pace = Pace(3, fixed=True)

    def choose(self, step: Computed) -> int:
        """How many tokens to draft after this step."""
        sampling = sum(end >= len(request.tokens) for _, (request, _, end) in step.placed)
        return self._pace.choose(sampling) if sampling else 0

    def draft(self, plans: Sequence[StepPlan], step: Computed, result: StepResult, count: int) -> Tokens:
        """The drafts for the next step, as soon as this one's tokens have come."""
        before = self._clock
        self._clock = time.perf_counter()
        sampled = {
            request: tokens
            for request, tokens in result.tokens.items()
            if NO_TOKEN not in tokens and request not in result.errors
        }
        if sampled:
            outcomes = [(len(request.drafts), len(tokens) - 1) for request, tokens in sampled.items()]
            drafted, accepted = map(sum, zip(*outcomes, strict=True))
            rejected = sum(taken < offered for offered, taken in outcomes)
            decoding = all(
                request.generated and start >= len(request.tokens) - 1
                for _, (request, start, _) in step.placed
            )
            seconds = self._clock - before if decoding else None
            self._pace.verified(len(sampled), drafted, accepted, rejected, seconds)
        return self.proposer.propose(plans, step, sampled, count)
