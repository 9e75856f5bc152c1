"""Times the native CPU kernels alone, at the shapes of SmolLM2-360M and of gpt-oss-20b's experts.

python benchmarks/cpu_kernels.py matmul bf16 w4a8 --rows 1 16 512
python benchmarks/cpu_kernels.py experts mxfp4 fp8 --rows 1
python benchmarks/cpu_kernels.py attention bfloat16 int8
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import qwix

from quantization.tensor import Activations, as_weight
from tpu_models.cache import KV, CacheSpec, Full
from tpu_models.kernels.base import Ragged
from tpu_models.kernels.cpu import CpuBackend

LAYERS = 32
WIDTH = 960
MLP = 2560
HEADS = 15
KV_HEADS = 5
DIM = 64
PAGE = 16
FORMATS = {  # Codes, their group, and the activations.
    "f32": ("float32", None, None),
    "bf16": ("bfloat16", None, None),
    "f16": ("float16", None, None),
    "fp8": ("float8_e4m3fn", None, None),
    "int8": ("int8", None, None),
    "int4": ("int4", 64, None),
    "mxfp4": ("float4_e2m1fn", 32, None),
    "w8a8": ("int8", 32, Activations("int8", 32)),
    "w4a8": ("int4", 32, Activations("int8", 32)),
}


def packed(backend: CpuBackend, name: str, outputs: int, inputs: int, experts: int | None = None) -> Any:
    """A weight of ones: no kernel's speed depends on the values."""
    codes, group, activations = FORMATS[name]

    def full(columns: int, value: float, dtype: Any) -> np.ndarray:
        matrix = np.full((outputs, columns), value, dtype)
        return matrix if experts is None else np.broadcast_to(matrix.T, (experts, columns, outputs))

    weight = full(inputs, 2**-10 if jnp.dtype(codes).itemsize > 1 else 1, jnp.dtype(codes))
    if weight.itemsize == 1:
        weight = qwix.QArray(weight, full(inputs // (group or inputs), 2**-10, jnp.bfloat16))
    return backend.pack(as_weight(weight), activations)


def seconds(run: Callable[[], Any]) -> float:
    """The median of at least three runs."""
    jax.block_until_ready(run())
    times: list[float] = []
    while len(times) < 3 or sum(times) < 0.5:
        start = time.perf_counter()
        jax.block_until_ready(run())
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def report(label: str, elapsed: float, read: float, products: float) -> None:
    rates = f"{read / elapsed / 1e9:7.1f} GB/s{products / elapsed / 1e9:7.1f} GMAC/s"
    print(f"{label:32}{elapsed * 1e3:9.2f} ms{rates}")


def size(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def matmul(backend: CpuBackend, name: str, counts: list[int]) -> None:
    calls = [
        (WIDTH, (WIDTH, KV_HEADS * DIM, KV_HEADS * DIM)),
        (WIDTH, (WIDTH,)),
        (WIDTH, (MLP, MLP)),
        (MLP, (WIDTH,)),
    ] * LAYERS
    weights = [[packed(backend, name, outputs, inputs) for outputs in each] for inputs, each in calls]
    leaves, tree = jax.tree.flatten(weights)

    @jax.jit
    def step(x: jax.Array, leaves: list[jax.Array]) -> jax.Array:
        for each in jax.tree.unflatten(tree, leaves):
            x = each[0].matmuls(x, each)[0]
        return x

    for rows in counts:
        x = jnp.ones((rows, WIDTH))
        products = rows * sum(inputs * sum(each) for inputs, each in calls)
        report(f"{name}, {rows} rows", seconds(lambda x=x: step(x, leaves)), size(leaves), products)


def experts(backend: CpuBackend, name: str, counts: list[int]) -> None:
    width = 2880
    count = 32
    chosen = 4
    weight = packed(backend, name, width, width, count)

    @jax.jit
    def step(x: jax.Array, weight: Any, routes: list[jax.Array]) -> jax.Array:
        for sizes in routes:
            x = weight.grouped_matmul(x, sizes)
        return x

    for rows in counts:
        picks = np.arange(rows * chosen) + chosen * np.arange(count // chosen)[:, None]
        routes = [jnp.bincount(pick % count, length=count) for pick in picks]
        x = jnp.ones((rows * chosen, width))
        read = size(weight) * min(rows, count // chosen)
        elapsed = seconds(lambda x=x, routes=routes: step(x, weight, routes))
        report(f"{name}, {rows} tokens", elapsed, read, picks.size * width**2)


def attention(backend: CpuBackend, name: str, _: list[int]) -> None:
    spec = CacheSpec(KV(KV_HEADS, DIM), Full())

    def layers(q: jax.Array, k: jax.Array, pools: list[Any], batch: Ragged) -> Any:
        for i, pool in enumerate(pools):
            q, pools[i] = backend.attend(q, k, k, pool, batch, spec=spec, scale=0.125, sinks_N=None)
        return pools

    step = jax.jit(layers, donate_argnums=2)
    for sequences, tokens, length in [(1, 1, 128), (1, 1, 2048), (16, 1, 256), (1, 512, 512)]:
        table = jnp.arange(sequences * length // PAGE).reshape(sequences, -1)
        batch = Ragged(jnp.arange(sequences + 1) * tokens, jnp.full(sequences, length), table)
        shapes = [backend.pages(spec, table.size, PAGE, name)] * LAYERS
        pools = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
        q, k = (jnp.ones((sequences * tokens, heads, DIM)) for heads in (HEADS, KV_HEADS))

        def run(q: Any = q, k: Any = k, pools: Any = pools, batch: Ragged = batch) -> Any:
            pools[:] = step(q, k, pools, batch)
            return pools

        products = 2 * LAYERS * q.size * (length - (tokens - 1) / 2)
        report(f"{name}, {sequences} x {tokens} of {length}", seconds(run), size(pools), products)


def main() -> None:
    kernels = {kernel.__name__: kernel for kernel in (matmul, experts, attention)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kernel", choices=kernels)
    parser.add_argument(
        "formats", nargs="+", help=f"{', '.join(FORMATS)}; for attention, the type of the pages"
    )
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 3, 16, 512])
    arguments = parser.parse_args()
    for name in arguments.formats:
        kernels[arguments.kernel](CpuBackend(), name, arguments.rows)


if __name__ == "__main__":
    main()
