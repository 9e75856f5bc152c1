"""Peak memory and time of `tpu-models convert`, beside `cp` and `sync`, on a random checkpoint.

    python benchmarks/convert.py [--shape moe|dense] [--layers N] [--runs 3] [--folder DIR]

It needs free disk space for twice the checkpoint, which is about 9 GB by default.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

QWEN3 = {"vocab_size": 151936, "num_attention_heads": 32, "head_dim": 128, "dtype": "bfloat16"}
SHAPES = {
    # The widths of Qwen3-30B-A3B, whose experts are stacked and transposed on the way, and of Qwen3-8B.
    "moe": QWEN3
    | {"model_type": "qwen3_moe", "num_hidden_layers": 8, "hidden_size": 2048, "intermediate_size": 6144}
    | {"num_key_value_heads": 4, "num_experts": 96, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    "dense": QWEN3
    | {"model_type": "qwen3", "num_hidden_layers": 16, "hidden_size": 4096, "intermediate_size": 12288}
    | {"num_key_value_heads": 8},
}
WRITE_RANDOM = """
import sys, pathlib
from tpu_models.checkpoints import destination
from tpu_models.checkpoints import load
from tpu_models.checkpoints import writer
target = destination.Destination(pathlib.Path(sys.argv[1]), overwrite=True)
opened = load.open_model(sys.argv[1], weights="random")
writer.write(opened, target, "safetensors", None, writer.Budget())
"""
PYTHON = [sys.executable, "-c"]
CONVERT = [*PYTHON, "from tpu_models.cli import main; main()", "convert"]
LOAD = [*PYTHON, "import sys, tpu_models; tpu_models.load(sys.argv[1])"]


def measure(*command: object) -> tuple[float, float]:
    """The seconds until a command's output is on the disk, and its peak resident memory in MiB."""
    os.sync()
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        _, status, usage = os.wait4(subprocess.Popen(list(map(str, command)), stderr=log).pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read())
    os.sync()
    return time.perf_counter() - start, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def make(folder: Path, config: dict) -> str:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    measure(*PYTHON, WRITE_RANDOM, folder)
    size = sum(file.stat().st_size for file in folder.iterdir())
    return f"{config['num_hidden_layers']} layers, {size / 1e9:.1f} GB"


def report(label: str, *results: tuple[float, float]) -> float:
    seconds = [result[0] for result in results]
    runs = ", ".join(f"{each:.1f}" for each in seconds)
    peak = max(result[1] for result in results)
    print(f"  {label:24}{statistics.median(seconds):7.1f} s{peak:8.0f} MiB   ({runs})", flush=True)
    return statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="moe")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="on the disk to measure")
    arguments = parser.parse_args()
    config = SHAPES[arguments.shape]
    layers = arguments.layers or config["num_hidden_layers"]

    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        source, result, back = (Path(scratch, name) for name in ("source", "result", "back"))

        def fresh(*command: object) -> tuple[float, float]:
            shutil.rmtree(result, ignore_errors=True)
            return measure(*command)

        print(make(source, config | {"num_hidden_layers": layers}))
        copy = ("cp", "-r", "--reflink=never", source, result)
        convert = (*CONVERT, source, result)
        copies, conversions = zip(
            *((fresh(*copy), fresh(*convert)) for _ in range(arguments.runs)), strict=True
        )
        ratio = report("convert", *conversions) / report("cp and sync", *copies)
        print(f"  convert takes {ratio:.2f} times as long")

        print(make(source, config | {"num_hidden_layers": max(1, layers // 4)}))
        report("convert", fresh(*convert))
        report("load the source", measure(*LOAD, source))
        report("load the result", measure(*LOAD, result))
        report("back to safetensors", measure(*CONVERT, result, back, "--to", "safetensors"))
        report("convert to int8", fresh(*convert, "--quantization", "int8"))


if __name__ == "__main__":
    main()
