"""Compiles the engine's step for published models at full size, and prints the table in docs/benchmarks.md.

Needs the tpu extra and each config.json, but no TPU and no weights. The status is 1 if a property fails.
"""

import argparse
import json
import sys
from pathlib import Path

from tpu_models.planning import libtpu, planner
from weight_mapping import folder, hub

ROWS = [
    ("meta-llama/Llama-3.1-8B-Instruct", "v5e-4"),
    ("unsloth/Llama-3.3-70B-Instruct", "v6e-8"),
    ("Qwen/Qwen3-8B", "v6e-1"),
    ("Qwen/Qwen3-30B-A3B-FP8", "v6e-4"),
    ("openai/gpt-oss-120b", "v6e-8"),
    ("meta-llama/Llama-4-Scout-17B-16E-Instruct", "v6e-16"),
    ("deepseek-ai/DeepSeek-R1", "v6e-64"),
    ("deepseek-ai/DeepSeek-R1", "tpu7x-16"),
]
HEADER = (
    "Model",
    "Slice",
    "Mesh",
    "Weights, GiB",
    "Cache, tokens",
    "Decode bound, tokens/s",
    "Temporaries, MiB",
    "Kernels",
    "Collectives",
    "Fails",
)
KERNELS = {"RPA": "attention", "mla": "latent attention", "gmm": "experts"}


def plan(source: str, tpu: str, programs: list[str], saved: Path | None) -> dict:
    if saved and saved.exists():
        return json.loads(saved.read_text())
    found = planner.plan(source, tpu, compile=programs).to_dict()
    if saved:
        saved.write_text(json.dumps(found))
    return found


def failures(found: dict, config: dict) -> list[str]:
    programs = found["compiled"].values()
    decode = found["compiled"]["decode"]
    layers = config["num_hidden_layers"]
    kernels = " ".join(decode["kernels"])
    sparse = "num_experts_per_tok" in config
    chips = found["chips"]
    devices = found["mesh"]["data"] * found["mesh"]["expert"] * found["mesh"]["model"] // chips
    properties = {
        "kernels": ("RPA" in kernels or "mla" in kernels.lower()) and ("gmm" in kernels) == sparse,
        "cache in place": all(program["cache_in_place"] for program in programs),
        "no weight copied": not any(program["weight_copies"] for program in programs),
        "temporaries": devices * decode["temporary_bytes"] < 0.05 * found["memory_bytes_per_chip"],
        # The embedding takes one more.
        "all-reduces": sparse
        or decode["collectives"] == ({"all-reduce": 2 * layers + 1} if chips > 1 else {}),
    }
    return [name for name, holds in properties.items() if not holds]


def cells(found: dict) -> list[str]:
    programs = found["compiled"].values()
    decode = found["compiled"]["decode"]
    kernels = " ".join(decode["kernels"]).lower()
    return [
        ", ".join(f"{axis} {size}" for axis, size in found["mesh"].items() if size > 1) or "one chip",
        f"{found['weight_bytes_per_chip'] / 2**30:.1f}",
        f"{found['kv_cache_tokens']:,}",
        f"{found['decode_tokens_per_second_bound']:.0f}",
        " / ".join(f"{program['temporary_bytes'] / 2**20:,.0f}" for program in programs),
        ", ".join(name for word, name in KERNELS.items() if word.lower() in kernels),
        ", ".join(f"{count} {name}" for name, count in decode["collectives"].items()) or "none",
    ]


def main() -> None:
    libtpu.stay_offline()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--configs", type=Path, help="holds a folder OWNER--NAME for each model, in place of the hub"
    )
    parser.add_argument(
        "--keep", type=Path, help="a folder for each row's JSON; rows found there are not compiled"
    )
    parser.add_argument("--prefill", action="store_true", help="compile the largest step too")
    parser.add_argument("only", nargs="*", help="words that select rows, such as Qwen or tpu7x")
    arguments = parser.parse_args()
    failed = False
    print(f"| {' | '.join(HEADER)} |\n|{' --- |' * len(HEADER)}")
    for model, tpu in ROWS:
        if arguments.only and not any(word in f"{model} {tpu}" for word in arguments.only):
            continue
        name = model.split("/")[1]
        source = str(arguments.configs / model.replace("/", "--")) if arguments.configs else model
        config = folder.read_config(hub.locate(source, None, weights=False))
        programs = ["decode", "prefill"] if arguments.prefill else ["decode"]
        found = plan(source, tpu, programs, arguments.keep and arguments.keep / f"{name}-{tpu}.json")
        wrong = failures(found, config.get("text_config", config)) if found["fits"] else ["fit"]
        figures = cells(found) if found["fits"] else [""] * (len(HEADER) - 3)
        print(f"| {' | '.join([name, tpu, *figures, ', '.join(wrong) or 'none'])} |", flush=True)
        failed |= bool(wrong)
    sys.exit(failed)


if __name__ == "__main__":
    main()
