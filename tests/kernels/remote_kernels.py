"""Sends every call of a native kernel to another program, such as serve_calls.cc under an emulator."""

import subprocess
import threading
from functools import partial

import jax
import numpy as np
from jax.interpreters import mlir

from tpu_models.kernels.cpu import calls, library

DTYPES = ("float32", "int32", "uint8", "bool", "bfloat16", "float16")


def counted(data):
    data = data if isinstance(data, bytes) else np.array(data, np.int64).tobytes()
    return np.int64(-(-len(data) // 8)).tobytes() + data + bytes(-len(data) % 8)


def use(command):
    """For the rest of this process."""
    server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    panels = server.stdout.read(16)
    turn = threading.Lock()

    def exchange(call, *arguments):
        results = [np.full(result.size * result.dtype.itemsize, 0xFF, np.uint8) for result in call.results]
        places = range(len(arguments), len(arguments) + len(results))
        taken = {places[result]: argument for argument, result in call.in_place}
        described = [*arguments, *call.results]
        message = [
            [library.ISAS.index(call.isa), *call.words],
            [DTYPES.index(array.dtype.name) for array in described],
            [taken.get(index, index) for index in range(len(described))],
        ]
        for array, memory in zip(described, [*arguments, *results], strict=True):
            message += [array.shape, np.asarray(memory).tobytes()]
        with turn:
            server.stdin.write(b"".join(map(counted, [*message, places])))
            server.stdin.flush()
            problem = server.stdout.readline().decode().strip()
            answers = [server.stdout.read(result.nbytes) for result in results]
        if problem:
            raise ValueError(problem)
        return [
            np.frombuffer(data, to.dtype).reshape(to.shape)
            for data, to in zip(answers, call.results, strict=True)
        ]

    def launch(*arrays, call):
        return jax.pure_callback(partial(exchange, call), list(call.results), *arrays)

    library.panel = lambda isa: panels[library.ISAS.index(isa)]
    calls.call_p.def_impl(lambda *arrays, call: list(map(jax.numpy.asarray, exchange(call, *arrays))))
    mlir.register_lowering(calls.call_p, mlir.lower_fun(launch, multiple_results=True))
