"""Counts bytes and operations in the engine's lowered TPU steps, with each saving off and on.

Needs tokamax and each config.json, but no TPU, no libtpu and no weights. Nothing runs on a device.
"""

import argparse
import math
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
from flax import nnx

import tpu_models as tm
from tpu_models.engine.device.batches import Buckets
from tpu_models.engine.settings import Settings
from tpu_models.kernels.base import Kernel
from tpu_models.kernels.tpu import expanded
from tpu_models.kernels.tpu.backend import TpuBackend
from tpu_models.layers.moe import Experts
from tpu_models.planning import libtpu, lowering, slices, traces
from tpu_models.planning.deployment import Deployment, abstract_mesh


def deploy(source: str, tpu: str, **settings: Any) -> Deployment:
    target = slices.find(tpu)
    model = tm.load(source, weights="abstract")
    mesh = abstract_mesh(model, target)
    backend = TpuBackend(chip=target.chip)
    return Deployment.of(model, target, mesh, backend, Settings.of(**settings)).fitted()


def traced(deployment: Deployment, tokens: int) -> Any:
    arguments = (jax.tree.leaves(deployment.model), deployment.pools(), deployment.batch(tokens)[1])
    return lowering.lower(deployment.programs().forward, arguments, deployment.mesh)[0]


def call_of(jaxpr: Any, name: str) -> Any:
    return next(call for call in traces.kernel_calls(jaxpr) if call.params["name"].startswith(name))


def products(call: Any) -> list[int]:
    """The operations of each matmul in a kernel's body."""
    dots = [x for x in traces.equations(call.params["jaxpr"], True) if x.primitive.name == "dot_general"]
    depths = (
        math.prod(x.invars[0].aval.shape[axis] for axis in x.params["dimension_numbers"][0][0]) for x in dots
    )
    return [2 * dot.outvars[0].aval.size * depth for dot, depth in zip(dots, depths, strict=True)]


def narrow_heads(source: str, tpu: str) -> None:
    """Pages of 64 tokens keep the padded layout."""
    for size in (64, 256):
        deployment = deploy(source, tpu, block_size=size)
        pool = call_of(traced(deployment, 256), "RPAd").outvars[1].aval
        each = pool.size * pool.dtype.itemsize // (pool.shape[0] * size)
        tokens = deployment.settings.num_blocks * size
        print(f"  pages of {size}: {each} bytes a token, layer and device; {tokens:,} tokens in the cache")


def latent_prefill(source: str, tpu: str) -> None:
    """One prompt's chunk of 2,048 tokens, at the end of each context. For one layer on one device."""
    deployment = deploy(source, tpu)
    absorbing = replace(
        deployment, backend=deployment.backend.adjusted(failed=frozenset([Kernel.LATENT_PREFILL]))
    )
    absorbed = call_of(traced(absorbing, 2048), "MLAm")
    own = call_of(traced(deployment, 2048), "latent_prefill")
    queries, keys = (int(absorbed.params["metadata"][f"block.{name}"]) for name in ("bq_sz", "bkv_sz"))
    heads = own.outvars[0].aval.shape[0]
    size = deployment.settings.block_size
    costs = products(own)

    def tiles(context: int, queries: int, keys: int) -> int:
        return sum(-(-end // keys) for end in range(context - 2048 + queries, context + 1, queries))

    for context in (2048, 8192, 32768):
        before = tiles(context, queries, keys) * sum(products(absorbed))
        after = heads * (
            context // size * sum(costs[:2]) + tiles(context, expanded.LONG, size) * sum(costs[2:])
        )
        print(f"  context {context}: {before / 1e9:,.0f} GFLOP absorbed, {after / 1e9:,.0f} expanded")


def expert_traffic(source: str, tpu: str) -> None:
    """One round of sending, which is enough unless a device gets twice its share from another."""
    deployment = deploy(source, tpu)
    stacks = [each for _, each in nnx.iter_modules(deployment.model) if isinstance(each, Experts)]
    for may_send in (False, True):
        for each in stacks:
            each.may_send = may_send
        for tokens in (256, 2048):
            found = traces.collectives(traced(deployment, tokens), deployment.mesh.shape)
            found.pop("all-reduce", None)
            size = sum(each.bytes for each in found.values()) / len(stacks) / 2**20
            print(f"  {tokens} tokens a rank, by {' and '.join(found)}: {size:,.1f} MiB a layer and device")


def start_up(source: str, tpu: str) -> None:
    """What a start with a full compilation cache still does for each bucket, and the import of tokamax."""
    deployment = deploy(source, tpu)
    start = time.monotonic()
    buckets = Buckets.of(deployment.settings, deployment.backend).tokens
    for tokens in buckets:
        traced(deployment, tokens)
    print(f"  {len(buckets)} buckets traced and lowered in {time.monotonic() - start:.1f} s")


ROWS = [
    (start_up, "unsloth/Llama-3.3-70B-Instruct", "v6e-8"),
    (narrow_heads, "openai/gpt-oss-120b", "v6e-8"),
    (narrow_heads, "meta-llama/Llama-3.2-1B-Instruct", "v5e-1"),
    (latent_prefill, "deepseek-ai/DeepSeek-R1", "v6e-64"),
    (expert_traffic, "deepseek-ai/DeepSeek-R1", "v6e-64"),
    (expert_traffic, "Qwen/Qwen3-30B-A3B", "v6e-16"),
]


def main() -> None:
    libtpu.stay_offline()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--configs", type=Path, help="holds a folder OWNER--NAME for each model")
    parser.add_argument("only", nargs="*", help="words that select rows, such as start_up or Qwen")
    arguments = parser.parse_args()
    for count, model, tpu in ROWS:
        title = f"{count.__name__}: {model} on {tpu}"
        if not arguments.only or any(word in title for word in arguments.only):
            print(title, flush=True)
            count(str(arguments.configs / model.replace("/", "--")) if arguments.configs else model, tpu)


if __name__ == "__main__":
    main()
