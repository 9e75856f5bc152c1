"""Decode speed at gpt-oss-20b's real width and expert count, with random weights and fewer layers.

python benchmarks/experts.py

It is stated against a plain read of memory by as many threads, and beside transformers in bfloat16, which is
how transformers runs this model on a CPU. Then the expert block is timed alone, with 32 and with 128 experts.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from machine import THREADS, bandwidth

import tpu_models as tm
from tpu_models.checkpoints.load import open_model
from tpu_models.engine.device.weights import load_for_serving
from tpu_models.evaluation.timing import decode_speed
from tpu_models.kernels.cpu import CpuBackend

STEPS = 16
WIDTH, VOCAB, EXPERTS, TOP_K, QUERIES, KEYS = 2880, 201088, 32, 4, 64 * 64, 8 * 64
CONFIG = {
    "model_type": "gpt_oss",
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": EXPERTS,
    "num_experts_per_tok": TOP_K,
}
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}


def bytes_per_token(layers: int) -> float:
    """At the checkpoint's sizes: 4.25 bits for each weight of the chosen experts, and 16 for the rest."""
    attention = 2 * WIDTH * (QUERIES + KEYS) + QUERIES + 2 * KEYS + WIDTH
    small = (EXPERTS + 2 + 3 * TOP_K) * WIDTH + STEPS * KEYS  # Router, norms, biases and the cache.
    return layers * (2 * (attention + small) + TOP_K * 3 * WIDTH**2 * 4.25 / 8) + 2 * (VOCAB + 1) * WIDTH


def seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(run())
    return time.perf_counter() - start


def random_transformer(config: dict[str, Any], dtype: str = "bfloat16") -> Any:
    import torch
    import transformers

    torch.set_num_threads(THREADS)
    with torch.device("meta"):
        settings = transformers.AutoConfig.for_model(**config)
        model = transformers.AutoModelForCausalLM.from_config(settings, dtype=getattr(torch, dtype))
    model.to_empty(device="cpu").eval()
    noise = torch.randn(2**20 + 7).mul(0.02)  # Drawing billions of numbers would take minutes.
    for tensor in (*model.parameters(), *model.buffers()):
        for piece in tensor.data.view(-1).split(len(noise)):
            piece.copy_(noise[: len(piece)])
    return model


def transformers_speed(config: dict[str, Any]) -> Callable[[], float]:
    import torch

    model = random_transformer(config)
    options = {"do_sample": False, "min_new_tokens": 4, "max_new_tokens": 4}
    return lambda: 4 / seconds(lambda: model.generate(torch.randint(VOCAB, (1, 1)), **options))


def block_seconds(folder: Path) -> Callable[[], float]:
    """A fresh token each time, so that its experts are not in the CPU's cache."""
    backend = CpuBackend()
    block = load_for_serving(open_model(folder, weights="random"), backend, None).layers[0].mlp
    tokens = np.random.default_rng(0).normal(size=(64, 1, WIDTH)).astype(np.float32)
    run = jax.jit(backend.fuse)
    return lambda: seconds(lambda: [run(block, token) for token in tokens]) / len(tokens)


def medians(rounds: int, *measures: Callable[[], float]) -> list[float]:
    """Interleaved, after one round that compiles."""
    results = [[measure() for measure in measures] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*results[1:], strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-transformers", action="store_true")
    arguments = parser.parse_args()
    config = CONFIG | {"num_hidden_layers": arguments.layers}
    with tempfile.TemporaryDirectory() as name:

        def folder(**changes: int) -> Path:
            (Path(name) / "config.json").write_text(
                json.dumps(config | changes | {"quantization_config": MXFP4})
            )
            return Path(name)

        llm = tm.LLM(folder(), weights="random", max_model_len=256)
        peers = [] if arguments.no_transformers else [transformers_speed(config)]
        speed, limit, *theirs = medians(
            arguments.rounds, lambda: decode_speed(llm, 1, STEPS), bandwidth(), *peers
        )
        read = speed * bytes_per_token(arguments.layers)
        print(f"decode: {speed:.1f} tokens/s, {read / 1e9:.1f} GB/s, {read / limit:.0%} of {limit / 1e9:.1f}")
        for each in theirs:
            print(f"transformers: {each:.2f} tokens/s; we are {speed / each:.1f} times as fast")
        peers.clear()
        sizes = (EXPERTS, 4 * EXPERTS)
        blocks = [
            block_seconds(folder(num_hidden_layers=1, vocab_size=32, num_local_experts=n)) for n in sizes
        ]
        few, many = medians(arguments.rounds, *blocks)
        read = TOP_K * 3 * WIDTH**2 * 4.25 / 8 / few
        print(
            f"expert block: {few * 1e3:.2f} ms with {sizes[0]} experts, {read / limit:.0%} of the bandwidth"
        )
        print(f"expert block: {many * 1e3:.2f} ms with {sizes[1]} experts, {many / few:.2f} times as long")


if __name__ == "__main__":
    main()
