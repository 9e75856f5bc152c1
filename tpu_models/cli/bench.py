"""`tpu-models bench`."""

import json
import statistics
from typing import Annotated

import typer

from tpu_models.cli.options import DEFAULT_MODEL, EngineFlags, Source


def bench(
    engine: EngineFlags,
    model: Source = DEFAULT_MODEL,
    prompt_tokens: Annotated[
        int | None, typer.Option(min=1, help="The length of the prefill; by default 512, if it fits.")
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="Decode steps.")] = 32,
    batch: Annotated[
        list[int] | None, typer.Option(min=1, max=4096, help="Batch sizes; by default 1 and 16.")
    ] = None,
    context: Annotated[int, typer.Option(min=0, help="Tokens in the cache before decoding.")] = 0,
    repeats: Annotated[int, typer.Option(min=1, help="Timed runs, after one that compiles.")] = 3,
    as_json: Annotated[bool, typer.Option("--json", help="Write JSON.")] = False,
) -> None:
    """Prefill and decode speed on this machine: the median, in tokens a second."""
    from functools import partial

    from tpu_models.engine.timing import decode_speed, prefill_speed

    llm = engine.open(model)
    length = prompt_tokens or min(512, llm.max_model_len - 1)
    tests = {f"prefill {length}": partial(prefill_speed, llm, length)}
    tests |= {
        f"decode batch {size}": partial(decode_speed, llm, size, max_tokens, context)
        for size in batch or (1, 16)
    }
    speeds = {
        name: statistics.median([test() for _ in range(repeats + 1)][1:]) for name, test in tests.items()
    }
    backend = llm.stats()["backend"]
    if as_json:
        print(json.dumps({"model": model, "backend": backend, "tokens_per_second": speeds}))
        return
    print(f"{model}, on the {backend} backend")
    for name, speed in speeds.items():
        print(f"{name:<20}{speed:>10,.1f} tokens/s")
