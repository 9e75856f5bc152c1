"""Our call of tokamax's indexer, against NumPy, and the limit that rules its sparse attention out."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tpu_models as tm
from tests.families import log_softmax
from tests.kernels.test_tpu_lowering import checked
from tests.kernels.tpu_backends import backend_for, both_ways, needs_tokamax
from tests.recorded import TOKENS, recorded
from tpu_models.cache import CacheSpec, Full, Indexed
from tpu_models.engine.device import runner
from tpu_models.evaluation.scoring import log_probs
from tpu_models.kernels import select
from tpu_models.kernels.base import Ragged, notice
from tpu_models.kernels.checks import verdicts
from tpu_models.kernels.checks.indexer import IndexerCase
from tpu_models.kernels.tpu import indexer
from tpu_models.kernels.tpu.backend import TpuBackend
from tpu_models.kernels.tpu.chips import CHIPS
from tpu_models.kernels.xla import Store
from tpu_models.planning import traces

TPU7X = TpuBackend(chip=CHIPS["tpu7x"], reference=True)
CASE = IndexerCase(Indexed(576, 512, 128, 256), 32, 128, "fp8", "bfloat16")


@both_ways
@pytest.mark.parametrize("scalar_words", [2**17, 70], ids=["in one call", "two sequences at a time"])
def test_it_picks_the_best_keys(real, scalar_words, monkeypatch):
    monkeypatch.setattr(indexer, "_SCALAR_WORDS", scalar_words)
    backend = backend_for(real) if real else TPU7X
    if reason := backend.why_no_indexer(128, "fp8"):
        pytest.skip(reason)
    verdict = verdicts.judge(backend, CASE)
    assert verdict.problem is None and verdict.error is not None


@needs_tokamax
@pytest.mark.slow
def test_the_check_sees_keys_that_lost_their_scales(monkeypatch):
    encoded = indexer._encoded
    monkeypatch.setattr(indexer, "_encoded", lambda k: encoded(k).at[:, 128].set(127))
    assert "differs from its reference" in verdicts.judge(TPU7X, CASE).problem


@needs_tokamax
@pytest.mark.slow
@pytest.mark.parametrize("works", [True, False])
def test_an_engine_uses_it_unless_it_fails_its_check(works, monkeypatch, tmp_path, caplog):
    """FP8 pages round the latents and change a few picks, so both stay only near transformers."""
    notice.cache_clear()
    monkeypatch.setenv("TPU_MODELS_CACHE", str(tmp_path))
    monkeypatch.setattr(select, "_native", lambda *_: TPU7X)
    monkeypatch.setattr(runner, "allocate", lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding))
    if not works:
        monkeypatch.setattr(indexer, "pick", lambda *_, **__: 1 / 0)
    folder, expected = recorded("deepseek-v3.2")
    sizes = {"block_size": 4, "num_blocks": 32, "max_model_len": 48, "max_num_batched_tokens": 8}
    llm = tm.LLM(folder, dtype="float32", kv_cache_dtype="fp8", **sizes)
    assert isinstance(llm.engine._runner.pools[0][1], Store) != works
    assert ("for indexer failed its check" in caplog.text) != works
    assert np.median(np.abs(log_probs(llm, TOKENS[0]) - log_softmax(expected[0]))[9:]) < 0.1


@needs_tokamax
@pytest.mark.slow
@pytest.mark.parametrize(
    ("heads", "dtype", "size", "tokens", "sequences", "context"),
    [
        (64, "bfloat16", 256, 256, 3, 3328),  # The engine's own check.
        (32, "float32", 512, 16, 1, 1024),
        (32, "bfloat16", 128, 2048, 512, 202752),
    ],
)
def test_it_lowers_and_fits(heads, dtype, size, tokens, sequences, context):
    backend, spec = replace(TPU7X, reference=False), CacheSpec(Indexed(576, 512, 128, 2048), Full())
    like = jax.ShapeDtypeStruct
    batch = Ragged(
        *(like(x, "int32") for x in ((sequences + 1,), (sequences,), (sequences, context // size)))
    )
    jaxpr = checked(
        lambda *arguments: backend.pick(*arguments, spec=spec),
        *(like(shape, dtype) for shape in ((tokens, heads, 128), (tokens, 1, 128), (tokens, heads))),
        backend.pages(spec, 99, size, "fp8"),
        batch,
        chip=backend.chip,
    )
    assert any(name.startswith("StreamIdx") for name in traces.kernels(jaxpr))


@needs_tokamax
def test_tokamaxs_sparse_attention_still_refuses_these_models_latents():
    """If this fails, a newer tokamax may have a kernel for them."""
    from tokamax._src.ops.sparse_mla import reference

    assert (reference.NOPE_DIM, reference.HEAD_DIM) == (448, 512)
