"""Loads the compiled kernels, and chooses an instruction set."""

import ctypes
import functools
import os
import re
from pathlib import Path

import jax

from weight_mapping.errors import ConfigError

PATH = Path(__file__).with_name("libkernels.so")
ENTRY = "tpu_models_call"
ISAS = ("portable", "neon", "i8mm", "avx2", "avx512vnni", "avx512", "amx")

_VARIABLE = "TPU_MODELS_CPU_ISA"
_REMEDY = "Install a C++17 compiler and run `python -m tpu_models.kernels.cpu.build`."


@functools.cache
def _load() -> ctypes.CDLL | str:
    """The library, or why there is none."""
    if not PATH.exists():
        return f"The native CPU kernels were not built. {_REMEDY}"
    try:
        library = ctypes.CDLL(str(PATH))
    except OSError as error:
        return f"The native CPU kernels do not load ({error}). {_REMEDY}"
    if not hasattr(library, "tpu_models_ffi_version"):
        return f"The native CPU kernels were built from older sources. {_REMEDY}"
    # JAX may put off registering until its CPU backend starts, which a refusal would then prevent.
    if library.tpu_models_ffi_version() > _ffi_version():
        return f"The native CPU kernels were built for a newer JAX than {jax.__version__}. {_REMEDY}"
    jax.ffi.register_ffi_target(ENTRY, jax.ffi.pycapsule(getattr(library, ENTRY)), platform="cpu")
    return library


def _ffi_version() -> int:
    """The minor version of the interface that the installed XLA offers to kernels."""
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_bytes()
    return int(re.findall(rb"#define XLA_FFI_API_MINOR (\d+)", header)[0])


def available() -> bool:
    """Whether the native kernels are built and load."""
    return not why_unavailable()


def why_unavailable() -> str:
    """The cause and the remedy; empty if the kernels are available."""
    library = _load()
    return library if isinstance(library, str) else ""


def panel(isa: str) -> int:
    """The output columns that are packed together; 0 if this CPU or this build lacks the instruction set."""
    library = _load()
    if isinstance(library, str):
        raise ConfigError(library)
    return library.tpu_models_panel(ISAS.index(isa))


def supported() -> list[str]:
    """The instruction sets that run here, the fastest last."""
    return [isa for isa in ISAS if panel(isa)]


def choose(isa: str | None) -> str:
    """The instruction set that was asked for, here or in the environment, or else the fastest."""
    name = isa or os.environ.get(_VARIABLE, "").strip().lower() or supported()[-1]
    if name not in supported():
        problem = "does not run on this CPU or was not built" if name in ISAS else "is not an instruction set"
        raise ConfigError(
            f"{'isa' if isa else _VARIABLE}={name!r} {problem}. Use {' or '.join(supported())}."
        )
    return name
