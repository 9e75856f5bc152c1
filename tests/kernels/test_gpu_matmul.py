"""The GPU's matmuls against float64 NumPy: interpreted on any machine, and compiled on a card."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import qwix

from quantization.ops import round_activations
from quantization.tensor import BF16, F32, FP4, FP8, INT4, INT8, Activations, as_weight
from tpu_models.kernels.gpu import GpuBackend
from tpu_models.kernels.gpu.packed import GpuPacked

F16 = np.dtype(np.float16)

# The dtypes of the input, the codes and the scales, the inputs that share a scale, and zero points or not.
FORMATS = {
    "float32": (F32, F32, None, None, False),
    "bfloat16": (BF16, BF16, None, None, False),
    "int8": (BF16, INT8, F32, None, False),
    "int8-g32": (F32, INT8, BF16, 32, True),
    "fp8-g128": (BF16, FP8, F32, 128, False),
    "int4": (F32, INT4, F32, None, True),
    "int4-g128": (F16, INT4, F16, 128, True),
    "mxfp4": (BF16, FP4, BF16, 32, False),
    "nvfp4": (BF16, FP4, F32, 16, False),
}
# Of the largest result. Weights with small groups are rounded to the input's dtype.
TOLERANCE = {F32: 1e-5, F16: 2**-10, BF16: 2**-7}
WHERE = [pytest.param(True, id="interpreted"), pytest.param(False, id="compiled", marks=pytest.mark.gpu)]


def random_weight(rng, shape, name):
    """A weight whose inputs are its second axis, and the values that it stands for."""
    _, kind, scale_kind, group, has_zero_point = FORMATS[name]
    if scale_kind is None:
        weight = rng.standard_normal(shape, np.float32).astype(kind)
        return weight, weight.astype(np.float64)

    def codes(shape):
        if kind == FP8:
            return (100 * rng.standard_normal(shape, np.float32)).clip(-448, 448).astype(FP8)
        return rng.integers(256 if kind == INT8 else 16, size=shape, dtype=np.uint8).view(kind)

    def spread(part):
        return part.astype(np.float64).repeat(shape[1] // part.shape[1], axis=1)

    groups = (shape[0], shape[1] // (group or shape[1]), *shape[2:])
    scale = (rng.standard_normal(groups) / 50).astype(scale_kind)
    weight = qwix.QArray(codes(shape), scale, codes(groups) if has_zero_point else None)
    return weight, (spread(weight.qvalue) - (spread(weight.zero_point) if has_zero_point else 0)) * spread(
        scale
    )


def assert_close(result, expected, dtype):
    assert result.dtype == F32
    assert np.abs(np.asarray(result) - expected).max() <= TOLERANCE[dtype] * np.abs(expected).max()


@pytest.mark.parametrize("interpret", WHERE)
@pytest.mark.parametrize("name", FORMATS)
def test_several_weights_in_one_launch(name, interpret):
    rng, dtype, backend = np.random.default_rng(0), FORMATS[name][0], GpuBackend(interpret=interpret)
    for rows, inputs in [(3, 1152)] if interpret else [(3, 1152), (4, 4096), (64, 2048), (300, 1280)]:
        weights, values = zip(
            *(random_weight(rng, (outputs, inputs), name) for outputs in (70, 128)), strict=True
        )
        packed = [backend.pack(as_weight(weight), None) for weight in weights]
        x = rng.standard_normal((rows, inputs), np.float32).astype(dtype)
        for result, value in zip(jax.jit(GpuPacked.matmuls)(x, packed), values, strict=True):
            assert_close(result, x.astype(np.float64) @ value.T, dtype)
    ids = np.array([[69, 0, 5]])
    assert_close(jax.jit(GpuPacked.rows)(packed[0], ids), values[0][ids], F32)


@pytest.mark.parametrize("interpret", WHERE)
@pytest.mark.parametrize("name", ["float32", "bfloat16", "int4-g128", "mxfp4"])
def test_each_expert_takes_its_own_rows(name, interpret):
    rng, dtype = np.random.default_rng(0), FORMATS[name][0]
    weight, values = random_weight(rng, (5, 384, 72), name)
    packed = GpuBackend(interpret=interpret).pack(as_weight(weight), None)
    assert packed.shape == values.shape
    for rows, sizes in [(40, [0, 19, 1, 0, 16])] + (
        [] if interpret else [(4, [0] * 5), (600, [300, 0, 1, 299, 0])]
    ):
        x = rng.standard_normal((rows, 384), np.float32).astype(dtype)
        x[sum(sizes) :] = np.nan
        expected = np.zeros((rows, 72))
        for row, expert in enumerate(np.repeat(range(5), sizes)):
            expected[row] = x[row].astype(np.float64) @ values[expert]
        assert_close(jax.jit(GpuPacked.grouped_matmul)(packed, x, np.int32(sizes)), expected, dtype)


def test_each_weight_rounds_the_input_its_own_way():
    rng, hows = np.random.default_rng(0), [Activations("int8", 32), None]
    weight, values = random_weight(rng, (16, 64), "int8-g32")
    packed = [GpuBackend(interpret=True).pack(as_weight(weight), how) for how in hows]
    x = rng.standard_normal((2, 64), np.float32)
    for result, seen in zip(GpuPacked.matmuls(x, packed), [round_activations(x, hows[0]), x], strict=True):
        assert_close(result, np.asarray(seen, np.float64) @ values.T, F32)


def test_floats_on_the_device_are_shared():
    weight = jnp.ones((2, 16, 16))
    packed = GpuBackend(interpret=True).pack(as_weight(weight), None)
    assert packed.matrix.data.unsafe_buffer_pointer() == weight.unsafe_buffer_pointer()


@pytest.mark.parametrize(
    ("codes", "scales", "reason"),
    [
        (np.zeros((4, 4), jnp.float8_e5m2), (4, 1), "codes are float8_e5m2"),
        (np.zeros((4, 3), INT4), (4, 1), "whole bytes"),
        (np.zeros((4, 4), INT8), (2, 2), "share a scale"),
    ],
)
def test_other_weights_are_left_to_xla_with_a_notice(codes, scales, reason, caplog):
    assert GpuBackend(interpret=True).pack(as_weight(qwix.QArray(codes, np.ones(scales, F32))), None) is None
    assert reason in caplog.text
