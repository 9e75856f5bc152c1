"""Whole models on the TPU backend, against transformers."""

import jax.numpy as jnp
import numpy as np
import pytest

import tpu_models as tm
from tests.families import log_softmax
from tests.kernels.tpu_backends import needs_tokamax
from tests.recorded import TOKENS, check_engine, recorded
from tpu_models.engine import llm
from tpu_models.engine.device import runner
from tpu_models.evaluation.scoring import log_probs
from tpu_models.kernels.tpu.backend import Pool, TpuBackend


@needs_tokamax
@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseek+fp8", "gpt-oss+mxfp4", "llama4"])
def test_through_the_reference_kernels_on_every_device_there_is(name, monkeypatch):
    monkeypatch.setattr(llm, "choose_backend", lambda *_, **__: TpuBackend(reference=True))
    monkeypatch.setattr(runner, "allocate", lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding))
    folder, expected = recorded(name)
    engine = tm.LLM(
        folder, dtype="float32", block_size=2, num_blocks=64, max_model_len=48, max_num_batched_tokens=4
    )
    assert engine.stats()["backend"] == "tpu" and all(
        isinstance(x, Pool) for x in engine.engine._runner.pools
    )
    check_engine(engine, expected)


@pytest.mark.tpu
@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3-moe", "deepseek", "gpt-oss"])
def test_bfloat16_on_a_tpu_stays_near_float32(name):
    folder, expected = recorded(name)
    model = tm.load(folder, dtype="bfloat16")
    engine = tm.LLM(model, backend="tpu", max_num_seqs=4, max_num_batched_tokens=16)
    for found in (log_softmax(model(TOKENS))[0], log_probs(engine, TOKENS[0])):
        assert np.median(np.abs(found - log_softmax(expected[0]))) < 0.05
