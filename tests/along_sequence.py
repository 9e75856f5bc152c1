"""Split along `sequence` equals unsplit. test_sharding.py runs these with eight simulated devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import tpu_models as tm
from benchmarks.sequence import LLAMA, temporary_bytes
from tests.recorded import TOKENS, check_engine, recorded
from tpu_models import sharding
from tpu_models.cache import Sliding
from tpu_models.kernels import dense
from tpu_models.kernels.tpu.flash import flash_attention

ALONE = {"model": 1}
WITH_DATA = {"data": 2, "sequence": 4}
WITH_MODEL = {"sequence": 4, "model": 2}
# Sequences that begin within a device's share and at its edge, and one that spans three devices.
SEGMENTS = np.stack([np.searchsorted(ends, np.arange(40), "right") for ends in ([7, 33], [20], [], [1, 2])])
LIVE = np.arange(40) < np.array([[40], [31], [40], [9]])


@jax.jit
def loss_and_gradient(model, tokens, live, segments):
    return nnx.value_and_grad(tm.loss)(model, tokens, live, None, segments, True)


@pytest.mark.parametrize(
    ("name", "mesh", "length"),
    [
        ("qwen3", WITH_MODEL, 40),  # A window, and one key head.
        ("gpt-oss", {"expert": 2, "sequence": 4}, 37),  # Sinks, experts, and a length that 4 does not divide.
        ("deepseek-v3.2", WITH_DATA, 40),  # Latents, and picked keys.
        ("qwen3-next", WITH_DATA, 40),  # A recurrence.
    ],
)
def test_loss_and_gradients_equal_the_unsplit_ones(name, mesh, length, monkeypatch):
    monkeypatch.setattr(dense, "_QUERY_TILE", 16)
    batch = [each[:, :length] for each in (TOKENS, LIVE, SEGMENTS)]
    found, expected = (
        loss_and_gradient(tm.load(recorded(name)[0], dtype="float32", mesh=each), *batch)
        for each in (mesh, ALONE)
    )
    for got, want in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(got, want, atol=2e-5 * max(1, np.abs(want).max()), rtol=0)


def test_logits_equal_transformers_outside_jit_and_in_the_engine(caplog):
    folder, expected = recorded("llama4-dense")
    model = tm.load(folder, dtype="float32", mesh=WITH_DATA, fsdp=True)
    assert model.layers[0].self_attn.q_proj.weight[...].sharding.spec[1] == ("data", "sequence")
    for length in (3, 38):
        np.testing.assert_allclose(model(TOKENS[:, :length]), expected[:, :length], atol=1e-4, rtol=0)
    sizes = {"block_size": 2, "num_blocks": 64, "max_model_len": 48, "max_num_batched_tokens": 4}
    check_engine(tm.LLM(model, backend="xla", **sizes), expected)
    assert "repeat the same work" in caplog.text


def test_a_trainer_takes_the_steps_of_one_device():
    def losses(mesh):
        model = tm.load(recorded("qwen3")[0], dtype="float32", mesh=mesh)
        rows = [{"input_ids": row[: 10 * n + 9].tolist()} for n, row in enumerate(TOKENS)]
        return [entry["loss"] for entry in tm.sft(model, rows, max_steps=3, learning_rate=1e-3).history]

    np.testing.assert_allclose(losses(WITH_DATA), losses(ALONE), rtol=1e-4)


def test_the_tpu_kernel_takes_a_share_of_the_heads():
    mesh = sharding.make_mesh(WITH_MODEL)
    q, k, v = (
        jax.random.normal(jax.random.key(n), (1, 128, heads, 128)) for n, heads in enumerate((6, 2, 2))
    )
    offsets = np.concatenate([np.arange(50), np.arange(78)])[None]
    first = np.arange(128) - np.minimum(offsets, 19)
    how = {"scale": 0.1, "sinks_N": jnp.arange(6.0)}

    def flash(*inputs):
        return flash_attention(*inputs, offsets, None, reach=Sliding(20), interpret=True, **how)

    def with_gradients(attend, *inputs):
        result, pull = jax.vjp(attend, *inputs)
        return result, *pull(jnp.cos(q))

    split = jax.device_put((q, k, v), sharding.named(mesh, (None, "sequence"), q.shape))
    found = jax.jit(with_gradients, static_argnums=0)(flash, *split)
    expected = with_gradients(lambda *inputs: dense.dense_attention(*inputs, first, None, **how), q, k, v)
    for got, want in zip(found, expected, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4)


@pytest.mark.parametrize("remat", [False, True])
def test_a_devices_activations_shrink_at_least_threefold(remat):
    config = LLAMA | {"num_hidden_layers": 2, "vocab_size": 512}
    whole, split = (temporary_bytes(config, {"data": 2, "sequence": n}, 4096, remat) for n in (1, 4))
    assert whole >= 3 * split
