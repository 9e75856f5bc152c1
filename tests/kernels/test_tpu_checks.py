"""The self-check and the tuner on the TPU backend, through its kernels' references."""

from dataclasses import replace

import jax
import pytest
from typer.testing import CliRunner

import tpu_models as tm
from tests.kernels.tpu_backends import needs_tokamax
from tests.recorded import check_engine, recorded
from tpu_models.cli import app
from tpu_models.kernels import select
from tpu_models.kernels.base import Kernel, notice
from tpu_models.kernels.checks import dense, survey, tuning, verdicts
from tpu_models.kernels.tpu import experts, flash, latent, matmul
from tpu_models.kernels.tpu.backend import TpuBackend
from tpu_models.kernels.tpu.chips import CHIPS

pytestmark = [pytest.mark.slow, needs_tokamax]
REFERENCES = TpuBackend(reference=True)


@pytest.fixture(autouse=True)
def first_contact(tmp_path, monkeypatch):
    notice.cache_clear()
    monkeypatch.setenv("TPU_MODELS_CACHE", str(tmp_path))
    monkeypatch.setattr(select, "_native", lambda *_: REFERENCES)


def test_the_references_pass_every_case_of_doctor():
    """tokamax's reference of attention holds a copy of the context for every token, so pages are small."""
    cases = [replace(x, page_size=128) if hasattr(x, "page_size") else x for x in survey.cases(REFERENCES)]
    found = list(verdicts.renew(replace(REFERENCES, chip=CHIPS["tpu7x"]), cases))
    assert not [(str(case), verdict) for case, verdict in found if verdict.problem]
    assert {case.kernel for case, verdict in found if verdict.error is not None} == set(Kernel)


def test_wrong_kernels_give_way(monkeypatch, caplog, own_traces):
    monkeypatch.setattr(latent, "_reference", lambda queries, new, pages, *_: (queries[0], pages))
    monkeypatch.setattr(experts.Stack, "grouped_matmul", lambda *_: 1 / 0)
    monkeypatch.setattr(matmul.Tiled, "local_matmul", lambda self, x: x)
    folder, expected = recorded("deepseek+fp8")
    sizes = {"block_size": 2, "num_blocks": 64, "max_model_len": 48, "max_num_batched_tokens": 4}
    check_engine(tm.LLM(folder, dtype="float32", mesh={"model": 1}, **sizes), expected)
    assert all(f"for {name} failed" in caplog.text for name in ("latent attention", "experts", "matmul"))


def test_flash_attention_that_fails_leaves_the_dense_pass_to_xla(monkeypatch, caplog):
    """Here it fails because the device is a CPU."""
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    monkeypatch.setattr(dense, "flash_works", dense.flash_works.__wrapped__)
    served = []
    jax.eval_shape(lambda q: served.append(flash.serves(q)), jax.ShapeDtypeStruct((1, 8, 2, 128), "bfloat16"))
    assert served == [False] and "for dense attention failed" in caplog.text


def test_tune_goes_through_tokamaxs_autotuner(monkeypatch):
    choices = TpuBackend.tile_choices
    monkeypatch.setattr(TpuBackend, "tile_choices", lambda *arguments: choices(*arguments)[:2])
    options = ["--mesh", "model=1", "--context", "8", "--max-num-seqs", "2", "--block-size", "128"]
    done = CliRunner().invoke(app, ["tune", str(recorded("qwen3-moe")[0]), *options], catch_exceptions=False)
    assert done.stdout.count("of 2 that ran") == len(tuning.kept(REFERENCES)) == 4
    assert all(name in done.stdout for name in ("attention decode", "attention prefill", "experts 64 x 32"))
