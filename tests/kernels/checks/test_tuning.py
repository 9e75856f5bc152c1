"""`tune`, on the GPU's kernels in the interpreter."""

import shutil
from pathlib import Path

import jax.numpy as jnp
import pytest
from typer.testing import CliRunner

import tpu_models as tm
from tests.recorded import recorded
from tpu_models.cache import KV, CacheSpec, Full
from tpu_models.cli import app
from tpu_models.kernels import records, select, timing
from tpu_models.kernels.base import AttentionShape, choose_tiles
from tpu_models.kernels.checks import tuning
from tpu_models.kernels.gpu import GpuBackend, backend

SHAPE = AttentionShape(CacheSpec(KV(2, 24), Full()), 4, 16, "bfloat16", decode=True)


def tune(*options):
    done = CliRunner().invoke(app, ["tune", str(recorded("llama")[0]), *options], catch_exceptions=False)
    assert done.exit_code == 0
    return done.stdout


@pytest.mark.slow
def test_the_engine_uses_the_tiles_that_were_fastest(monkeypatch):
    usual = (16, 64, 4, 3)
    fast = (16, 32, 8, 2)
    used = []
    attend = backend.paged_attention
    seconds = timing.seconds
    monkeypatch.setattr(select, "_native", lambda *_: GpuBackend(interpret=True))
    monkeypatch.setattr(backend, "tile_choices", lambda shape: [usual, fast])
    monkeypatch.setattr(
        backend, "paged_attention", lambda *x, **how: used.append(how["tiles"]) or attend(*x, **how)
    )
    monkeypatch.setattr(timing, "seconds", lambda *x: seconds(*x) | {usual: 60.0})
    lines = tune("--dtype", "bfloat16", "--context", "20", "--max-num-seqs", "4").splitlines()
    assert used == [usual, fast] * 2 and all(f": {fast} " in line for line in lines[:2])
    llm = tm.LLM(recorded("llama")[0], dtype="bfloat16", num_blocks=8, max_num_seqs=4)
    llm.generate([[1, 2, 3, 4, 5]], tm.SamplingParams(max_tokens=2))
    assert set(used[4:]) == {fast}


def test_a_cpu_has_nothing_to_tune(first_contact):
    assert "nothing to tune" in tune() and not first_contact.exists()


def test_the_default_stays_unless_others_are_clearly_faster():
    assert tuning.Timing("", SHAPE, (1,), {(1,): 1.0, (2,): 0.99}).best == (1,)
    assert tuning.Timing("", SHAPE, (1,), {(1,): 1.0, (2,): 0.9}).best == (2,)


def test_the_slower_function_takes_longer():
    found = timing.seconds(lambda n: lambda x: jnp.sort(jnp.tile(x, n)), [1, 4000], [jnp.arange(64.0)])
    assert 0 < 5 * found[1] < found[4000]


def test_kept_tiles_of_version_1_apply_while_they_are_among_the_choices(monkeypatch, tmp_path):
    kept = shutil.copy(Path(__file__).with_name("records_v1") / "tiles.json", tmp_path)
    monkeypatch.setattr(records, "path", lambda *_: Path(kept))
    choices = GpuBackend().tile_choices(SHAPE)
    tuned = tuning.kept(GpuBackend())
    assert choose_tiles(SHAPE, choices, tuned) == (16, 32, 8, 2) != choices[0]
    assert choose_tiles(SHAPE, choices[:1], tuned) == choices[0]
