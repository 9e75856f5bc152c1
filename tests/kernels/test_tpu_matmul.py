"""The forms in which a TPU holds weights, against NumPy on the values that they stand for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import qwix

from quantization.tensor import FP4, FP8, INT4, INT8, Activations
from tests.kernels.tpu_backends import backend_for, both_ways
from tpu_models.kernels import matmul
from tpu_models.kernels.base import Packed, notice
from tpu_models.kernels.tpu.backend import TpuBackend
from tpu_models.kernels.tpu.chips import CHIPS
from tpu_models.kernels.tpu.experts import Stack
from tpu_models.kernels.tpu.table import Table
from tpu_models.kernels.xla import XlaBackend


def quantized(shape, codes, group, zero_point=False):
    """A weight with groups along axis 1, and its values."""
    rng = np.random.default_rng(0)
    groups = (shape[0], shape[1] // group, *shape[2:])
    parts = [(rng.random(size) * 12 - 6).astype("f").astype(codes) for size in (shape, groups)]
    scale = rng.uniform(-0.02, 0.02, groups).astype(jnp.bfloat16)
    values = (parts[0].astype("f") - zero_point * np.repeat(parts[1].astype("f"), group, 1)) * np.repeat(
        scale.astype("f"), group, 1
    )
    return jax.tree.map(jnp.asarray, qwix.QArray(parts[0], scale, parts[1] if zero_point else None)), values


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.tpu)])
@pytest.mark.parametrize(
    ("codes", "group", "zero_point", "rounded"),
    [(INT8, 2048, False, True), (FP8, 2048, False, False), (INT4, 32, True, False), (INT4, 128, False, True)],
)
@pytest.mark.parametrize("kernel", [False, True])
def test_a_quantized_matrix(codes, group, zero_point, rounded, kernel, real):
    weight, values = quantized((576, 2048), codes, group, zero_point)
    x = wanted = np.random.default_rng(1).normal(size=(2, 8, 2048)).astype("f")
    activations = Activations("int8", group if group < 2048 else None) if rounded else None
    if rounded:
        step = np.repeat(np.abs(x).reshape(2, 8, -1, group).max(-1) / 127, group, -1)
        wanted = np.round(x / step) * step
    held = (TpuBackend(reference=not real) if kernel else XlaBackend("tpu")).arrange(
        weight, activations, (None, None)
    )
    assert isinstance(held, Packed) and held.shape == (576, 2048)
    found = jax.jit(matmul.matmul)(x.astype(jnp.bfloat16) if real else x, held)
    np.testing.assert_allclose(found, wanted @ values.T, atol=0.1 if real else 1e-4)


@both_ways
@pytest.mark.parametrize(("codes", "group"), [(None, 256), (INT8, 256), (FP8, 128), (INT4, 128), (FP4, 32)])
def test_stacked_experts(codes, group, real):
    weight, values = quantized((4, 256, 128), codes or INT8, group)
    dtype = jnp.bfloat16 if real else jnp.float32
    sizes = np.array([70, 0, 1, 9], np.int32)
    x = np.random.default_rng(1).normal(size=(96, 256)).astype("f")
    held = backend_for(real).arrange(weight if codes else jnp.asarray(values, dtype), None, ())
    assert isinstance(held, Stack)
    owns = np.pad(np.repeat(np.eye(4), sizes, axis=0), ((0, 16), (0, 0)))
    found = jax.jit(Stack.grouped_matmul)(held, x.astype(dtype), sizes)
    np.testing.assert_allclose(
        found, np.einsum("re,ri,eio->ro", owns, x, values), atol=0.03 if real else 1e-5
    )


def test_a_padded_embedding_looks_up_and_multiplies():
    weight = np.random.default_rng(0).normal(size=(9, 70)).astype("f")
    held = Table.of(weight)
    ids = np.array([[3, 8]])
    np.testing.assert_array_equal(matmul.rows(held, ids, jnp.float32), weight[ids])
    np.testing.assert_allclose(matmul.matmul(weight[:2], held), weight[:2] @ weight.T, atol=1e-4)


def test_fp4_is_held_as_int8_only_on_chips_without_it():
    weight, values = quantized((2, 64, 8), FP4, 32)
    for chip, codes in (("v6e", INT8), ("tpu7x", FP4)):
        held = TpuBackend(chip=CHIPS[chip]).arrange(weight, None, ())
        assert held.data.dtype == codes
        np.testing.assert_array_equal(
            np.asarray(held.data).astype("f") * np.repeat(held.scale[:, :, 0], 32, 1), values
        )


def test_experts_with_zero_points_stay_with_xla_and_say_so(caplog):
    notice.cache_clear()
    weight, _ = quantized((2, 64, 8), INT4, 32, zero_point=True)
    assert TpuBackend().arrange(weight, None, ()) is weight and "zero points" in caplog.text
