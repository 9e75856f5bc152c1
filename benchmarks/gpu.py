"""Prefill and decode on one GPU, against its memory bandwidth and beside transformers.

    python benchmarks/gpu.py llama-8b --engines gpu xla transformers transformers-compiled
    python benchmarks/gpu.py llama-8b --format int4

Models have their real sizes and random weights, so nothing is downloaded. Each engine has a process of its
own. A figure is the median of three runs, after one that compiles. All go through `generate`, greedily.
"""

import argparse
import json
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import jax

PREFILL = 2048
CONTEXT = 1024
STEPS = 64

# fmt: off
MODELS: dict[str, dict[str, Any]] = {
    "llama-8b": {
        "model_type": "llama", "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
    },
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144,
        "num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128,
        "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True,
    },
}
FORMATS: dict[str, dict[str, Any] | None] = {
    "bf16": None,
    "fp8": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "int4": {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False},
}
# fmt: on


def median(measure: Callable[[], float]) -> float:
    measure()
    return statistics.median(measure() for _ in range(3))


def card() -> tuple[str, float]:
    """Its name, and the bytes a second at which it reads a large array."""
    import jax

    x = jax.random.bits(jax.random.key(0), (2**30,))
    total = jax.jit(jax.numpy.sum)

    def bandwidth() -> float:
        start = time.perf_counter()
        jax.block_until_ready([total(x) for _ in range(50)])
        return 50 * x.nbytes / (time.perf_counter() - start)

    return x.device.device_kind, median(bandwidth)


def open_engine(config: dict[str, Any], backend: str, batches: list[int]) -> Any:
    import tpu_models as tm

    blocks = (max(batches) * (CONTEXT + STEPS) + 2 * PREFILL) // 16
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return tm.LLM(folder, weights="random", backend=backend, max_model_len=2 * PREFILL, num_blocks=blocks)


def step_bytes(llm: Any, config: dict[str, Any], batch: int) -> float | None:
    """The least that a decode step reads. None where that depends on which experts its tokens share."""
    if "num_experts" in config and batch > 1:
        return None
    active = config.get("num_experts_per_tok", 1) / config.get("num_experts", 1)
    weights = sum(x.nbytes * (active if x.ndim == 3 else 1) for x in jax.tree.leaves(llm.engine.model))
    embedding = 2 * config["vocab_size"] * config["hidden_size"]
    token = 2 * 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]
    return weights - embedding + batch * (CONTEXT + STEPS / 2) * token


def ours(config: dict[str, Any], backend: str, batches: list[int]) -> tuple[list[float], list[float | None]]:
    from tpu_models.evaluation.timing import decode_speed, prefill_speed

    llm = open_engine(config, backend, batches)
    measures = [partial(prefill_speed, llm, PREFILL)]
    measures += [partial(decode_speed, llm, batch, STEPS, CONTEXT) for batch in batches]
    return [*map(median, measures)], [step_bytes(llm, config, batch) for batch in batches]


def theirs(config: dict[str, Any], engine: str, batches: list[int]) -> tuple[list[float], list[float | None]]:
    """A static cache makes transformers compile its decode step into a CUDA graph."""
    import torch
    import transformers

    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config)
        ).eval()
    options = {"cache_implementation": "static"} if engine.endswith("compiled") else {}

    def times(batch: int, length: int, count: int, **options: Any) -> list[float]:
        """When the call began, and when each token came."""

        def note(ids: Any, *_: Any, **__: Any) -> Any:
            torch.cuda.synchronize()
            found.append(time.perf_counter())
            return never

        ids = torch.randint(config["vocab_size"], (batch, length), device="cuda")
        never = torch.zeros(batch, dtype=torch.bool, device="cuda")
        found = [time.perf_counter()]
        model.generate(ids, max_new_tokens=count, do_sample=False, stopping_criteria=[note], **options)
        return found

    def prefill() -> float:
        start, end = times(1, PREFILL, 1)
        return PREFILL / (end - start)

    def decode(batch: int) -> float:
        _, first, *rest = times(batch, CONTEXT, STEPS + 1, **options)
        return batch * len(rest) / (rest[-1] - first)

    return [*map(median, [prefill, *(partial(decode, batch) for batch in batches)])], [None] * len(batches)


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    """In a new process, which has the card's memory to itself."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def config_of(model: str, form: str) -> dict[str, Any]:
    config = MODELS[model] | {"dtype": "bfloat16", "max_position_embeddings": 8192, "eos_token_id": None}
    return config | ({"quantization_config": FORMATS[form]} if FORMATS[form] else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    engines = {"gpu": ours, "xla": ours, "transformers": theirs, "transformers-compiled": theirs}
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--format", choices=FORMATS, default="bf16")
    parser.add_argument("--engines", choices=engines, nargs="+", default=["gpu"])
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32])
    arguments = parser.parse_args()
    if arguments.format != "bf16" and theirs in map(engines.get, arguments.engines):
        parser.error("transformers is timed in bf16 only")

    name, bandwidth = alone(card)
    print(f"{name} reads {bandwidth / 1e9:.0f} GB/s. {arguments.model}, {arguments.format}, tokens a second:")
    for engine in arguments.engines:
        config = config_of(arguments.model, arguments.format)
        (prefill, *decodes), sizes = alone(engines[engine], config, engine, arguments.batches)
        cells = [f"{engine:22} prefill {prefill:.0f}"]
        for batch, speed, size in zip(arguments.batches, decodes, sizes, strict=True):
            share = "" if size is None else f" ({speed / batch * size / bandwidth:.0%} of the bandwidth)"
            cells.append(f"decode at batch {batch} {speed:.1f}{share}")
        print(", ".join(cells), flush=True)


if __name__ == "__main__":
    main()
