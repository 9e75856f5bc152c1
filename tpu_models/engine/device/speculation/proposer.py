"""What the runner asks of a proposer."""

from collections.abc import Mapping, Sequence
from typing import Any

from tpu_models.engine.device.batches import Computed
from tpu_models.engine.device.pending_tokens import PendingTokens
from tpu_models.engine.device.tables import DeviceTables
from tpu_models.engine.requests.request import Request
from tpu_models.engine.scheduling.pages import Layout
from tpu_models.engine.scheduling.plans import StepPlan
from tpu_models.engine.settings import Settings
from tpu_models.kernels.base import Pages
from tpu_models.layers.decoder import CausalLM

Tokens = Mapping[Request, list[int]]


class Proposer:
    """This one proposes nothing."""

    taps: tuple[int, ...] = ()
    """The target's layers whose inputs it reads."""

    def layout(self, target: Layout) -> Layout:
        """The target's layout, with any page table that the proposer needs and the target lacks."""
        return target

    def set_model(self, target: CausalLM) -> None:
        """Take what it shares with the target, whose weights are new."""

    def abstract_pools(self, count: int, settings: Settings) -> list[Pages]:
        return []

    def start(
        self, pools: list[Pages], settings: Settings, pending: PendingTokens, tables: DeviceTables
    ) -> None:
        """Take new pools of its own."""

    def warmup(self, idle: Sequence[StepPlan], tapped: Any) -> None:
        """Compile what follows a step of this bucket."""

    def propose(self, plans: Sequence[StepPlan], step: Computed, sampled: Tokens, count: int) -> Tokens:
        """Up to `count` tokens to follow each request's `sampled` ones. Comes before every commit.

        They may refer to pending tokens, so that the next step can start while they are being computed.
        """
        return {}

    def reveal(self) -> Tokens:
        """Wait for what the last proposal stood for. Gives it only once."""
        return {}
