"""Seconds from typing a command to its first output, with warm caches: `python benchmarks/startup.py`.

Run it in the base install: where torch is installed, transformers imports it.
"""

import statistics
import subprocess
import sys
import time

COMMANDS = (["--help"], ["generate", "--help"], ["generate", "What is the capital of France?"])


def first_output(arguments: list[str]) -> float:
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", "tpu_models", *arguments], stdout=subprocess.PIPE
    ) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.communicate()
    if process.returncode:
        sys.exit(process.returncode)
    return seconds


if __name__ == "__main__":
    for command in COMMANDS:
        _, *warm = (first_output(command) for _ in range(6))
        print(f"{' '.join(command)}: {statistics.median(warm):.2f} s")
