"""A recipe whose rounding GPTQ tunes on a text.

The text passes through the model once, outside `jit`. Each matrix is read, solved and written to disk at the
moment when its inputs arrive, and passes on what its quantized self computes. So one matrix is in memory at
a time, or one expert, and each is tuned on the errors of all before it.
"""

import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import qwix
from flax import nnx

from quantization import recipes, rounding, views
from quantization.gptq import Solver
from quantization.lazy import Quantizing, decoded
from quantization.report import summarize
from quantization.spill import Spill
from quantization.tensor import Stored, Weight, as_weight
from tpu_models.checkpoints import tokenizer
from tpu_models.checkpoints.quantized import corpus, quantize
from tpu_models.checkpoints.variables import variables
from tpu_models.kernels.base import Packed
from tpu_models.layers.linear import Embedding, GroupedLinear, Matrix
from tpu_models.layers.passes import DensePass
from weight_mapping import progress
from weight_mapping.arrays import materialize
from weight_mapping.errors import CheckpointError
from weight_mapping.tensor import Tensor, whole

MAX_TOKENS = 32_768
WINDOW = 512
# The bytes that are held at once for each element, in copies of float32 or, for a Hessian, of float64.
_ACTIVATION_BYTES = 24
_HESSIAN_BYTES = 40
_MATRIX_BYTES = 32
_SCORE_BYTES = 16
_COMPILER_BYTES = 384 << 20


def apply(
    model: Any,
    weights: quantize.Weights,
    recipe: recipes.Source,
    file: str | os.PathLike[str],
    folder: Path,
    admit: Callable[[int], None] | None = None,
) -> dict[str, Weight]:
    """As `quantize.apply`, calibrated on a text file with the tokenizer in `folder`.

    `admit` hears how many bytes that will take at most, before it starts.
    """
    recipe = recipes.resolve(recipe)
    text = corpus.read_corpus(file)
    size = max(2, min(WINDOW, model.config.max_position_embeddings))
    windows = corpus.windows(text, tokenizer.tokenizer_in(folder), size, MAX_TOKENS)
    tokens = np.array([window for window in windows if len(window) == len(windows[0])])
    if tokens.max() >= model.config.vocab_size:
        raise CheckpointError(f"The tokenizer in {folder} gives token {tokens.max()}, which the model lacks.")

    if admit is not None:
        admit(peak_bytes(model, tokens.size))
    result = quantize.apply(model, weights, recipe)
    planned = [name for name in result if result[name] is not weights[name]]
    with jax.default_device(rounding.host()):
        solved = _run(model, result, tokens)
    note = f"Calibrated with GPTQ on {tokens.size:,} tokens"
    if rounded := [name.removesuffix(".weight") for name in planned if name not in solved]:
        note += f", except for {summarize(rounded)}"
    model.quantization = dataclasses.replace(model.quantization, notes=(*model.quantization.notes, note))
    return result | solved


def peak_bytes(model: Any, tokens: int) -> int:
    """A bound on what calibration adds to the process: a layer's activations, and solving one matrix."""
    activations = solving = 0
    for layer in quantize.matrices(model.layers).values():
        *_, first, second = layer.weight.get_value().shape
        grouped = isinstance(layer, GroupedLinear)
        inputs = first if grouped else second
        rows = tokens * (getattr(model.config, "num_experts_per_tok", 1) if grouped else 1)
        activations = max(activations, _ACTIVATION_BYTES * rows * (first + second))
        solving = max(solving, _HESSIAN_BYTES * inputs**2 + _MATRIX_BYTES * first * second)
    scores = _SCORE_BYTES * model.config.num_attention_heads * min(tokens, WINDOW) ** 2
    return _COMPILER_BYTES + activations + solving + scores


def _run(model: Any, weights: quantize.Weights, tokens: np.ndarray) -> dict[str, Stored]:
    model = nnx.clone(model)
    spill = Spill()
    taps = {}
    for name, (owner, variable) in variables(model).items():
        if isinstance(owner, Matrix) and variable is owner.weight:
            taps[name] = _Tap(weights[name], spill)
            variable.set_value(taps[name])
        else:
            values = materialize(decoded(weights[name]))
            variable.set_value(jnp.asarray(values, None if values.dtype.kind in "iub" else jnp.float32))
        if isinstance(owner, Embedding):
            owner.dtype = jnp.dtype(jnp.float32)  # The result must not depend on the dtype of the load.
    size = sum(np.prod(weight.shape) for weight in weights.values())
    with progress.bar("Calibrating", int(size)) as advance:
        plain = DensePass.of((1, tokens.shape[1]))
        plain.tokens = jnp.asarray(tokens)
        pass_ = _OneByOne(**vars(plain), after_layer=lambda: advance(int(size // len(model.layers))))
        model.decode(model.embed(tokens), pass_)
    return {name: tap.solved for name, tap in taps.items() if tap.solved is not None}


@dataclasses.dataclass(kw_only=True)
class _OneByOne(DensePass):
    """Attends within one window at a time, so that only its scores are in memory."""

    after_layer: Any

    def run(self, index: int, layer: Any, x: jax.Array) -> jax.Array:
        x = layer(x, self)
        self.after_layer()
        return x

    def attend(self, q_TNH: jax.Array, k_TKH: jax.Array, v_TKV: jax.Array | None, **how: Any) -> jax.Array:
        def window(row: int) -> jax.Array:
            return DensePass.attend(self, *jax.tree.map(lambda x: x[row, None], (q_TNH, k_TKH, v_TKV)), **how)

        return jnp.concatenate([window(row) for row in range(len(q_TNH))])


class _Tap(Packed):
    """Stands in for a weight. If the recipe quantizes it, it is solved on the inputs of its first use."""

    def __init__(self, weight: Weight, spill: Spill) -> None:
        self.planned = weight if isinstance(weight, Quantizing) else None
        self.values: Tensor = decoded(weight.source if isinstance(weight, Quantizing) else weight)
        self.spill = spill
        self.solved: Stored | None = None

    @classmethod
    def matmuls(cls, x: jax.Array, weights: Sequence["_Tap"]) -> list[jax.Array]:
        rows = np.asarray(x, np.float32).reshape(-1, x.shape[-1])
        results = []
        solvers: dict[rounding.Scheme, Solver] = {}
        for tap in weights:
            matrix = materialize(tap.values).astype(np.float32)
            if tap.planned:
                codes, matrix = tap.solve(rows, matrix, solvers)
                tap.solved = tap.spill.keep([codes])
            results.append(jnp.asarray(rows @ matrix.T).reshape(*x.shape[:-1], -1))
        return results

    def grouped_matmul(self, x: jax.Array, sizes: jax.Array) -> jax.Array:
        rows = np.asarray(x, np.float32)
        ends = np.cumsum([0, *np.asarray(sizes)])
        experts, *matrix_shape = self.values.shape
        result = np.zeros((len(rows), matrix_shape[1]), np.float32)

        def run(expert: int) -> qwix.QArray | None:
            own = slice(*ends[expert : expert + 2])
            codes = None
            matrix = materialize(self.values, (slice(expert, expert + 1), slice(None), slice(None)))
            matrix = matrix[0].T.astype(np.float32)
            if self.planned:
                codes, matrix = self.solve(rows[own], matrix, {})
            result[own] = rows[own] @ matrix.T
            return codes

        solutions = map(run, range(experts))
        if self.planned:
            kept = self.spill.keep(solutions, (experts,))
            self.solved = Stored(**{name: views.transposed(part) for name, part in kept.parts.items()})
        else:
            list(solutions)
        return jnp.asarray(result)

    def rows(self, ids: jax.Array) -> jax.Array:
        unique, where = np.unique(np.asarray(ids), return_inverse=True)
        table = np.concatenate(
            [self.values.read((slice(row, row + 1), slice(None))) for row in unique.tolist()]
        )
        return jnp.asarray(table.astype(np.float32)[where.reshape(ids.shape)])

    def solve(
        self, rows: np.ndarray, matrix: np.ndarray, solvers: dict[rounding.Scheme, Solver]
    ) -> tuple[qwix.QArray, np.ndarray]:
        """The quantized matrix, and its values. Layers with the same inputs share `solvers`."""
        assert self.planned
        if not (np.isfinite(matrix).all() and np.isfinite(rows).all()):
            raise CheckpointError(f"{self.planned.name} or its inputs hold NaN or infinite values.")
        scheme = self.planned.scheme
        if scheme not in solvers:
            solvers[scheme] = Solver(rows.T @ rows, scheme)
        codes = solvers[scheme](matrix)
        return codes, decoded(as_weight(codes)).read(whole(matrix.shape))
