"""Sharded equals unsharded. test_sharding.py runs these in a process with eight simulated devices."""

import re

import jax
import numpy as np
import pytest
from flax import nnx
from scipy.special import expit

import tpu_models as tm
from tests.families import log_softmax
from tests.recorded import NAMES, TOKENS, check_engine, recorded
from tpu_models import sharding
from tpu_models.evaluation.scoring import log_probs
from tpu_models.kernels import cpu
from tpu_models.kernels.base import notice
from tpu_models.layers import Init, moe

EVERY_AXIS = {"data": 2, "expert": 2, "model": 2}
ALONE = {"model": 1}
SMALL = {
    "block_size": 2,
    "num_blocks": 64,
    "max_model_len": 48,
    "max_num_batched_tokens": 4,
    "backend": "xla",
}
# Heads, key heads, experts, quantization groups or the vocabulary do not divide each of these somewhere.
MESHES = {
    "llama": {"model": 8},
    "llama-biased": {"model": 3},
    "qwen3": {"data": 2, "model": 4},
    "qwen3-moe": {"expert": 4, "model": 2},
    "deepseek": {"expert": 4, "model": 2},
    "deepseek-lite": {"model": 8},
    "llama4": {"expert": 2, "model": 4},
    "qwen3-next": {"expert": 2, "model": 4},
    "qwen2+awq": {"data": 2, "model": 4},
    "gpt-oss+mxfp4": {"expert": 2, "model": 4},
}

forward = jax.jit(lambda model, tokens: model(tokens))
gradient = jax.jit(nnx.grad(lambda model, tokens: jax.nn.logsumexp(model(tokens), axis=-1).mean()))


def share(variable):
    return jax.tree.leaves(variable)[0].addressable_shards[0].data.shape


def assert_close(found, expected, atol):
    for got, want in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(got, want, atol=atol, rtol=0)


@pytest.mark.parametrize("name", NAMES)
def test_dense_and_paged_equal_transformers(name):
    folder, expected = recorded(name)
    model = tm.load(folder, dtype="float32", mesh=MESHES.get(name, EVERY_AXIS))
    np.testing.assert_allclose(forward(model, TOKENS), expected, atol=1e-4, rtol=0)
    check_engine(tm.LLM(model, **SMALL), expected)


@pytest.mark.parametrize(("name", "recipe"), [("gpt-oss", "int8-w8a8"), ("qwen3-moe", "int4-w4a8:g32")])
def test_recipes_round_activations_as_on_one_device(name, recipe):
    """The mesh cuts each expert's inputs within a group. A rare activation rounds the other way."""
    folder, exact = recorded(name)
    expected = log_softmax(forward(tm.load(folder, quantization=recipe, mesh=ALONE), TOKENS[:1]))[0]
    llm = tm.LLM(folder, quantization=recipe, mesh={"expert": 2, "model": 4}, **SMALL)
    error = np.median(np.abs(log_probs(llm, TOKENS[0]) - expected))
    assert error < 1e-4 < np.median(np.abs(log_softmax(exact[0]) - expected)) / 10


@pytest.mark.parametrize("skewed", [False, True])
@pytest.mark.parametrize(
    ("width", "mesh"),
    [(32, {"expert": 4, "model": 2}), (32, {"data": 2, "expert": 4}), (4096, {"expert": 4, "model": 2})],
)
def test_tokens_that_are_sent_to_their_experts_all_arrive(width, mesh, skewed):
    """Skewed routing overflows a round. Wide experts are sliced over `model`, and narrow ones dealt out."""
    rng, config = np.random.default_rng(0), tm.load(recorded("llama")[0], weights="abstract").config
    experts = jax.tree.map(
        lambda x: rng.normal(size=x.shape).astype("f") / x.shape[-2] ** 0.5,
        moe.Experts(config, Init(np.dtype("f")), 16, width),
    )
    x, weights = rng.normal(size=(256, 64)).astype("f"), rng.random((256, 1)).astype("f")
    chosen, live = rng.integers(0, 2 if skewed else 16, (256, 1)), np.arange(256) % 32 < 29
    expected = np.zeros_like(x)
    for row, (expert,) in enumerate(chosen):
        gate, up, down = (
            each.weight.get_value()[expert]
            for each in (experts.gate_proj, experts.up_proj, experts.down_proj)
        )
        expected[row] = x[row] @ gate * expit(x[row] @ gate) * (x[row] @ up) @ down * weights[row] * live[row]
    experts.prepare_for_serving()
    x = jax.device_put(x, sharding.named(sharding.make_mesh(mesh), ("batch",), x.shape))
    traced = jax.jit(moe.Experts.__call__).trace(experts, x, chosen, weights, live)
    assert "all_to_all" in str(traced.jaxpr) and "all_gather" not in str(traced.jaxpr)
    np.testing.assert_allclose(
        traced.lower().compile()(experts, x, chosen, weights, live), expected, atol=1e-4
    )


@pytest.mark.parametrize("name", ["deepseek+fp8", "llama4"])
def test_an_engine_that_sends_tokens_equals_transformers(name, monkeypatch):
    monkeypatch.setattr(moe, "_capacity", lambda *_: 3)
    jax.clear_caches()
    folder, expected = recorded(name)
    sizes = SMALL | {"max_num_batched_tokens": 16}
    check_engine(tm.LLM(folder, dtype="float32", mesh={"expert": 2, "model": 2}, **sizes), expected)


@pytest.mark.parametrize("slab", [16384, 48])
def test_gradients_of_scattered_parameters_equal_those_on_one_device(slab, monkeypatch):
    monkeypatch.setattr(moe, "_SLAB", slab)
    jax.clear_caches()
    folder, logits = recorded("gpt-oss")
    model = tm.load(folder, mesh=EVERY_AXIS, fsdp=True)
    assert share(model.layers[0].self_attn.q_proj.weight) == (32, 16)
    assert share(model.layers[0].mlp.experts.up_proj.weight) == (3, 32, 32)
    np.testing.assert_allclose(forward(model, TOKENS), logits, atol=1e-4, rtol=0)
    assert_close(gradient(model, TOKENS), gradient(tm.load(folder, mesh=ALONE), TOKENS), 1e-5)


def test_no_weight_is_gathered_in_the_dense_pass():
    model = tm.load(recorded("deepseek+fp8")[0], mesh={"expert": 4, "model": 2})
    assert share(model.layers[1].mlp.experts.up_proj.weight) == (1, 64, 32)
    text = forward.lower(model, TOKENS[:, :5]).compile().as_text()
    gathered = re.findall(r"= \(?\w+\[([\d,]+)\].* all-gather\(", text)
    assert gathered and all(shape.startswith(("4,5,", "1,5,", "20,")) for shape in gathered), gathered


def test_the_default_takes_every_device_and_leaves_the_model_canonical(tmp_path):
    folder, expected = recorded("qwen3-moe")
    model, alone = tm.load(folder), tm.load(folder, mesh=ALONE)
    assert dict(model.norm.weight[...].sharding.mesh.shape) == EVERY_AXIS
    np.testing.assert_allclose(model(TOKENS[:1, :4]), expected[:1, :4], atol=1e-4, rtol=0)
    assert tm.LLM(folder, **SMALL).engine._runner.ranks == 4
    assert tm.count_parameters(model) == tm.count_parameters(alone)
    tm.save(model, tmp_path / "saved")
    assert_close(tm.load(tmp_path / "saved", mesh={"model": 8}), alone, 0)


def test_a_users_own_mesh_serves_with_no_compilation_after_warmup():
    from tests.compiles import compilations

    folder, expected = recorded("deepseek")
    llm = tm.LLM(folder, mesh=jax.make_mesh((2, 2), ("model", "expert")), **SMALL)
    llm.warmup()
    with compilations() as compiled:
        check_engine(llm, expected)
    assert not compiled


@pytest.mark.skipif(not cpu.available(), reason="the native kernels are not built")
def test_matmuls_that_leave_the_kernels_on_another_device_say_so(caplog):
    notice.cache_clear()
    mesh = jax.sharding.Mesh(np.array(jax.devices()[1:2]), ("model",))
    tm.LLM(recorded("llama")[0], mesh=mesh, **SMALL | {"backend": "cpu"})
    assert "Matmuls run on plain XLA" in caplog.text


def test_adapters_and_new_weights_on_a_mesh_equal_the_dense_pass_and_compile_nothing(tmp_path):
    from tests.compiles import compilations

    folder, rng = recorded("llama")[0], np.random.default_rng(0)
    llm = tm.LLM(folder, mesh={"data": 2, "model": 2}, max_lora_rank=4, max_loras=1, **SMALL)
    models = {None: tm.load(folder, mesh=ALONE)}
    for name in "ab":
        models[tmp_path / name] = model = tm.load(folder, mesh=ALONE)
        tm.add_lora(model, rank=3)
        nnx.update(
            model,
            jax.tree.map(
                lambda x: x + rng.normal(0, 0.1, x.shape).astype("f"), nnx.state(model, nnx.LoRAParam)
            ),
        )
        tm.save_lora(model, tmp_path / name)
    llm.warmup()
    prompt, params = TOKENS[0, :6].tolist(), tm.SamplingParams(temperature=0, max_tokens=3, logprobs=0)
    llm.update_weights(models[None])
    with compilations() as compiled:
        llm.update_weights(models[None])
        results = llm.generate([prompt] * 3, params, lora=list(models))
    assert not compiled
    for model, (output,) in zip(models.values(), (result.outputs for result in results), strict=True):
        expected = tm.log_probs(model, [prompt + output.token_ids])[0, 6:].sum()
        assert output.cumulative_logprob == pytest.approx(float(expected), abs=1e-4)
    assert len({result.outputs[0].cumulative_logprob for result in results}) == 3
