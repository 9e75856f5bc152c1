"""The bytes that a decode step reads, against sums over a config's sizes."""

import json

import pytest
from typer.testing import CliRunner

import tpu_models as tm
from tests.recorded import recorded
from tpu_models.cli import app
from tpu_models.kernels.base import Backend
from tpu_models.planning.traffic import decode_bytes

NORMS = 2 * 64
ATTENTION = 64 * (2 * 64 + 2 * 32)
HEAD = 131 * 64
TOKEN = 2 * 2 * 16
"""The numbers that a token keeps in one layer."""


def test_only_the_chosen_experts_are_read():
    """A dense layer, then 2 of 6 experts for each token."""
    engine = tm.LLM(recorded("qwen3-moe")[0], backend="xla", num_blocks=8).engine
    shared = 2 * (NORMS + ATTENTION + 2 * 16) + 3 * 64 * 96 + 6 * 64 + HEAD
    for batch, experts in ((1, 2), (64, 6)):
        numbers = shared + experts * 3 * 64 * 32 + batch * 20 * 2 * TOKEN
        assert decode_bytes(engine, batch, 20) == pytest.approx(4 * numbers)


def test_bench_states_decode_as_a_share_of_the_bandwidth(monkeypatch):
    """One layer sees all 21 tokens, and the other a window of 7."""
    monkeypatch.setattr(Backend, "bandwidth", lambda _: 1e9)
    options = "--backend xla --repeats 1 --batch 2 --context 16 --max-tokens 8 --prompt-tokens 2 --json"
    done = CliRunner().invoke(app, ["bench", str(recorded("qwen2")[0]), *options.split()])
    found = json.loads(done.stdout)
    numbers = 2 * (NORMS + ATTENTION + 128 + 3 * 64 * 96) + HEAD + 2 * (21 + 7) * TOKEN
    steps = found["tokens_per_second"]["decode batch 2"] / 2
    assert found["bandwidth_share"] == {"decode batch 2": pytest.approx(4 * numbers * steps / 1e9)}
