"""Compiles the kernels. `python -m tpu_models.kernels.cpu.build` rebuilds them in place.

The package's build hook runs this file alone, so it imports nothing of the package.
"""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).with_name("native")
LIBRARY = Path(__file__).with_name("libkernels.so")

# Without contraction a sum rounds alike in every tile shape.
_FLAGS = ["-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-DNDEBUG", "-w"]
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, *(f"-mavx512{part}" for part in ("f", "bw", "dq", "vl", "vbmi", "vnni", "bf16"))]
_AMX = [*_AVX512, "-mamx-tile", "-mamx-int8", "-mamx-bf16"]
# GCC for Arm would move loads ahead until the sums no longer fit the registers.
_NEON = ["-fno-schedule-insns", "-march=armv8.2-a+dotprod"]
_I8MM = ["-fno-schedule-insns", "-march=armv8.2-a+dotprod+i8mm+bf16"]
_LEVELS = {
    "x86_64": {"avx2": [_AVX2], "avx512": [_AMX, _AVX512]},
    "aarch64": {"neon": [_NEON], "i8mm": [_I8MM]},
}
"""By architecture, the choices of flags for each level. The first that the compiler knows is taken."""
_VECTOR_BYTES = {"avx2": 32, "avx512": 64}


class BuildError(Exception):
    """There is no compiler, or it failed."""


def build(
    target: Path = LIBRARY,
    flags: Sequence[str] = (),
    levels: dict[str, list[str]] | None = None,
    main: Path | None = None,
) -> None:
    """Write the library with `$CXX`. `levels` gives the flags of each instruction set beyond the portable.

    With the source file of a `main`, the result is a program that does without XLA.
    """
    command = [*_compiler(), *_FLAGS, *flags]
    levels = {"portable": [], **(_levels(command) if levels is None else levels)}
    shared = ["-isystem", str(_headers()), f"-I{SOURCES}", *(f"-DWITH_{name.upper()}" for name in levels)]
    shared += ["-DWITH_AMX"] * (_AMX in levels.values())
    sources = [main or SOURCES / "entry.cc"]
    sources += [SOURCES / f"{name}.cc" for name in ("handlers", "program", "levels", "team")]
    # The linker keeps the first copy of an inline function, so the lowest level must come first.
    units = {source.stem: [*shared, str(source)] for source in sources}
    for name, extra in levels.items():
        defines = [f"-DLEVEL={name}", f"-DVECTOR_BYTES={_VECTOR_BYTES.get(name, 16)}"]
        units[name] = [*extra, *defines, str(SOURCES / "level.cc")]

    with tempfile.TemporaryDirectory(prefix=".build-", dir=target.parent) as folder:
        objects = {name: str(Path(folder, f"{name}.o")) for name in units}
        commands = [[*command, "-c", *units[name], "-o", objects[name]] for name in reversed(units)]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(_run, commands))
        linked = Path(folder, target.name)
        _run([*command, "-static" if main else "-shared", "-pthread", *objects.values(), "-o", str(linked)])
        linked.replace(target)  # A process that has the old library open keeps it.


def _compiler() -> list[str]:
    candidates = [os.environ["CXX"]] if os.environ.get("CXX") else ["c++", "g++", "clang++"]
    for candidate in map(shlex.split, candidates):
        if shutil.which(candidate[0]):
            return candidate
    raise BuildError(f"No C++ compiler was found (tried {', '.join(candidates)}).")


def _levels(command: list[str]) -> dict[str, list[str]]:
    """Those of the architecture that the compiler writes for."""
    architecture = _run([*command, "-dumpmachine"]).partition("-")[0].replace("arm64", "aarch64")
    probe = [*command, "-x", "c++", "-E", os.devnull]
    return {
        name: flags
        for name, choices in _LEVELS.get(architecture, {}).items()
        for flags in reversed(choices)
        if subprocess.run([*probe, *flags], capture_output=True).returncode == 0
    }


def _headers() -> Path:
    jaxlib = importlib.util.find_spec("jaxlib")
    if jaxlib is None or jaxlib.origin is None:
        raise BuildError("The kernels need the headers of jaxlib, which is not installed.")
    return Path(jaxlib.origin).with_name("include")


def _run(command: list[str]) -> str:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise BuildError(f"{shlex.join(command)} failed:\n{result.stderr[:4000]}")
    return result.stdout


if __name__ == "__main__":
    try:
        build()
    except (BuildError, OSError) as error:
        sys.exit(str(error))
    print(f"Built {LIBRARY}")
