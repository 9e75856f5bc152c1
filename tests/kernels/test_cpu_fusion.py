"""Fused layers against JAX's own arithmetic, and how much of each family's layers one native call takes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tpu_models as tm
from quantization.tensor import as_weight
from tests.families import checkpoint
from tpu_models.kernels import cpu
from tpu_models.kernels.cpu import fusion, library
from tpu_models.kernels.cpu.calls import Call, call_p

pytestmark = pytest.mark.skipif(not cpu.available(), reason=cpu.why_unavailable())
WIDTH = 72


@pytest.fixture(params=library.supported() if cpu.available() else [])
def through_kernel(request):
    """A native matmul that changes nothing. Only what is joined to a kernel is fused."""
    packed = cpu.CpuBackend(request.param).pack(as_weight(np.eye(WIDTH, dtype=np.float32)), None)
    return lambda x: packed.matmuls(x, [packed])[0]


def by_head(x):
    return x.reshape(len(x), 3, -1)


def rms(x):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-2)


def turn(x, adjacent):
    a, b = (x[..., ::2], x[..., 1::2]) if adjacent else jnp.split(x, 2, axis=-1)
    return jnp.stack([0.6 * a - 0.8 * b, 0.6 * b + 0.8 * a], axis=-1 if adjacent else -2)


def weights(dtype):
    return np.linspace(-1, 1, WIDTH).astype(jnp.dtype(dtype))


FUSED = {
    "norm": lambda x, _: rms(x) * weights("bfloat16"),
    "head norm": lambda x, _: rms(by_head(x)),
    "centre": lambda x, _: x - x.mean(-1, keepdims=True) + weights("float16"),
    "rope": lambda x, _: turn(by_head(x), False),
    "adjacent rope": lambda x, _: turn(by_head(x), True),
    "silu": lambda x, other: jax.nn.silu(x) * jnp.tanh(other),
    "gelu": lambda x, _: jax.nn.gelu(x),
    "clip": lambda x, other: jnp.clip(-x, -0.5, 0.7) + jax.nn.relu(other),
    "divide": lambda x, other: x / (1 + other**2),
    "mask": lambda x, _: jnp.where((np.arange(len(x)) % 3 != 1)[:, None], x, 0),
    "swap": lambda x, other: jnp.concatenate([x[:, 50:], other[:, :50]], axis=1),
    "one row for all": lambda x, other: x + other[:1],
    "other rows": lambda x, _: rms(x.reshape(-1, WIDTH // 2)),
}
UNFUSED = {
    "sine": lambda x, _: jnp.sin(x),
    "across rows": lambda x, other: x - other.mean(0),
    "transpose": lambda x, _: by_head(x).swapaxes(1, 2),
    "four axes": lambda x, _: rms(x.reshape(len(x), 2, 3, -1)),
}


def native_calls(function, x):
    equations = jax.make_jaxpr(function)(x).eqns
    return [equation.params["call"].kernel for equation in equations if equation.primitive is call_p]


def chain(steps, through_kernel, others):
    """Each step reads the last value and an earlier one. Every third value is an output."""

    def layer(x):
        values = [through_kernel(x)]
        for step, other in zip(steps, others, strict=True):
            values.append(step(values[-1], values[other % len(values)]).reshape(x.shape))
        return values[::-3]

    return layer


@pytest.mark.parametrize("seed", range(6))
def test_random_layers(through_kernel, seed):
    rng = np.random.default_rng(seed)
    choices = [
        *FUSED.values(),
        *(UNFUSED.values() if seed % 2 else ()),
        *[lambda x, _: through_kernel(x)] * 3,
    ]
    steps = [choices[i] for i in rng.permutation(len(choices))]
    layer = chain(steps, through_kernel, rng.integers(0, 99, len(steps)))
    x = rng.standard_normal(((1, 3, 24)[seed % 3], WIDTH), np.float32)
    found = jax.jit(lambda x: fusion.fuse(layer, x))(x)
    for one, expected in zip(found, jax.jit(layer)(x), strict=True):
        np.testing.assert_allclose(one, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", FUSED)
def test_what_lies_between_two_kernels_joins_them(name):
    packed = cpu.CpuBackend().pack(as_weight(np.eye(WIDTH, dtype=np.float32)), None)

    def layer(x):
        (x,) = packed.matmuls(x, [packed])
        return packed.matmuls(FUSED[name](x, x).reshape(x.shape), [packed])

    assert native_calls(lambda x: fusion.fuse(layer, x), np.ones((5, WIDTH), np.float32)) == ["program"]


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (jax.nn.sigmoid, lambda x: 0.5 + np.tanh(x / 2) / 2),
        (jnp.tanh, np.tanh),
        (jax.nn.relu, lambda x: np.maximum(x, 0)),
    ],
    ids=["logistic", "tanh", "max"],
)
def test_functions_over_their_whole_range(through_kernel, function, reference):
    sizes = np.geomspace(1e-20, 1e20, 40 * WIDTH), np.linspace(0, 12, 40 * WIDTH)
    x = np.float32([*sizes, *(-size for size in sizes)]).reshape(-1, WIDTH)
    x[0, :3] = np.nan, np.inf, -np.inf
    found, _ = fusion.fuse(lambda x: (function(x), through_kernel(x)), x)
    tiny = 1e-12 if function is jax.nn.sigmoid else 0  # The reference cancels there.
    np.testing.assert_allclose(found, reference(x.astype(np.float64)), rtol=2e-6, atol=tiny)


def test_a_row_does_not_depend_on_its_batch(through_kernel):
    steps = [step for name, step in FUSED.items() if name not in ("mask", "one row for all")]
    layer = chain(steps, through_kernel, range(len(steps)))
    x = np.random.default_rng(0).standard_normal((20, WIDTH), np.float32)
    np.testing.assert_array_equal(fusion.fuse(layer, x[13:14])[0], fusion.fuse(layer, x)[0][13:14])


@pytest.mark.parametrize(
    ("kernel", "settings", "message"),
    [
        ("rowwise", (2, 0, 1, 0, 1, 4, 1, 0, 4, 0, 1, 0, 1, 4, 0, 1), "does not fit its array"),
        ("rowwise", (2, 0, 1, 99, 1, 4), "instruction is invalid"),
        ("program", (1, 5, 1, 0, 4, 1, 5), "outside its array"),
        ("program", (9,), "lacks a setting"),
    ],
)
def test_a_wrong_program_is_refused(kernel, settings, message):
    call = Call(cpu.CpuBackend().isa, kernel, settings, (jax.ShapeDtypeStruct((2, 4), np.float32),))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        jax.block_until_ready(call(np.ones((2, 4), np.float32)))


@pytest.mark.parametrize("name", ["qwen2", "qwen3", "gemma3", "gpt2", "phi3"])
def test_a_dense_layer_is_one_call(name, monkeypatch, own_traces):
    calls = []
    fuse = fusion.fuse

    def counting(layer, x):
        calls.append(native_calls(lambda x: fuse(layer, x), x))
        return fuse(layer, x)

    monkeypatch.setattr(fusion, "fuse", counting)
    llm = tm.LLM(checkpoint(name), dtype="bfloat16", backend="cpu", max_model_len=16)
    llm.generate([{"prompt_token_ids": [1]}], tm.SamplingParams(max_tokens=1))
    assert calls and all(each == ["program"] for each in calls)
