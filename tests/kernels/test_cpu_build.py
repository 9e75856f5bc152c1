"""Building the native kernels, and choosing their instruction set."""

import subprocess
import sys
from pathlib import Path

import pytest

from tpu_models.kernels import cpu
from tpu_models.kernels.cpu import build, library
from weight_mapping.errors import ConfigError

HERE = Path(__file__).parent
needs_kernels = pytest.mark.skipif(not cpu.available(), reason=cpu.why_unavailable())


def with_library(path, code):
    """Run Python code in a process that loads another build of the kernels."""
    prelude = f"from tpu_models.kernels.cpu import library; library.PATH = type(library.PATH)({str(path)!r})"
    command = [sys.executable, "-c", f"{prelude}\n{code}"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=HERE.parents[1])
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


@needs_kernels
def test_the_environment_chooses_the_instruction_set(monkeypatch):
    monkeypatch.delenv("TPU_MODELS_CPU_ISA", raising=False)
    assert cpu.CpuBackend().isa == library.supported()[-1]
    monkeypatch.setenv("TPU_MODELS_CPU_ISA", "Portable")
    assert {cpu.CpuBackend(), cpu.CpuBackend("portable")} == {cpu.CpuBackend("portable")}
    for name in {"sse9", *library.ISAS} - set(library.supported()):
        monkeypatch.setenv("TPU_MODELS_CPU_ISA", name)
        with pytest.raises(ConfigError, match=f"TPU_MODELS_CPU_ISA='{name}'.*Use portable"):
            cpu.CpuBackend()


@pytest.mark.parametrize(
    ("compiler", "message"), [("no-such-compiler", "No C.. compiler"), ("false", "failed")]
)
def test_a_failed_build_keeps_the_old_library(tmp_path, monkeypatch, compiler, message):
    target = tmp_path / "libkernels.so"
    target.write_text("old")
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(build.BuildError, match=message):
        build.build(target)
    assert list(tmp_path.iterdir()) == [target] and target.read_text() == "old"


@pytest.mark.parametrize(("content", "message"), [(None, "were not built"), ("damaged", "do not load")])
def test_a_missing_library_is_explained(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(library, "PATH", tmp_path / "libkernels.so")
    monkeypatch.setattr(library, "_load", library._load.__wrapped__)
    if content:
        library.PATH.write_text(content)
    assert not cpu.available()
    assert message in cpu.why_unavailable() and "tpu_models.kernels.cpu.build" in cpu.why_unavailable()
    with pytest.raises(ConfigError, match=message):
        cpu.CpuBackend()


@pytest.mark.slow
@needs_kernels
def test_avx512_under_emulation(tmp_path):
    if library.supported()[-1] != "avx2":
        pytest.skip("Emulation is for a CPU that has AVX2 and lacks AVX-512.")
    if not Path("/usr/include/simde/x86/avx512/dpbf16.h").exists():
        pytest.skip("SIMDe is not installed (libsimde-dev).")
    target = tmp_path / "libkernels.so"
    emulated = ["-mavx2", "-mfma", "-mf16c", "-include", str(HERE / "emulated_avx512.h")]
    build.build(target, ["-O0", "-DEMULATED_INTRINSICS="], {"avx512": emulated})
    tests = [str(HERE / f"test_cpu_{name}.py") for name in ("matmul", "attention")]
    tests.append(str(HERE / "test_bfloat16.py"))
    arguments = ["-q", "-p", "no:cacheprovider", "-m", "", "-k", "avx512 and not (qwen or llama)", *tests]
    output = with_library(target, f"import pytest; raise SystemExit(pytest.main({arguments}))")
    assert "passed" in output and "skipped" not in output
