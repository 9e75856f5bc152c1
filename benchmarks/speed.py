"""Our engine, llama.cpp and transformers in turn, on the same model and the same cores.

python benchmarks/speed.py --llama-bin llama.cpp/build/bin --gguf gguf

`--gguf` is a folder with bf16.gguf, q8_0.gguf and q4_0.gguf. Every engine gets a thread for each core that
this process may use, so `taskset` sets the count. Each round runs every engine once; figures are medians,
and llama.cpp's come from whichever of its settings is best for that row. "Of a read" compares decoding with
reading as many bytes as the engine's weights have, by NumPy on as many threads.
"""

import argparse
import json
import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
from machine import THREADS, bandwidth

import tpu_models as tm
from tpu_models.evaluation.timing import decode_speed, prefill_speed

FORMATS = {"bf16": None, "q8_0": "int8-w8a8:g32", "q4_0": "int4-w4a8:g32"}
STEPS = 32
WORKS = {  # Prompt tokens that are timed, sequences, and tokens of context.
    "decode": (0, 1, 0),
    "prefill": (512, 1, 0),
    "batch16": (0, 16, 0),
    "context2048": (0, 1, 2048),
}


def ours(llm: tm.LLM, prompt: int, batch: int, context: int) -> float:
    return prefill_speed(llm, prompt) if prompt else decode_speed(llm, batch, STEPS, context)


def llama_cpp(tools: Path, model: Path, flash: str, prompt: int, batch: int, context: int) -> float:
    def run(tool: str, options: str) -> str:
        command = [tools / tool, "-m", model, "-t", str(THREADS), "-fa", flash, *options.split()]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    if batch == 1:
        options = f"-p {prompt} -n {0 if prompt else STEPS} -d {context} -r 1 -o json"
        return json.loads(run("llama-bench", options))[0]["avg_ts"]
    options = f"-tb {THREADS} -c 4096 -npp 1 -ntg {STEPS} -npl {batch} --output-format jsonl"
    (line,) = (line for line in run("llama-batched-bench", options).splitlines() if line.startswith("{"))
    return json.loads(line)["speed_tg"]


def load_transformers(source: str) -> Callable[[int, int, int], float]:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(THREADS)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)

    def speed(prompt: int, batch: int, context: int) -> float:
        tokens = torch.randint(1000, (batch, prompt or 1))
        new = 1 if prompt else STEPS // 4
        start = time.perf_counter()
        model.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            do_sample=False,
            min_new_tokens=new,
            max_new_tokens=new,
        )
        return (prompt or batch * new) / (time.perf_counter() - start)

    speed(0, 1, 0)
    return speed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--llama-bin", type=Path, required=True)
    parser.add_argument("--gguf", type=Path, required=True)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-transformers", action="store_true")
    arguments = parser.parse_args()

    print(
        "| Format | Work | tpu-models | llama.cpp | Ratio | Of a read | transformers |\n" + "| --- " * 7 + "|"
    )
    read = bandwidth()
    for name in arguments.formats:
        llm = tm.LLM(arguments.model, quantization=FORMATS[name])
        gguf = arguments.gguf / f"{name}.gguf"
        engines = {"ours": partial(ours, llm)}
        engines |= {flash: partial(llama_cpp, arguments.llama_bin, gguf, flash) for flash in ("on", "off")}
        if name == "bf16" and not arguments.no_transformers:
            engines["transformers"] = load_transformers(arguments.model)
        size = sum(weight.nbytes for weight in jax.tree.leaves(llm.engine.model))
        for work in arguments.works:
            ours(llm, *WORKS[work])
            runs = defaultdict(list)
            for _ in range(arguments.rounds):
                for engine, speed in engines.items():
                    if engine != "transformers" or work != "context2048":
                        runs[engine].append(speed(*WORKS[work]))
                if work == "decode":
                    runs["read"].append(read() / size)
            median = {engine: statistics.median(speeds) for engine, speeds in runs.items()}
            best = max(median["on"], median["off"])
            third = f"{median['transformers']:.1f}" if "transformers" in median else ""
            share = f"{median['ours'] / median['read']:.0%}" if "read" in median else ""
            print(
                f"| {name} | {work} | {median['ours']:.1f} | {best:.1f} "
                f"| {median['ours'] / best:.2f} | {share} | {third} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
