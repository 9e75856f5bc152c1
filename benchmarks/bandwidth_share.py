"""Decode at batch 1 as a share of a plain read of the weights: `python benchmarks/bandwidth_share.py`.

The models have random weights, and take turns with the read. The medians of five count.
"""

import argparse
import statistics

import jax
from machine import bandwidth

import tpu_models as tm
from tpu_models.evaluation.timing import decode_speed

MODELS = ["HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM3-3B"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--quantization", default="int4-w4a8:g32")
    arguments = parser.parse_args()
    options = {"weights": "random", "quantization": arguments.quantization, "max_model_len": 256}
    engines = {name: tm.LLM(name, max_num_seqs=1, **options) for name in arguments.models}
    read = bandwidth()
    rounds = [[read(), *(decode_speed(llm, 1, 32) for llm in engines.values())] for _ in range(6)]
    rate, *speeds = map(statistics.median, zip(*rounds[1:], strict=True))
    print(f"| Model | Tokens/s | Of a read at {rate / 1e9:.1f} GB/s |\n| --- | --- | --- |")
    for (name, llm), speed in zip(engines.items(), speeds, strict=True):
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(llm.engine.model))
        print(f"| {name} | {speed:.1f} | {speed * size / rate:.0%} |")


if __name__ == "__main__":
    main()
