"""GPTQ on one matrix: rounding that offsets each error on the inputs that are still to come.

Qwix's solver takes one column at a time, which is slow on a whole matrix and rounds with plain scales.
So it gets narrow blocks, compiled once, in units of our own scales; errors cross blocks in one matmul.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import qwix
from qwix.contrib import gptq_core

from quantization import rounding
from quantization.rounding import Scheme
from quantization.tensor import FP4, FP8, INT4, INT8

DAMPING = 0.05
_BLOCK = 16
# With these ranges Qwix's own scale is one.
_BOUNDS = {INT4: 7.5, INT8: 127.5, FP8: 448.0, FP4: 6.0}


class Solver:
    """Quantizes any `[out, in]` weights that see inputs with the second moments `hessian`."""

    def __init__(self, hessian: np.ndarray, scheme: Scheme) -> None:
        self._scheme = scheme
        size = len(hessian)
        group = scheme.group
        hessian = hessian / (np.trace(hessian) / size or 1) + DAMPING * np.eye(size)
        # The strongest inputs go first, while most others can still make up for them. Groups stay whole.
        power = np.diag(hessian).reshape(-1, group)
        self._groups = np.argsort(-power.max(1), kind="stable")
        self._order = (
            self._groups[:, None] * group + np.argsort(-power[self._groups], kind="stable")
        ).ravel()
        hessian = hessian[np.ix_(self._order, self._order)]
        self._importance = np.diag(hessian).astype(np.float32)
        # hessian = root @ root.T with an upper triangular root, so the loss is |errors @ root|^2.
        self._root = np.linalg.cholesky(hessian[::-1, ::-1])[::-1, ::-1].astype(np.float32)

    def __call__(self, weight: np.ndarray) -> qwix.QArray:
        scheme = self._scheme
        root = self._root
        weight = weight.astype(np.float32)[:, self._order]
        errors = np.empty_like(weight)
        codes = np.empty(weight.shape, np.uint8)
        scales = []
        zero_points = []
        width = math.gcd(scheme.group, _BLOCK)

        def target(start: int, size: int) -> np.ndarray:
            """What these columns should be, given the errors before them."""
            span = slice(start, start + size)
            if not start:
                return weight[:, span]
            return weight[:, span] + errors[:, :start] @ (
                root[:start, span] @ np.linalg.inv(root[span, span])
            )

        with jax.default_device(rounding.host()):
            for start in range(0, weight.shape[1], width):
                if start % scheme.group == 0:
                    importance = self._importance[start : start + scheme.group]
                    scale, zero_point = _find_scale(target(start, scheme.group), scheme, importance)
                    scales.append(np.asarray(scale).astype(scheme.scale))
                    zero_points.append(np.asarray(zero_point).astype(np.int8).astype(scheme.codes))
                span = slice(start, start + width)
                codes[:, span], values = _solve(
                    target(start, width), root[span, span], scale, zero_point, scheme
                )
                errors[:, span] = weight[:, span] - np.asarray(values)
        groups = np.argsort(self._groups)
        return qwix.QArray(
            codes[:, np.argsort(self._order)].view(scheme.codes),
            np.hstack(scales)[:, groups],
            np.hstack(zero_points)[:, groups] if scheme.zero_point else None,
        )


_find_scale = jax.jit(rounding.find_scale, static_argnames="scheme")


@partial(jax.jit, static_argnames="scheme")
def _solve(
    block: jax.Array, root: jax.Array, scale: jax.Array, zero_point: jax.Array, scheme: Scheme
) -> tuple[jax.Array, jax.Array]:
    """The codes of a block of columns, and the values that they stand for."""
    how = gptq_core.qarray.HowToQuantize(
        qtype=scheme.codes, calibration_method=f"fixed,{_BOUNDS[scheme.codes]}"
    )
    solved, _ = gptq_core.quantize_weight(block / scale + zero_point, root @ root.T, how, percdamp=0.0)
    codes = rounding.clip(solved.qvalue.astype(jnp.float32), scheme)
    return rounding.to_bits(codes, scheme), (codes - zero_point) * scale
