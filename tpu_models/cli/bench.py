"""`tpu-models bench`."""

import json
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated

import typer

from tpu_models.cli.options import DEFAULT_MODEL, EngineFlags, Source
from weight_mapping.errors import InputError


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
    prompts: Annotated[
        str | None, typer.Option(help="A file of prompts to answer one by one: speculation needs real text.")
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Timed runs, after one that compiles.")] = 3,
    profile: Annotated[
        Path | None, typer.Option(file_okay=False, help="Write a JAX trace of one more run to this folder.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Write JSON.")] = False,
) -> None:
    """Prefill and decode speed on this machine: the median, in tokens a second."""
    from functools import partial

    from tpu_models.cli.prompt_files import read_prompts
    from tpu_models.evaluation.timing import answer_speed, decode_speed, prefill_speed
    from tpu_models.planning.traffic import decode_bytes

    if profile:
        _prepare_trace(profile)
    llm = engine.open(model)
    length = prompt_tokens or min(512, llm.max_model_len - 1)
    tests = {f"prefill {length}": partial(prefill_speed, llm, length)}
    sizes = {f"decode batch {size}": size for size in batch or (1, 16)}
    tests |= {name: partial(decode_speed, llm, size, max_tokens, context) for name, size in sizes.items()}
    if prompts is not None:
        tests = {"answers": partial(answer_speed, llm, read_prompts(prompts), max_tokens)}
    speeds = {
        name: statistics.median([test() for _ in range(repeats + 1)][1:]) for name, test in tests.items()
    }
    if profile:
        _trace(tests, profile)
    stats = llm.stats()
    acceptance = {}
    if verifications := stats["verifications"]:
        acceptance["tokens per verification"] = 1 + stats["accepted_tokens"] / verifications
        acceptance["accepted share"] = stats["accepted_tokens"] / stats["drafted_tokens"]
    # A step that verifies drafts gives several tokens for one read, so no share follows from its speed.
    steps = {name: size for name, size in sizes.items() if name in speeds and not acceptance}
    bandwidth = llm.engine.backend.bandwidth() if steps else None
    shares = {
        name: decode_bytes(llm.engine, size, context + 1 + max_tokens // 2) * speeds[name] / size / bandwidth
        for name, size in steps.items()
        if bandwidth
    }
    if as_json:
        record = {"model": model, "backend": stats["backend"], "tokens_per_second": speeds}
        record |= {"bandwidth_bytes_per_second": bandwidth, "bandwidth_share": shares}
        print(json.dumps(record | {name.replace(" ", "_"): value for name, value in acceptance.items()}))
        return
    print(f"{model}, on the {stats['backend']} backend")
    for name, speed in speeds.items():
        share = f", {shares[name]:.0%} of {bandwidth / 1e9:,.0f} GB/s" if bandwidth and name in shares else ""
        print(f"{name:<24}{speed:>10,.1f} tokens/s{share}")
    for name, value in acceptance.items():
        print(f"{name:<24}{value:>10.2f}")


def _prepare_trace(folder: Path) -> None:
    import jax

    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write a trace to {folder}: {error.strerror}.") from None
    # Or a cached program would do, with the names that it had when it was compiled.
    jax.config.update("jax_compilation_cache_include_metadata_in_key", True)


def _trace(tests: Mapping[str, Callable[[], float]], folder: Path) -> None:
    import jax

    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # It would slow the host's part of a step several times.
    with jax.profiler.trace(folder, create_perfetto_trace=True, profiler_options=options):
        for name, test in tests.items():
            with jax.profiler.TraceAnnotation(name):
                test()
    typer.echo(f"The trace is in {folder}. Open it with `xprof {folder}`.", err=True)
