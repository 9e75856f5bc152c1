"""The host's own work in a step, with a null model: `python benchmarks/host.py`.

The step, the head and the sampler take their real arguments and compute nothing. The rest is the engine as it
runs on an accelerator, with as many arrays and as wide a page table as Llama 3.1 8B has, and SmolLM2's
tokenizer. Time is the CPU time of the driving thread.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import tpu_models as tm
from tpu_models.engine.device import runner, sampler, sampling
from tpu_models.engine.device.programs import Programs
from tpu_models.evaluation.timing import decode_speed
from tpu_models.kernels.cpu import CpuBackend
from tpu_models.kernels.policy import Policy
from tpu_models.sharding import named

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "max_position_embeddings": 2**17,
    "vocab_size": 49152,
}
CONFIG |= {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "dtype": "bfloat16"}
CASES = {
    "Top-p": ({"top_p": 0.9}, False),
    "Top-p, with a stop string": ({"top_p": 0.9, "stop": "THE END"}, False),
    "Top-p, streamed": ({"top_p": 0.9}, True),
}


def null_engine(requests: int, length: int) -> tm.LLM:
    def forward(weights: Any, pools: Any, batch: Any) -> Any:
        return (jnp.zeros((len(batch.tokens), 1)), None), pools

    def head(weights: Any, hidden: jax.Array) -> jax.Array:
        return hidden

    def sample(logits: jax.Array, filters: sampling.Filters) -> jax.Array:
        return (256 + (filters.seed[:, 1] + 7919 * filters.step) % 8000).astype(jnp.int32)

    sampling.sample = jax.jit(sample, keep_unused=True)

    null = Programs(jax.jit(forward, donate_argnums=1, keep_unused=True), jax.jit(head))
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(runner, "programs", lambda *_: null),
        mock.patch.object(CpuBackend, "policy", Policy(block_size=256, skips_padding=True)),
    ):
        (Path(folder) / "config.json").write_text(json.dumps(CONFIG))
        return tm.LLM(
            folder,
            weights="random",
            tokenizer=MODEL,
            max_num_seqs=requests,
            max_num_batched_tokens=max(2048, requests),
            num_blocks=max(512, requests * -(-length // 256)),
        )


def step_time(llm: tm.LLM, count: int, context: int, steps: int, settings: Any, streamed: bool) -> float:
    """The mean, which includes the steps in which pages fill up. Each request has a handle of its own."""
    rng = np.random.default_rng()
    params = tm.SamplingParams(max_tokens=None, ignore_eos=True, **settings)
    prompts = [rng.integers(256, 8000, context + rng.integers(256)) for _ in range(count)]
    handles = [llm.engine.add(llm.frontend.prepare(prompt, params), stream=streamed) for prompt in prompts]
    running = llm.engine.run(handles)
    while not all(handle.generated > 2 for handle in handles):
        next(running)
    start = time.thread_time()
    for _ in range(steps):
        next(running)
    seconds = time.thread_time() - start
    assert llm.stats()["running"] == count
    llm.engine.drop(handles)
    return seconds / steps


def sampler_shares(quantization: str) -> None:
    """On a CPU the sampler has no device of its own to run on, so its time adds to a step's."""
    llm = tm.LLM(MODEL, quantization=quantization)
    real = sampler._sampler(named(None, (), ()), greedy=False)
    calls = []

    def record(*given: Any) -> Any:
        calls.append(given)
        return real(*given)

    print("| Batch | Step | Top-p, in milliseconds | Share |\n| --- | --- | --- | --- |")
    for batch in (1, 16):
        decode_speed(llm, batch, 2, temperature=1, top_p=0.9)
        step = statistics.median(
            batch / decode_speed(llm, batch, 16, temperature=1, top_p=0.9) for _ in range(3)
        )
        with mock.patch.object(sampler, "_sampler", lambda *_, **__: record):
            prompts = Path(__file__).with_name("held_out_prompts.txt").read_text().splitlines()[:batch]
            params = tm.SamplingParams(top_p=0.9, max_tokens=32, ignore_eos=True)
            llm.chat([[{"role": "user", "content": prompt}] for prompt in prompts], params)
        last = jax.block_until_ready(calls[-16:])
        start = time.perf_counter()
        for given in last:
            jax.block_until_ready(real(*given))
        own = (time.perf_counter() - start) / len(last)
        print(f"| {batch} | {step * 1000:.1f} | {own * 1000:.2f} | {own / step:.1%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--requests", type=int, default=256)
    parser.add_argument("--context", type=int, default=64, help="the shortest prompt")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument(
        "--sampler", metavar="RECIPE", help="instead, time the real sampler beside real steps"
    )
    arguments = parser.parse_args()
    if arguments.sampler:
        return sampler_shares(arguments.sampler)
    count = arguments.requests
    context = arguments.context
    steps = arguments.steps
    llm = null_engine(count, context + 256 + steps + count * (context + 256) // 1024 + 8)
    print("| Requests | Milliseconds a step |\n| --- | --- |")
    for name, case in CASES.items():
        seconds = statistics.median(step_time(llm, count, context, steps, *case) for _ in range(3))
        print(f"| {name} | {seconds * 1000:.2f} |", flush=True)


if __name__ == "__main__":
    main()
