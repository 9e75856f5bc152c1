"""The optimizer's loop, and measuring a draft on held-out answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tpu_models.models.eagle3 import Eagle3, Eagle3Config
from tpu_models.training.drafting import unrolling
from tpu_models.training.drafting.examples import Example, Rows, joined
from tpu_models.training.drafting.start import Basis, Parameters, assemble

MEASURED_DEPTH = 4

# Muon for the matrices, and Adam for the norms. The schedule scales their updates.
_OPTIMIZER = optax.contrib.muon(
    1.0,
    ns_steps=4,
    beta=0.85,
    adam_b2=0.95,
    adam_learning_rate=0.3,
    muon_weight_dimension_numbers=partial(
        jax.tree.map, lambda x: optax.contrib.MuonDimensionNumbers(1, 0) if x.ndim == 2 else None
    ),
)


class State(NamedTuple):
    parameters: Parameters
    moments: Any
    basis: Basis

    @classmethod
    def new(cls, parameters: Parameters, basis: Basis) -> "State":
        return cls(parameters, _OPTIMIZER.init(parameters), basis)

    def flat(self) -> dict[str, Any]:
        named = {f"parameters.{name}": x for name, x in self.parameters.items()}
        named |= {f"basis.{name}": x for name, x in self.basis._asdict().items()}
        return named | {f"moments.{n}": x for n, x in enumerate(jax.tree.leaves(self.moments))}

    @classmethod
    def of(cls, flat: dict[str, Any]) -> "State":
        def under(prefix: str) -> dict[str, Any]:
            return {name.removeprefix(prefix): x for name, x in flat.items() if name.startswith(prefix)}

        parameters = under("parameters.")
        moments = under("moments.")
        structure = jax.tree.structure(jax.eval_shape(_OPTIMIZER.init, parameters))
        leaves = [moments[str(n)] for n in range(len(moments))]
        return cls(parameters, jax.tree.unflatten(structure, leaves), Basis(**under("basis.")))


@partial(jax.jit, static_argnames=("config", "depth"), donate_argnames="state")
def update(
    config: Eagle3Config, depth: int, state: State, rows: Rows, rate: float
) -> tuple[State, jax.Array]:
    def objective(parameters: Parameters) -> jax.Array:
        return unrolling.loss(assemble(config, parameters, state.basis), state.basis, rows, depth)

    loss, gradients = jax.value_and_grad(objective)(state.parameters)
    steps, moments = _OPTIMIZER.update(gradients, state.moments, state.parameters)
    parameters = jax.tree.map(lambda x, step: x + rate * step, state.parameters, steps)
    return State(parameters, moments, state.basis), loss


@partial(jax.jit, static_argnames="config")
def finished(config: Eagle3Config, state: State) -> Eagle3:
    """The draft, with its weights rounded as they are saved."""

    def rounded(x: jax.Array) -> jax.Array:
        return jax.lax.reduce_precision(x, 8, 7) if x.dtype == jnp.float32 else x

    return jax.tree.map(rounded, assemble(config, state.parameters, state.basis))


@dataclass(frozen=True)
class Acceptance:
    """On the target's greedy answers. Entry d is for step d + 1."""

    rates: list[float]
    """How often that step's draft is right, when all before it were."""
    tokens: list[float]
    """Tokens per verification, with so many drafts."""

    def __str__(self) -> str:
        rates = " ".join(f"{x:.0%}" for x in self.rates)
        tokens = " ".join(f"{x:.2f}" for x in self.tokens)
        return f"with 1 to {len(self.rates)} drafts, acceptance {rates}, tokens per verification {tokens}"


_hits = jax.jit(unrolling.hits, static_argnames="depth")


def measure(draft: Eagle3, examples: Sequence[Example]) -> Acceptance:
    length = max(map(len, examples))
    answers = []
    for example in examples:
        rows = joined([example.rows()], length)
        hits = _hits(draft, Rows(*(column[None] for column in rows)), MEASURED_DEPTH)
        answers.append(np.asarray(hits)[:, 0, rows.answer])
    tried, right = np.zeros((2, MEASURED_DEPTH))
    for hit in answers:
        alive = np.ones(hit.shape[1], bool)
        for step in range(MEASURED_DEPTH):
            tried[step] += alive.sum()
            alive = alive & hit[step, step:]
            right[step] = right[step] + alive.sum()
            alive = alive[:-1]
    depths = range(1, MEASURED_DEPTH + 1)
    tokens = [unrolling.tokens_per_verification(answers, depth) for depth in depths]
    return Acceptance((right / np.maximum(tried, 1)).tolist(), tokens)
