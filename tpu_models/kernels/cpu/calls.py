"""A call of a native kernel, as a JAX primitive. It runs alone unless `fusion` joins it with others."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from tpu_models.kernels.cpu import library

KERNELS = ("matmuls", "grouped_matmul", "rows", "attend", "delta", "rowwise", "program")
"""In the order of `Kernel` in native/call.h."""
TYPES = ("float32", "bfloat16", "float16", "fp8", "int8", "int4", "fp4", "exponent", None)
"""In the order of `Type` in native/kernels.h."""


@dataclass(frozen=True)
class Call:
    """native/handlers.cc says which settings and arrays each kernel takes."""

    isa: str
    kernel: str
    settings: tuple[int, ...]
    results: tuple[jax.ShapeDtypeStruct, ...]
    in_place: tuple[tuple[int, int], ...] = ()
    """Pairs of an argument and the result that takes its memory."""

    def __call__(self, *arrays: Any) -> Sequence[jax.Array]:
        return call_p.bind(*arrays, call=self)

    @property
    def words(self) -> tuple[int, ...]:
        return KERNELS.index(self.kernel), *self.settings


def float_bits(value: Any) -> int:
    """A float as a setting."""
    return int(np.float32(value).view(np.int32))


def launch(*arrays: Any, call: Call) -> Sequence[jax.Array]:
    handler = jax.ffi.ffi_call(library.ENTRY, call.results, input_output_aliases=dict(call.in_place))
    return handler(*arrays, settings=np.array([library.ISAS.index(call.isa), *call.words], np.int64))


def _results(*_: Any, call: Call) -> list[Any]:
    return [jax.core.ShapedArray(result.shape, result.dtype) for result in call.results]


call_p = Primitive("cpu_kernel")
call_p.multiple_results = True
call_p.def_impl(launch)
call_p.def_abstract_eval(_results)
mlir.register_lowering(call_p, mlir.lower_fun(launch, multiple_results=True))
