"""Loads the compiled kernels, chooses an instruction set, and calls them."""

import ctypes
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from weight_mapping.errors import ConfigError

PATH = Path(__file__).with_name("libkernels.so")
ISAS = ("portable", "avx2", "avx512")
TYPES = ("float32", "bfloat16", "float16", "fp8", "int8", "int4", "fp4", "exponent", None)
"""In the order of `Type` in native/kernels.h."""

_VARIABLE = "TPU_MODELS_CPU_ISA"
_REMEDY = "Install a C++17 compiler and run `python -m tpu_models.kernels.cpu.build`."


@functools.cache
def _load() -> ctypes.CDLL | str:
    """The library, or why there is none."""
    if not PATH.exists():
        return f"The native CPU kernels were not built. {_REMEDY}"
    try:
        return ctypes.CDLL(str(PATH))
    except OSError as error:
        return f"The native CPU kernels do not load ({error}). {_REMEDY}"


@functools.cache
def _registered(name: str) -> str:
    symbol = f"tpu_models_{name}"
    if not hasattr(_load(), symbol):
        raise ConfigError(f"The native CPU kernels were built from older sources. {_REMEDY}")
    jax.ffi.register_ffi_target(symbol, jax.ffi.pycapsule(getattr(_load(), symbol)), platform="cpu")
    return symbol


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


def call(name: str, isa: str, settings: Sequence[int], results: Any, **options: Any) -> Callable[..., Any]:
    """A handler of native/handlers.cc, as a function of its arrays."""
    handler = jax.ffi.ffi_call(_registered(name), results, **options)
    return functools.partial(handler, settings=np.array([ISAS.index(isa), *settings], np.int64))
