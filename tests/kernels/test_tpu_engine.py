"""Whole models on the TPU backend, against transformers."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tpu_models as tm
from tests.families import log_softmax, random_tokens
from tests.kernels.recorded_answers import NEW_TOKENS, recorded_answers
from tests.kernels.tpu_backends import needs_tokamax
from tests.recorded import TOKENS, check_engine, recorded
from tpu_models.engine.device import runner
from tpu_models.evaluation.scoring import log_probs
from tpu_models.kernels import select
from tpu_models.kernels.base import notice
from tpu_models.kernels.tpu import expanded
from tpu_models.kernels.tpu.backend import Pool, TpuBackend


@pytest.fixture
def references(monkeypatch):
    """Engines take the TPU backend's layouts and its kernels' references, with pools of zeros as on a TPU."""
    notice.cache_clear()
    monkeypatch.setattr(select, "_native", lambda *_: TpuBackend(reference=True))
    monkeypatch.setattr(runner, "allocate", lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding))


@needs_tokamax
@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseek+fp8", "gpt-oss+mxfp4", "llama4"])
def test_through_the_reference_kernels_on_every_device_there_is(name, references, caplog):
    folder, expected = recorded(name)
    engine = tm.LLM(
        folder, dtype="float32", block_size=2, num_blocks=64, max_model_len=48, max_num_batched_tokens=4
    )
    assert engine.stats()["backend"] == "tpu" and all(
        isinstance(x, Pool) for x in engine.engine._runner.pools
    )
    check_engine(engine, expected)
    assert "failed its check" not in caplog.text


@needs_tokamax
@pytest.mark.slow
def test_real_weights_give_the_tokens_of_transformers(references, caplog):
    """SmolLM2's heads of 64 lie along the lanes. The last prompt crosses a page and takes several steps."""
    folder, answers = recorded_answers()
    sizes = {"block_size": 128, "num_blocks": 8, "max_model_len": 256, "max_num_batched_tokens": 64}
    engine = tm.LLM(folder, dtype="float32", mesh={"model": 1}, max_num_seqs=4, **sizes)
    prompts = [{"prompt_token_ids": prompt} for prompt, _ in answers]
    results = engine.generate(prompts, tm.SamplingParams(temperature=0, max_tokens=NEW_TOKENS))
    assert [result.outputs[0].token_ids for result in results] == [answer for _, answer in answers]
    assert engine.stats()["backend"] == "tpu" and "XLA" not in caplog.text and len(answers[-1][0]) > 128


@needs_tokamax
@pytest.mark.slow
@pytest.mark.parametrize("mesh", [{"model": 1}, {"expert": 2, "model": 2}], ids=str)
def test_expanded_prefill_in_an_engine_equals_the_dense_pass(mesh, references, tmp_path, monkeypatch):
    if np.prod(list(mesh.values())) > jax.device_count():
        pytest.skip("needs several devices")
    config = json.loads((recorded("deepseek")[0] / "config.json").read_text())
    changes = {"qk_rope_head_dim": 16, "head_dim": 16, "v_head_dim": 32, "max_position_embeddings": 1024}
    (tmp_path / "config.json").write_text(json.dumps(config | changes | {"initializer_range": 0.12}))
    model = tm.load(tmp_path, weights="random", dtype="float32", mesh=mesh)
    traced = []
    attend = expanded.attend
    sizes = {"block_size": 128, "num_blocks": 24, "max_num_seqs": 4, "max_num_batched_tokens": 512}
    engine = tm.LLM(model, **sizes)
    monkeypatch.setattr(expanded, "attend", lambda *args, **more: traced.append(1) or attend(*args, **more))
    prompts = [random_tokens(length, seed=length).tolist() for length in (9, 800, 300)]
    params = tm.SamplingParams(temperature=0, max_tokens=2, logprobs=0)
    for prompt, result in zip(prompts, engine.generate(prompts, params), strict=True):
        (output,) = result.outputs
        tokens = np.pad(prompt + output.token_ids, (0, 800 - len(prompt)))[None]
        expected = jax.jit(tm.log_probs)(model, tokens)[0, len(prompt) : len(prompt) + 2].sum()
        assert output.cumulative_logprob == pytest.approx(float(expected), abs=1e-4)
    assert traced


@pytest.mark.tpu
@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3-moe", "deepseek", "gpt-oss"])
def test_bfloat16_on_a_tpu_stays_near_float32(name):
    folder, expected = recorded(name)
    model = tm.load(folder, dtype="bfloat16")
    engine = tm.LLM(model, backend="tpu", max_num_seqs=4, max_num_batched_tokens=16)
    for found in (log_softmax(model(TOKENS))[0], log_probs(engine, TOKENS[0])):
        assert np.median(np.abs(found - log_softmax(expected[0]))) < 0.05
