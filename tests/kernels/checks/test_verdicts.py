"""Kernels that are made wrong on purpose give way to XLA, and `doctor` names them."""

import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from typer.testing import CliRunner

import tpu_models as tm
from tests.recorded import check_engine, recorded
from tpu_models.cache import KV, CacheSpec, Full
from tpu_models.cli import app
from tpu_models.kernels import cpu, records, select, xla
from tpu_models.kernels.base import notice
from tpu_models.kernels.checks import survey, verdicts
from tpu_models.kernels.checks.cases import AttentionCase, MatmulCase
from tpu_models.kernels.cpu import library
from tpu_models.kernels.cpu.calls import Call
from tpu_models.kernels.gpu import GpuBackend, backend, packed
from tpu_models.kernels.xla import XlaBackend

pytestmark = pytest.mark.skipif(not cpu.available(), reason=cpu.why_unavailable())
SMALL = {"block_size": 4, "num_blocks": 40, "max_model_len": 48, "max_num_batched_tokens": 16}
FLOATS = MatmulCase(False, "float32", "float32")


def crash(x):
    raise RuntimeError("no such instruction")


FAULTS = {"differs": lambda x: x * 1.1, "not finite": lambda x: x * jnp.nan, "no such instruction": crash}


@pytest.fixture
def spoil(monkeypatch, own_traces):
    """Applies a fault to the float results of one of the CPU's handlers."""
    run = Call.__call__

    def apply(handler, fault, only=None):
        def spoiled(call, *arrays):
            change = fault if call.kernel == handler and only in (None, call.isa) else lambda x: x
            return [change(x) if x.dtype == jnp.float32 else x for x in run(call, *arrays)]

        monkeypatch.setattr(Call, "__call__", spoiled)
        jax.clear_caches()

    return apply


@pytest.mark.parametrize(
    ("handler", "kernel", "fault"),
    [
        ("attend", "attention", "differs"),
        pytest.param("matmuls", "matmul", "not finite", marks=pytest.mark.slow),
        pytest.param("rows", "matmul", "differs", marks=pytest.mark.slow),
        pytest.param("grouped_matmul", "experts", "no such instruction", marks=pytest.mark.slow),
    ],
)
def test_a_wrong_kernel_gives_way_and_the_verdict_is_kept(handler, kernel, fault, spoil, caplog, monkeypatch):
    folder, expected = recorded("qwen3-moe")
    spoil(handler, FAULTS[fault])
    check_engine(tm.LLM(folder, **SMALL), expected)
    (warning,) = [line for line in caplog.messages if "failed its check" in line]
    assert f"kernel for {kernel} failed" in warning and fault in warning
    notice.cache_clear()
    monkeypatch.setattr(verdicts, "judge", lambda *_: pytest.fail("checked again"))
    tm.LLM(folder, **SMALL)
    assert caplog.messages.count(warning) == 2


@pytest.mark.slow
def test_wrong_gpu_kernels_give_way(monkeypatch, caplog, own_traces):
    monkeypatch.setattr(select, "_native", lambda *_: GpuBackend(interpret=True))
    monkeypatch.setattr(backend, "paged_attention", lambda q, *_, **__: q)
    monkeypatch.setattr(packed, "matmuls", lambda x, *_: crash(x))
    folder, expected = recorded("qwen3-moe")
    check_engine(tm.LLM(folder, **SMALL), expected)
    assert caplog.text.count("failed its check") == 3


def test_a_softmax_in_bfloat16_is_caught():
    class Checked(XlaBackend):
        def why_no_attention(self, *_):
            return None

    case = AttentionCase(CacheSpec(KV(1, 128), Full()), 2, 16, "bfloat16", "bfloat16")
    assert verdicts.judge(Checked(), case).error < case.tolerance / 3
    with pytest.MonkeyPatch.context() as patch:
        product = xla.einsum
        patch.setattr(xla, "einsum", lambda *x: jax.lax.reduce_precision(product(*x), 8, 7))
        assert "differs" in verdicts.judge(Checked(), case).problem


def test_another_version_or_instruction_set_is_checked_again(monkeypatch):
    runs = []
    portable = cpu.CpuBackend("portable")
    machine = verdicts.machine()
    monkeypatch.setattr(verdicts, "judge", lambda *_: runs.append(1) or verdicts.Verdict(0.0))
    for each in (portable, portable, cpu.CpuBackend()):
        assert not verdicts.failures(each, [FLOATS])
    monkeypatch.setattr(verdicts, "machine", lambda: machine | {"jaxlib": "9.9"})
    verdicts.failures(portable, [FLOATS])
    assert len(runs) == 2 + (cpu.CpuBackend() != portable)


@pytest.mark.parametrize("content", [b"", b"\xff", b"[]", b'{"version": 2, "entries": 7}'])
def test_a_damaged_record_is_made_again(content, first_contact):
    verdicts.failures(cpu.CpuBackend(), [FLOATS])
    (file,) = first_contact.rglob("*.json")
    good = file.read_bytes()
    file.write_bytes(content)
    assert not verdicts.failures(cpu.CpuBackend(), [FLOATS]) and file.read_bytes() == good


def test_a_record_of_version_1_is_read(monkeypatch, tmp_path):
    kept = shutil.copy(Path(__file__).with_name("records_v1") / "checks.json", tmp_path)
    monkeypatch.setattr(records, "path", lambda *_: Path(kept))
    assert verdicts.failures(cpu.CpuBackend(), [FLOATS]) == {"matmul"}


def test_a_folder_that_cannot_be_written_costs_a_notice(first_contact, caplog):
    first_contact.write_text("a file")
    assert not verdicts.failures(cpu.CpuBackend(), [FLOATS]) and "TPU_MODELS_CACHE" in caplog.text


@pytest.mark.slow
def test_doctor_passes_every_instruction_set():
    done = CliRunner().invoke(app, ["doctor", "--json"], catch_exceptions=False)
    report = json.loads(done.stdout)
    assert not [row for row in report["kernels"] if not row["ok"]]
    assert done.exit_code == 0 and report["ok"] and report["machine"]["jax"] == jax.__version__
    assert {(row["backend"], row["name"]) for row in report["kernels"]} == {
        (f"cpu {isa}", name)
        for isa in library.supported()
        for name in ("attention", "latent attention", "matmul", "experts", "recurrence")
    }


def test_doctor_names_the_kernel_that_fails_and_forgets_old_verdicts(spoil, monkeypatch, first_contact):
    monkeypatch.setattr(survey, "cases", lambda _: [FLOATS])
    verdicts.failures(cpu.CpuBackend(), [FLOATS])
    spoil("matmuls", FAULTS["differs"], only="portable")
    done = CliRunner().invoke(app, ["doctor"], catch_exceptions=False)
    (line,) = [line for line in done.stdout.splitlines() if "FAILED" in line]
    assert done.exit_code == 1 and line.split()[:3] == ["cpu", "portable", "matmul"]
    report = json.loads(CliRunner().invoke(app, ["doctor", "--json"]).stdout)
    assert not report["ok"] and np.isclose(report["kernels"][-1]["error"], 0.1, atol=1e-3)
    assert not list(first_contact.rglob("*.json"))


def test_doctor_says_why_there_are_no_kernels(monkeypatch):
    monkeypatch.setattr(library, "_load", lambda: "They were not built.")
    done = CliRunner().invoke(app, ["doctor"], catch_exceptions=False)
    assert done.exit_code == 0 and "They were not built." in done.stdout and "plain XLA" in done.stdout
