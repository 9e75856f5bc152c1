"""The kernels' own tests again, on instruction sets that this CPU lacks."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tpu_models.kernels import cpu
from tpu_models.kernels.cpu import build, library

HERE = Path(__file__).parent
KERNEL_TESTS = [f"test_{name}.py" for name in ("cpu_matmul", "cpu_attention", "cpu_fusion", "recurrence")]
CROSS_COMPILER = "aarch64-linux-gnu-g++"

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not cpu.available(), reason=cpu.why_unavailable())]


def python(code):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=HERE.parents[1])
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


def check(prelude, selection, files=KERNEL_TESTS):
    arguments = [
        "-q",
        "-p",
        "no:cacheprovider",
        "-m",
        "",
        "-k",
        selection,
        *(str(HERE / name) for name in files),
    ]
    output = python(f"{prelude}\nimport pytest; raise SystemExit(pytest.main({arguments}))")
    assert "passed" in output and "skipped" not in output


def test_avx512(tmp_path):
    if "avx2" not in library.supported() or "avx512" in library.supported():
        pytest.skip("Emulation is for a CPU that has AVX2 and lacks AVX-512 with BF16.")
    if not Path("/usr/include/simde/x86/avx512/dpbf16.h").exists():
        pytest.skip("SIMDe is not installed (libsimde-dev).")
    target = tmp_path / "libkernels.so"
    emulated = ["-mavx2", "-mfma", "-mf16c", "-include", str(HERE / "emulated_avx512.h")]
    build.build(target, ["-O0", "-DEMULATED_INTRINSICS="], {"avx512": emulated})
    prelude = (
        f"from tpu_models.kernels.cpu import library; library.PATH = type(library.PATH)({str(target)!r})"
    )
    check(prelude, "avx512 and not (vnni or qwen or llama)", [*KERNEL_TESTS, "test_bfloat16.py"])


@pytest.fixture(scope="module")
def on_arm(tmp_path_factory):
    """For a model of CPU, the code that sends a process's kernel calls to it."""
    if not (shutil.which(CROSS_COMPILER) and shutil.which("qemu-aarch64")):
        pytest.skip("Arm's kernels need g++-aarch64-linux-gnu and qemu-user.")
    program = tmp_path_factory.mktemp("arm") / "serve_calls"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXX", CROSS_COMPILER)
        build.build(program, main=HERE / "serve_calls.cc")
    return lambda model: (
        f"from tests.kernels.remote_kernels import use; use({['qemu-aarch64', '-cpu', model, str(program)]})"
    )


@pytest.mark.parametrize(
    ("model", "levels"),
    [
        ("cortex-a72", ["portable"]),
        ("neoverse-n1", ["portable", "neon"]),
        ("max", ["portable", "neon", "i8mm"]),
    ],
)
def test_an_arm_cpu_gets_the_levels_that_it_has(on_arm, model, levels):
    code = "from tpu_models.kernels.cpu import library; print(*library.supported())"
    assert python(f"{on_arm(model)}\n{code}").split() == levels


@pytest.mark.parametrize(
    ("model", "isa", "files"),
    [
        ("cortex-a72", "portable", KERNEL_TESTS[:1]),
        ("neoverse-n1", "neon", KERNEL_TESTS),
        ("max", "i8mm", KERNEL_TESTS[:1]),
    ],
)
def test_arm(on_arm, model, isa, files):
    """Each level on a CPU that has nothing more. `i8mm` differs from `neon` in its matmuls alone."""
    check(on_arm(model), isa, files)
