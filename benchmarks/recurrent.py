"""Speed at Qwen3.5-27B's real width, with random weights and four layers, of which three are recurrent.

python benchmarks/recurrent.py decode
python benchmarks/recurrent.py prefill --tokens 128 --peer-dtype float32

Decode is stated against a plain read of memory by as many threads. Then one recurrent layer, with a tiny MLP
and vocabulary, decodes after a short and a long context. Prefill is stated beside transformers. It needs the
head for one token only, so both get a tiny vocabulary, which saves memory.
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


def token_seconds(llm: tm.LLM, context: int) -> Callable[[], float]:
    """After the first call, the prompt comes from the prefix cache."""
    prompt = {"prompt_token_ids": np.random.default_rng(context).integers(0, 256, context + 1).tolist()}
    params = tm.SamplingParams(temperature=0, ignore_eos=True, max_tokens=4 * STEPS)
    return lambda: seconds(lambda: llm.generate(prompt, params)) / params.max_tokens


def decode(rounds: int) -> None:
    llm = engine(CONFIG, 256)
    speed, limit = medians(rounds, lambda: decode_speed(llm, 1, STEPS), bandwidth())
    read = speed * decode_bytes(llm.engine, 1, STEPS)
    print(f"decode: {speed:.2f} tokens/s, {read / 1e9:.1f} GB/s, {read / limit:.0%} of {limit / 1e9:.1f}")
    layer = engine(CONFIG | {"num_hidden_layers": 1, "intermediate_size": 32, "vocab_size": 256}, 17000)
    short, long = medians(rounds, token_seconds(layer, 1024), token_seconds(layer, 16384))
    print(f"a recurrent layer: {short * 1e3:.2f} ms a token after 1,024, and {long * 1e3:.2f} after 16,384")


def prefill(rounds: int, tokens: int, peer_dtype: str) -> None:
    import torch

    config = CONFIG | {"vocab_size": 256}
    llm = engine(config, 2 * tokens)
    model = random_transformer(config, peer_dtype)
    prompt = torch.randint(256, (1, tokens))
    ours, theirs = medians(
        rounds,
        lambda: prefill_speed(llm, tokens),
        lambda: tokens / seconds(lambda: model.generate(prompt, do_sample=False, max_new_tokens=1)),
    )
    print(
        f"prefill: {ours:.1f} tokens/s; transformers in {peer_dtype}: {theirs:.1f}; {ours / theirs:.2f} times"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=["decode", "prefill"])
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--peer-dtype", choices=["bfloat16", "float32"], default="bfloat16")
    arguments = parser.parse_args()
    if arguments.measure == "decode":
        decode(arguments.rounds)
    else:
        prefill(arguments.rounds, arguments.tokens, arguments.peer_dtype)


if __name__ == "__main__":
    main()
