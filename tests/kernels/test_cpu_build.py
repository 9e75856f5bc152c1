"""Building the native kernels, and choosing their instruction set."""

import shutil
import subprocess

import jax
import pytest

from tpu_models.kernels import cpu
from tpu_models.kernels.cpu import build, library
from weight_mapping.errors import ConfigError

needs_kernels = pytest.mark.skipif(not cpu.available(), reason=cpu.why_unavailable())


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


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
@pytest.mark.parametrize(
    ("version", "message"),
    [
        ("", "older sources"),
        ("int tpu_models_ffi_version() { return XLA_FFI_API_MINOR + 1; }", "a newer JAX"),
    ],
)
def test_a_library_of_another_version_is_explained(tmp_path, monkeypatch, version, message):
    monkeypatch.setattr(library, "PATH", tmp_path / "libkernels.so")
    monkeypatch.setattr(library, "_load", library._load.__wrapped__)
    source = f'#include "xla/ffi/api/c_api.h"\nextern "C" {{ void tpu_models_call() {{}} {version} }}'
    flags = ["-shared", "-fPIC", "-isystem", jax.ffi.include_dir(), "-x", "c++", "-", "-o", library.PATH]
    subprocess.run(["c++", *flags], input=source, text=True, check=True)
    assert message in cpu.why_unavailable() and "tpu_models.kernels.cpu.build" in cpu.why_unavailable()
