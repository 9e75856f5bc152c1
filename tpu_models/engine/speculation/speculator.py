"""A proposer and its pace, as `speculative_config` asks for them."""

import time
from collections.abc import Sequence
from typing import Any

from jax.sharding import Mesh

from tpu_models import hosts
from tpu_models.checkpoints.opened import Opened
from tpu_models.engine.scheduler import NO_TOKEN, StepPlan, StepResult
from tpu_models.engine.speculation.config import SpeculativeConfig
from tpu_models.engine.speculation.eagle import EagleProposer
from tpu_models.engine.speculation.ngram import NgramProposer
from tpu_models.engine.speculation.pace import Pace
from tpu_models.engine.speculation.proposer import Proposer, Tokens
from tpu_models.engine.weights import load_for_serving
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
            self.proposer = EagleProposer(target, model, backend, mesh, config.most)
        self._pace = Pace(config.most, fixed=config.num_speculative_tokens is not None)
        if hosts.spans_hosts(mesh) and not self._pace.fixed:
            notice(
                "Hosts' clocks would disagree, so each step drafts 3 tokens. Set `num_speculative_tokens`."
            )
            self._pace = Pace(3, fixed=True)

    def draft(self, plans: Sequence[StepPlan], tapped: Any, result: StepResult, seconds: float) -> Tokens:
        """The drafts for the next step. `seconds` is how long this one took."""
        work = [each for plan in plans for each in plan.work]
        sampled = {request: tokens for request, tokens in result.tokens.items() if NO_TOKEN not in tokens}
        if not sampled:
            return self.proposer.propose(plans, tapped, sampled, 0)
        outcomes = [(end - len(r.tokens), len(sampled[r]) - 1) for r, _, end in work if r in sampled]
        decoding = all(start == len(request.tokens) - 1 for request, start, _ in work)
        drafted, accepted = map(sum, zip(*outcomes, strict=True))
        rejected = sum(taken < offered for offered, taken in outcomes)
        self._pace.verified(len(sampled), drafted, accepted, rejected, seconds if decoding else None)
        count, start = self._pace.choose(len(sampled)), time.perf_counter()
        drafts = self.proposer.propose(plans, tapped, sampled, count)
        if decoding:
            self._pace.proposed(len(sampled), count, time.perf_counter() - start)
        return drafts
