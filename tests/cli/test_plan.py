import json
import os
import socket
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import tpu_models as tm
from tests.planning.configs import write
from tpu_models.cli import app
from tpu_models.kernels.tpu import chips
from tpu_models.planning import libtpu, slices

LLAMA_8B = 8_030_261_248  # Parameters, from its model card.


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("planning opened a connection"))

    def run(name, *options, text=False, **changes):
        arguments = ["plan", str(write(tmp_path, name, **changes)), *options, *([] if text else ["--json"])]
        done = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert done.exit_code == 0
        return done.stdout if text else json.loads(done.stdout)

    return run


def test_a_model_that_fits(plan):
    found = plan("llama-8b", "--tpu", "v5e-4")
    assert (
        found["fits"] and found["mesh"] == {"data": 1, "expert": 1, "model": 4} and found["compiled"] is None
    )
    assert found["weight_bytes_per_chip"] == pytest.approx(2 * LLAMA_8B / 4, rel=1e-3)
    per_token, free = 32 * 2 * 8 * 128 * 2, 4 * 15.75 * 2**30 - 2 * LLAMA_8B
    assert 0.5 * free < found["kv_cache_tokens"] * per_token <= 0.8 * free
    assert 4 * found["kv_cache_bytes_per_chip"] == pytest.approx(
        found["kv_cache_tokens"] * per_token, rel=0.01
    )
    read = 2 * (LLAMA_8B - 128256 * 4096) / 4
    assert found["decode_tokens_per_second_bound"] == pytest.approx(0.82e12 / read, rel=1e-3)


def test_a_model_that_does_not_fit_is_a_normal_answer_with_remedies(plan):
    found = plan("llama-8b", "--tpu", "v5litepod-1")
    assert (found["fits"], found["smallest_slice"], found["recipe"]) == (False, "v5e-4", "int8")
    assert found["kv_cache_tokens"] == 0


def test_a_recipe_is_only_offered_if_it_fits_on_the_given_mesh(plan):
    """The embedding and the head take 32 GiB in bfloat16: half of it fits on four chips, and not on one."""
    found = plan("llama-8b", "--tpu", "v5e-4", "--mesh", "model=1", num_hidden_layers=1, vocab_size=2**21)
    assert (found["fits"], found["recipe"]) == (False, None)


def test_a_context_that_the_cache_cannot_hold_does_not_fit(plan):
    options = ["--tpu", "v6e-1", "--max-model-len", "4000000"]
    text = plan("llama-8b", *options, text=True, num_hidden_layers=2, max_position_embeddings=2**22)
    assert [line.split()[-1] for line in text.splitlines() if "fits" in line] == ["no", "v6e-4", "none"]


def test_mxfp4_counts_as_what_the_chip_holds(plan):
    sizes = [
        plan("gpt-oss-120b", "--tpu", tpu, "--mesh", "expert=8", num_hidden_layers=2)["weight_bytes_per_chip"]
        / devices
        for tpu, devices in (("v6e-8", 1), ("tpu7x-8", 2))
    ]
    assert sizes[0] - sizes[1] == 2 * 128 * 3 * 2880 * 2880 / 8 / 2


def test_a_latent_cache_is_split_by_sequences_and_never_by_heads(plan):
    found = plan("r1", "--tpu", "v6e-16", num_hidden_layers=2)
    assert found["mesh"] == {"data": 1, "expert": 16, "model": 1}
    assert 16 * found["kv_cache_bytes_per_chip"] == pytest.approx(
        found["kv_cache_tokens"] * 2 * 640 * 2, rel=0.01
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--tpu", "h100"], "Unknown TPU 'h100'"),
        (["--tpu", "v6e-7"], "Choose from v6e-1, v6e-4, v6e-8"),
        (["--tpu", "v6e-4", "--mesh", "model=8"], "needs 8 devices; v6e-4 has 4"),
        (["--tpu", "v6e-4", "--backend", "cpu"], "must be auto, tpu or xla"),
        (["--tpu", "v4-8", "--backend", "tpu"], "need a TPU v5 or later"),
        (["--tpu", "v6e-4", "--dump-hlo", "."], "takes a file"),
    ],
)
def test_mistakes_are_named(plan, options, message):
    with pytest.raises(tm.Error, match=message):
        plan("llama-8b", *options, num_hidden_layers=1)


def test_a_v5p_has_the_bandwidth_that_google_states(plan):
    found = plan("llama-8b", "--tpu", "v5p-8")
    read = 2 * (LLAMA_8B - 128256 * 4096) / 4
    assert found["decode_tokens_per_second_bound"] == pytest.approx(2765e9 / read, rel=1e-3)


def test_heads_of_64_take_half_the_cache_of_heads_of_128(plan):
    found = plan("llama-1b", "--tpu", "v5e-1")
    assert found["kv_cache_bytes_per_chip"] == pytest.approx(
        found["kv_cache_tokens"] * 16 * 2 * 8 * 64 * 2, rel=0.01
    )


def test_a_page_table_stays_within_scalar_memory(plan, caplog):
    options = ["--tpu", "v6e-8", "--block-size", "16"]
    found = plan("llama-8b", *options, num_hidden_layers=1, max_position_embeddings=2**22)
    assert found["max_model_len"] == 2**19 and "The kernels take 524288 tokens" in caplog.text


def test_the_xla_path_lowers_without_tokamax(plan, tmp_path, monkeypatch):
    monkeypatch.setattr(chips, "why_no_kernels", lambda _: "they need tokamax")
    options = ["--tpu", "v6e-4", "--lower", "--dump-hlo", str(tmp_path / "step.hlo")]
    with pytest.raises(tm.Error, match="pip install tokamax"):
        plan("llama-8b", *options, num_hidden_layers=1)
    found = plan("llama-8b", *options, "--backend", "xla", num_hidden_layers=1)
    assert [(name, step["tokens"]) for name, step in found["lowered"].items()] == [
        ("decode", 256),
        ("prefill", 2048),
    ]
    assert "stablehlo.dot_general" in (tmp_path / "step.hlo").read_text() and found["compiled"] is None


def test_compiling_without_the_compiler_says_what_to_install(monkeypatch):
    monkeypatch.setattr(libtpu.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(tm.Error, match="tpu extra"):
        libtpu.devices_of(slices.find("v6e-2x4"))


def test_the_metadata_query_is_off_before_the_compiler_loads(monkeypatch):
    from jax.experimental import topologies

    seen = {}
    monkeypatch.delenv("TPU_SKIP_MDS_QUERY")
    monkeypatch.setattr(libtpu.importlib.util, "find_spec", lambda name: True)
    monkeypatch.setattr(
        topologies,
        "get_topology_desc",
        lambda *_: seen.update(os.environ) or topologies.TopologyDescription([]),
    )
    libtpu.devices_of(slices.find("v6e-8"))
    assert seen["TPU_SKIP_MDS_QUERY"] == "1" and seen["JAX_PLATFORMS"] == "cpu"


@pytest.mark.slow
def test_deepseek_r1_as_published(published):
    command = [sys.executable, "-m", "tpu_models", "plan", published / "deepseek-ai--DeepSeek-R1", "--json"]
    found = json.loads(subprocess.run([*command, "--tpu", "v6e-64"], check=True, capture_output=True).stdout)
    assert found["fits"] and found["mesh"]["expert"] > 1
    assert 671e9 < 64 * found["weight_bytes_per_chip"] < 0.6 * 64 * found["memory_bytes_per_chip"]
