"""The native matmuls, at every instruction set that runs here, against float64 NumPy."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import qwix

from quantization import ops
from quantization.tensor import Activations, as_weight
from tpu_models.kernels import cpu
from tpu_models.kernels.cpu import library, packing
from tpu_models.kernels.cpu.arena import Arena
from weight_mapping.errors import ConfigError
from weight_mapping.tensor import InMemory

pytestmark = pytest.mark.skipif(not cpu.available(), reason=cpu.why_unavailable())


class Format(NamedTuple):
    codes: str
    group: int | None = None
    scales: str = "float32"
    activations: Activations | None = None
    zero_points: bool = False
    output_group: int | None = 1
    inputs: int = 192


A8, FP8 = Activations("int8"), Activations("float8_e4m3fn")
FORMATS = {
    "f32": Format("float32", inputs=75),
    "bf16": Format("bfloat16", inputs=75),
    "f16": Format("float16", inputs=75),
    "f32-a8": Format("float32", activations=Activations("int8", 8), inputs=40),
    "int8": Format("int8", inputs=75),
    "int8-tensor": Format("int8", output_group=None),
    "w8a8": Format("int8", activations=A8, inputs=75),
    "w8a8-g32": Format("int8", 32, "float16", Activations("int8", 32)),
    "uint8-zeros": Format("uint8", 64, "bfloat16", zero_points=True),
    "int4-g12": Format("int4", 12, "bfloat16"),
    "int4-zeros": Format("int4", 64, "float16", zero_points=True),
    "uint4": Format("uint4", 32),
    "w4a8-g32": Format("int4", 32, "bfloat16", Activations("int8", 32)),
    "w4a8-zeros": Format("uint4", 96, "float16", Activations("int8", 64), zero_points=True),
    "fp8": Format("float8_e4m3fn", inputs=75),
    "fp8-blocks": Format("float8_e4m3fn", 64, output_group=10),
    "fp8-w8a8": Format("float8_e4m3fn", activations=FP8),
    "mxfp4": Format("float4_e2m1fn", 32, "exponent"),
    "nvfp4": Format("float4_e2m1fn", 16, inputs=176),
    "nvfp4-a8": Format("float4_e2m1fn", 16, activations=A8),
    "fp4-a8": Format("float4_e2m1fn", 32, "bfloat16", A8),
    "fp4-g256": Format("float4_e2m1fn", 256, activations=FP8, inputs=512),
}
every_format = pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)


@pytest.fixture(params=library.supported() if cpu.available() else [])
def backend(request):
    return cpu.CpuBackend(request.param)


def make(form, outputs=70, experts=None, seed=0):
    """A weight, and its values as float64 `[..., out, in]`."""
    rng = np.random.default_rng(seed)
    lead = () if experts is None else (experts,)
    shape, dtype = (*lead, outputs, form.inputs), jnp.dtype(form.codes)

    def stored(array):
        return array if experts is None else np.ascontiguousarray(array.swapaxes(1, 2))

    def codes_of(shape):
        if "int" in form.codes:
            limits = ml_dtypes.iinfo(dtype)
            return rng.integers(limits.min, limits.max + 1, shape).astype(dtype)
        codes = rng.integers(0, 2 ** ml_dtypes.finfo(dtype).bits, shape, np.uint8).view(dtype)
        return np.nan_to_num(codes.astype(np.float32)).astype(dtype)

    if dtype.itemsize > 1:
        values = rng.normal(size=shape).astype(dtype)
        return as_weight(stored(values)), values.astype(np.float64)
    tile = (form.output_group or outputs, form.group or form.inputs)
    groups = (*lead, outputs // tile[0], form.inputs // tile[1])
    if form.scales == "exponent":
        scales = (2.0 ** rng.integers(-6, 0, groups)).astype(jnp.bfloat16)
    else:
        scales = rng.uniform(-0.1, 0.1, groups).astype(jnp.dtype(form.scales))
    codes, zeros = codes_of(shape), codes_of(groups) if form.zero_points else None

    def spread(part):
        return part.astype(np.float64).repeat(tile[0], -2).repeat(tile[1], -1)

    values = (codes.astype(np.float64) - (0 if zeros is None else spread(zeros))) * spread(scales)
    return as_weight(
        qwix.QArray(stored(codes), stored(scales), None if zeros is None else stored(zeros))
    ), values


def inputs_for(form, rows):
    return np.random.default_rng(1).normal(size=(rows, form.inputs)).astype(np.float32)


def assert_product(actual, x, values, form, backend):
    if form.activations:
        x = np.asarray(ops.round_activations(x, form.activations))
    elif form.codes == "bfloat16" and backend.isa in ("i8mm", "avx512", "amx"):
        x = x.astype(jnp.bfloat16)
    x = x.astype(np.float64)
    bound = 1e-6 * np.abs(x) @ np.abs(values).T
    int8_inputs = form.activations and form.activations.qtype == "int8"
    if ("int" in form.codes or "float4" in form.codes) and not int8_inputs:
        # These inputs become 16-bit fixed point, whose errors are uniform: allow six deviations.
        bound += 6 / 12**0.5 * 2**-15 * np.abs(x).max(1, keepdims=True) * np.linalg.norm(values, axis=1)
    assert actual.dtype == np.float32
    np.testing.assert_array_less(np.abs(actual - x @ values.T), bound + 1e-30)


def matmul(x, packed):
    return np.asarray(packed.matmuls(x, [packed])[0])


@every_format
def test_matmul_and_rows(backend, form):
    weight, values = make(form)
    packed, x = backend.pack(weight, form.activations), inputs_for(form, 67)
    everything = matmul(x, packed)
    assert_product(everything, x, values, form, backend)
    for count in (*range(1, 10), 16, 30):
        some = np.zeros_like(x)
        some[:count] = x[-count:]
        result = matmul(some, packed)
        np.testing.assert_array_equal(result[:count], everything[-count:])
        assert not result[count:].any()
    ids = np.array([[0, 69], [17, 40]])
    np.testing.assert_array_equal(packed.rows(ids), values[ids].astype(np.float32))


@pytest.mark.parametrize("name", ["f32", "bf16", "fp8-blocks", "mxfp4", "w4a8-zeros", "w8a8"])
def test_grouped_matmul(backend, name):
    form, sizes = FORMATS[name], np.array([3, 0, 1, 40, 2])
    weight, values = make(form, experts=len(sizes))
    x = inputs_for(form, 50)
    x[[2, 3, 10]] = 0
    result = np.asarray(backend.pack(weight, form.activations).grouped_matmul(x, sizes))
    for expert, rows in enumerate(np.split(np.arange(sizes.sum()), sizes.cumsum()[:-1])):
        if len(rows):
            assert_product(result[rows], x[rows], values[expert], form, backend)
    assert not result[sizes.sum() :].any()


def test_weights_of_mixed_formats_share_an_input(backend):
    forms = [FORMATS[name] for name in ("bf16", "w8a8", "bf16", "fp8")]
    made = [make(form, outputs, seed=outputs) for form, outputs in zip(forms, (33, 1, 64, 5), strict=True)]
    packed = [backend.pack(weight, form.activations) for (weight, _), form in zip(made, forms, strict=True)]
    x = inputs_for(forms[0], 6)
    results = jax.jit(packed[0].matmuls)(x.reshape(2, 3, -1), packed)
    for result, (_, values), form in zip(results, made, forms, strict=True):
        assert result.shape == (2, 3, len(values))
        assert_product(np.asarray(result).reshape(6, -1), x, values, form, backend)


@pytest.mark.parametrize("name", ["bf16", "w4a8-g32", "w8a8-g32", "fp8-blocks"])
def test_large_weights_are_read_in_pieces(backend, name, monkeypatch):
    monkeypatch.setattr(packing, "_PIECE", 1 << 16)
    form, sizes, read = FORMATS[name]._replace(inputs=1024), [], InMemory.read
    monkeypatch.setattr(InMemory, "read", lambda *args: sizes.append(read(*args).size) or read(*args))
    weight, values = make(form, outputs=1000)
    x = inputs_for(form, 130)
    assert_product(matmul(x, backend.pack(weight, form.activations)), x, values, form, backend)
    assert max(sizes) < values.size / 5


@pytest.mark.parametrize("codes", ["int8", "int4"])
def test_extreme_codes_do_not_overflow(backend, codes):
    limits = ml_dtypes.iinfo(codes)
    values = np.repeat([[limits.min], [limits.max]], 4096, axis=1)
    weight = as_weight(qwix.QArray(values.astype(jnp.dtype(codes)), np.ones((2, 1), np.float32)))
    x = np.repeat(np.float32([[127], [-127]]), 4096, axis=1)
    for activations in (A8, None):
        np.testing.assert_allclose(matmul(x, backend.pack(weight, activations)), x @ values.T, rtol=1e-5)


@pytest.mark.parametrize("name", ["bf16", "int8", "w4a8-g32", "fp8-w8a8"])
def test_a_nan_stays_in_its_row(backend, name):
    form = FORMATS[name]
    x = inputs_for(form, 3)
    x[1, 5] = np.nan
    result = matmul(x, backend.pack(make(form)[0], form.activations))
    assert np.isnan(result[1]).all() and np.isfinite(result[[0, 2]]).all()


@pytest.mark.parametrize(
    ("name", "bits"), [("mxfp4", 4.25), ("nvfp4", 6), ("w4a8-g32", 4.5), ("w8a8-g32", 8.5)]
)
def test_packed_weights_are_no_wider_than_their_format(backend, name, bits):
    weight, values = make(FORMATS[name], outputs=64)
    leaves = jax.tree.leaves(backend.pack(weight, FORMATS[name].activations))
    assert 8 * sum(leaf.nbytes for leaf in leaves) == bits * values.size


def test_jax_adopts_packed_weights_without_a_copy(backend, monkeypatch):
    made, zeros = [], Arena.zeros
    monkeypatch.setattr(Arena, "zeros", lambda *args: made.append(zeros(*args)) or made[-1])
    for name in ("mxfp4", "int8", "bf16"):
        packed = backend.pack(make(FORMATS[name], outputs=2000)[0], None)
        assert packed.data.unsafe_buffer_pointer() == made[-1].ctypes.data


def test_unknown_formats_are_left_to_xla(backend):
    codes = np.zeros((4, 8), jnp.float8_e5m2)
    assert backend.pack(as_weight(qwix.QArray(codes, np.ones((4, 1), np.float32))), None) is None


def test_bad_arguments_are_errors(backend):
    form = FORMATS["f32"]
    dense, experts = (backend.pack(make(form, experts=count)[0], None) for count in (None, 2))
    x = inputs_for(form, 4)
    with pytest.raises(ConfigError, match="75 inputs"):
        matmul(x[:, :5], dense)
    for call, message in [
        (lambda: dense.rows(np.array([70])), "outside the embedding"),
        (lambda: experts.grouped_matmul(x, np.array([3, 2])), "exceed the rows"),
        (lambda: experts.grouped_matmul(x, np.array([-1, 2])), "negative"),
        (lambda: experts.grouped_matmul(x, np.array([1, 1, 1])), "does not fit"),
        (lambda: matmul(x, experts), "does not fit"),
    ]:
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
            jax.block_until_ready(call())


def test_threads_may_multiply_at_once(backend):
    form = FORMATS["w4a8-g32"]
    weight, values = make(form, outputs=500)
    packed, x = backend.pack(weight, form.activations), inputs_for(form, 9)
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda i: matmul(x * 2 ** (i % 4), packed) / 2 ** (i % 4), range(200)))
    assert_product(results[0], x, values, form, backend)
    assert all(np.array_equal(result, results[0]) for result in results)
