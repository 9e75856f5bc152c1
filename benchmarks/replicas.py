"""Replicas and batches: cache hits by routing, throughput through Ray, and a batch's memory.

    scripts/isolated python -m benchmarks.replicas routing|throughput|batch

`routing` and `batch` use a tiny random model. `throughput` uses SmolLM2-135M, which must be in the cache.
"""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path

from benchmarks import load
from benchmarks.convert import measure
from tests.isolated import require_isolation

COMMAND = (sys.executable, "-m", "tpu_models")
TINY = {"model_type": "llama", "vocab_size": 258, "hidden_size": 64, "intermediate_size": 64}
TINY |= {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 1024}
PREFIXES = 32
PREFIX_TOKENS = 512


def tiny(folder: Path) -> tuple[object, ...]:
    """The model and its flags. A token is a character."""
    vocabulary = {chr(code): code for code in range(258)}
    tokenizer = {"added_tokens": [], "model": {"type": "BPE", "vocab": vocabulary, "merges": []}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    (folder / "config.json").write_text(json.dumps(TINY))
    return folder, "--weights=random", "--block-size=16"


def routing(folder: Path) -> None:
    """Two replicas, each of whose caches holds a little over half of the prefixes."""
    pages = int(0.6 * PREFIXES * PREFIX_TOKENS / 16)
    for policy in ("prefix", "random"):
        flags = ("--replicas=2", f"--routing={policy}", f"--num-blocks={pages}", "--no-warmup")
        with load.started(*COMMAND, "serve", *tiny(folder), *flags) as server:
            for order in ("in turn", "at random"):
                draw = random.Random(order)
                prefixes = ["".join(draw.choices("abcdefgh", k=PREFIX_TOKENS)) for _ in range(PREFIXES)]
                picked = prefixes * 10 if order == "in turn" else draw.choices(prefixes, k=10 * PREFIXES)
                bodies = [
                    {"prompt": f"{x}{n:08}", "max_tokens": 2, "ignore_eos": True}
                    for n, x in enumerate(picked)
                ]
                calls = [load.Call(json.dumps(x).encode(), tokens=2, path="/v1/completions") for x in bodies]
                before = server.metric("cached_tokens_total")
                tokens = sum(count for _, count in load.run(server, calls, 2)[1])
                share = (server.metric("cached_tokens_total") - before) / tokens
                print(f"{policy}, prefixes {order}: {share:.1%} of prompt tokens cached", flush=True)


def throughput(_: Path) -> None:
    """Streamed chats from 16 clients. A server's first round, which loads programs, does not count."""
    model = ("HuggingFaceTB/SmolLM2-135M-Instruct", "--quantization", load.RECIPE, "--no-warmup")
    for flags in ((), ("--replicas=1",), ()):
        with load.started(*COMMAND, "serve", *model, *flags) as server:
            rounds = [[load.chat(100 * n + k, 64, stream=True) for k in range(48)] for n in range(5)]
            speeds = [round(load.run(server, calls, 16)[0]) for calls in rounds]
            print(*flags or ["plain"], speeds[1:], "tokens/s", flush=True)


def batch(folder: Path) -> None:
    """The first, small run fills the cache of compiled programs."""
    for count in (1_000, 10_000, 100_000):
        source = folder / f"{count}.jsonl"
        with source.open("w") as file:
            for n in range(count):
                body = {"prompt": f"Line {n:06}", "max_tokens": 1, "temperature": 0}
                print(json.dumps({"custom_id": f"r{n}", "url": "/v1/completions", "body": body}), file=file)
        flags = ("--input", source, "--output", f"{source}.out", "--num-blocks=512")
        seconds, peak = measure(*COMMAND, "batch", *tiny(folder), *flags)
        with Path(f"{source}.out").open() as file:
            assert sum(json.loads(line)["error"] is None for line in file) == count
        print(f"{count:,} lines: {seconds:.0f} s, {peak:.1f} MiB", flush=True)


def main() -> None:
    jobs = {job.__name__: job for job in (routing, throughput, batch)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    job = jobs[parser.parse_args().job]
    require_isolation()
    with tempfile.TemporaryDirectory() as folder:
        job(Path(folder))


if __name__ == "__main__":
    main()
