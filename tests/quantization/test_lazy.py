import jax
import jax.numpy as jnp
import numpy as np
import pytest
import qwix

from quantization import lazy, ops, rounding
from quantization.gptq import Solver
from quantization.lazy import Quantizing, decoded, packed_bytes
from quantization.rounding import Scheme
from quantization.tensor import BF16, F32, FP4, as_weight, part_index
from weight_mapping.errors import CheckpointError
from weight_mapping.tensor import InMemory, whole

SCHEMES = [
    Scheme("int8", 96, scale=F32),
    Scheme("int8", 32),
    Scheme("int4", 32),
    Scheme("int4", 32, "minmax"),
    Scheme("float8_e4m3fn", 96, scale=F32),
    Scheme("float4_e2m1fn", 32),
    Scheme("mxfp4", 32),
]


def normal(*shape):
    return np.random.default_rng(0).normal(0, 0.02, shape).astype("f4")


def quantized(weight, scheme):
    return Quantizing(InMemory(weight), 1, scheme).read(whole(weight.shape))


def values(array):
    return np.asarray(ops.dequantize(jax.tree.map(np.ascontiguousarray, array)))


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize("shape", [(37, 96), (3, 96, 21)])
def test_any_slice_equals_that_slice_of_the_whole(scheme, shape, monkeypatch):
    weight, rng = Quantizing(InMemory(normal(*shape)), 1, scheme), np.random.default_rng(1)
    full = weight.read(whole(shape))
    assert jax.tree.map(lambda part: jax.ShapeDtypeStruct(part.shape, part.dtype), full) == weight.abstract
    monkeypatch.setattr(lazy, "_PIECE_ELEMENTS", 1000)
    for _ in range(6):
        index = tuple(slice(*sorted(rng.choice(size + 1, 2, replace=False).tolist())) for size in shape)
        for got, part in zip(jax.tree.leaves(weight.read(index)), jax.tree.leaves(full), strict=True):
            assert got.tobytes() == part[part_index(index, shape, part.shape)].tobytes()
        np.testing.assert_array_equal(decoded(weight).read(index), values(full)[index])


@pytest.mark.parametrize(
    ("qtype", "method"),
    [
        ("float8_e4m3fn", "absmax"),
        ("float4_e2m1fn", "absmax"),
        ("mxfp4", "absmax"),
        ("int4", "absmax,0.9"),
        ("int4", "minmax"),
        ("int8", "minmax,0.9"),
        ("int4", "rms,2.5"),
        ("int8", "fixed,-0.03,0.05"),
    ],
)
def test_calibration_methods_mean_what_they_mean_in_qwix(qtype, method):
    weight = normal(64, 64)
    how = {"channelwise_axes": [0], "tiled_axes": {1: 32}, "calibration_method": method}
    expected = qwix.dequantize(qwix.quantize(jnp.asarray(weight), qtype, **how))
    close = np.isclose(values(quantized(weight, Scheme(qtype, 32, method, F32))), expected, rtol=1e-5, atol=0)
    assert close.mean() > 0.99  # The others are ties, which the last bit of a scale decides.


def test_fp4_rounds_as_ml_dtypes_does():
    grid = np.arange(-6, 6.01, 0.125, dtype="f4")
    bits = np.asarray(rounding.to_bits(jnp.asarray(grid), Scheme("mxfp4", 32)))
    np.testing.assert_array_equal(bits.view(FP4).astype("f4"), grid.astype(FP4).astype("f4"))


@pytest.mark.parametrize("scheme", SCHEMES[:2], ids=str)
def test_int8_is_within_half_a_step_and_symmetric(scheme):
    weight = normal(200, 96)
    result = quantized(weight, scheme)
    step = np.abs(weight).reshape(200, -1, scheme.group).max(-1).repeat(scheme.group, 1) / 127
    assert np.all(np.abs(values(result) - weight) <= 0.505 * step)
    assert result.qvalue.min() == -127


def test_int4_beats_q4_0_in_the_same_bytes():
    weight = normal(4000, 32)
    step = np.take_along_axis(weight, np.abs(weight).argmax(1)[:, None], 1) / -8
    q4_0 = np.clip(np.round(weight / step), -8, 7) * step
    assert np.std(values(quantized(weight, Scheme("int4", 32))) - weight) < 0.98 * np.std(q4_0 - weight)
    assert packed_bytes(Quantizing(InMemory(weight), 1, Scheme("int4", 32))) == 4000 * 18


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_zeros_stay_zero_and_nans_are_refused(scheme):
    weight = np.zeros((2, 96), "f4")
    assert not values(quantized(weight, scheme)).any()
    for bad in (np.nan, np.inf):
        weight[1, 5] = bad
        with pytest.raises(CheckpointError, match="NaN or infinite"):
            quantized(weight, scheme)


def test_the_source_is_read_in_bounded_pieces(monkeypatch):
    sizes = []

    class Watched(InMemory):
        def read(self, index):
            sizes.append(super().read(index).size)
            return super().read(index)

    monkeypatch.setattr(lazy, "_PIECE_ELEMENTS", 4096)
    weight = normal(8, 96, 128).astype(BF16)
    Quantizing(Watched(weight), 1, Scheme("int8", 96, scale=F32)).read(whole(weight.shape))
    assert max(sizes) <= 4096
    assert sum(sizes) == weight.size


@pytest.mark.parametrize(
    "scheme",
    [Scheme("int4", 32), *(pytest.param(scheme, marks=pytest.mark.slow) for scheme in SCHEMES[::3])],
    ids=str,
)
def test_gptq_lowers_the_error_on_inputs_that_it_did_not_see(scheme):
    rng, weight = np.random.default_rng(0), normal(64, 96)
    seen, unseen = rng.normal(size=(2, 999, 12)) @ rng.normal(size=(12, 96)) + rng.normal(size=(2, 999, 96))
    solved = decoded(as_weight(Solver(seen.T @ seen, scheme)(weight))).read(whole(weight.shape))
    rounded = values(quantized(weight, scheme))
    assert np.std(unseen @ (solved - weight).T) < 0.7 * np.std(unseen @ (rounded - weight).T)


def test_a_float32_product_asks_an_accelerator_not_to_round():
    weight = jax.tree.map(np.ascontiguousarray, quantized(normal(4, 32), Scheme("int8", 32)))
    texts = [jax.jit(ops.matmul).lower(np.ones((2, 32), dtype), weight).as_text() for dtype in (F32, BF16)]
    assert ["HIGHEST" in text for text in texts] == [True, False]
