"""Speed at Qwen3.5-27B's real width, with random weights and four layers, of which three are recurrent.

python benchmarks/recurrent.py

Decode is stated against a plain read of memory by as many threads, and prefill beside transformers, both in
bfloat16. Then one recurrent layer, with a tiny MLP and vocabulary, decodes after a short and a long context.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from experts import medians, random_transformer, seconds
from machine import bandwidth

import tpu_models as tm
from tpu_models.evaluation.timing import decode_speed, prefill_speed
from tpu_models.planning.traffic import decode_bytes

STEPS = 16
PROMPT = 512
CONFIG = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 4,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
}


def engine(config: dict[str, Any], length: int) -> tm.LLM:
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "config.json").write_text(json.dumps(config))
        return tm.LLM(name, weights="random", max_model_len=length)


def transformers_prefill() -> Callable[[], float]:
    import torch

    model = random_transformer(CONFIG)
    tokens = torch.randint(CONFIG["vocab_size"], (1, PROMPT))
    return lambda: PROMPT / seconds(lambda: model.generate(tokens, do_sample=False, max_new_tokens=1))


def token_seconds(llm: tm.LLM, context: int) -> Callable[[], float]:
    """After the first call, the prompt comes from the prefix cache."""
    prompt = {"prompt_token_ids": np.random.default_rng(context).integers(0, 256, context + 1).tolist()}
    params = tm.SamplingParams(temperature=0, ignore_eos=True, max_tokens=4 * STEPS)
    return lambda: seconds(lambda: llm.generate(prompt, params)) / params.max_tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-transformers", action="store_true")
    arguments = parser.parse_args()
    llm = engine(CONFIG, 2 * PROMPT)
    peers = [] if arguments.no_transformers else [transformers_prefill()]
    decode, limit, prefill, *theirs = medians(
        arguments.rounds,
        lambda: decode_speed(llm, 1, STEPS),
        bandwidth(),
        lambda: prefill_speed(llm, PROMPT),
        *peers,
    )
    read = decode * decode_bytes(llm.engine, 1, STEPS)
    print(f"decode: {decode:.2f} tokens/s, {read / 1e9:.1f} GB/s, {read / limit:.0%} of {limit / 1e9:.1f}")
    print(f"prefill: {prefill:.0f} tokens/s")
    for each in theirs:
        print(f"transformers: {each:.0f} tokens/s; we are {prefill / each:.2f} times as fast")
    peers.clear()
    layer = engine(CONFIG | {"num_hidden_layers": 1, "intermediate_size": 32, "vocab_size": 256}, 17000)
    short, long = medians(arguments.rounds, token_seconds(layer, 1024), token_seconds(layer, 16384))
    print(f"a recurrent layer: {short * 1e3:.2f} ms a token after 1,024, and {long * 1e3:.2f} after 16,384")


if __name__ == "__main__":
    main()
