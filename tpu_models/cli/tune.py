"""`tpu-models tune`."""

from typing import Annotated

import typer

from tpu_models.cli.options import Source, parse_mesh


def tune(
    source: Source,
    context: Annotated[int, typer.Option(min=1, max=2**20, help="The tokens in a typical sequence.")] = 2048,
    quantization: Annotated[str | None, typer.Option(help="A recipe's name or a recipe file.")] = None,
    dtype: Annotated[str, typer.Option(help="auto, float32, bfloat16 or float16.")] = "auto",
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit on the hub.")] = None,
    mesh: Annotated[str | None, typer.Option(help="Mesh sizes, such as expert=2,model=4.")] = None,
    tensor_parallel_size: Annotated[int | None, typer.Option(help="Short for --mesh model=N.")] = None,
    max_num_seqs: Annotated[int | None, typer.Option(help="The most sequences in a step.")] = None,
    max_num_batched_tokens: Annotated[int | None, typer.Option(help="The most tokens in a step.")] = None,
    block_size: Annotated[int | None, typer.Option(help="Tokens per page.")] = None,
    kv_cache_dtype: Annotated[str, typer.Option(help="auto, int8 or fp8.")] = "auto",
) -> None:
    """Time the kernels' tile sizes on this machine's accelerator, and keep the fastest. Needs no weights."""
    from tpu_models.engine.settings import Settings
    from tpu_models.planning.tuning import tune as timings

    settings = Settings.of(
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_num_batched_tokens,
        block_size=block_size,
        kv_cache_dtype=kv_cache_dtype,
    )
    sizes = parse_mesh(mesh, tensor_parallel_size)
    loading = {"dtype": dtype, "quantization": quantization, "revision": revision}
    timed = False
    for timing in timings(source, settings, sizes, context, **loading):
        timed = True
        best, default = (
            f"{tiles} {1e6 * timing.seconds[tiles]:,.0f} us" if tiles in timing.seconds else f"{tiles} failed"
            for tiles in (timing.best, timing.default)
        )
        typer.echo(f"{timing.name}: {best}, of {len(timing.seconds)} that ran; the default is {default}")
    typer.echo(
        "Engines with these settings now use the fastest tiles."
        if timed
        else "There is nothing to tune: this model uses no TPU or GPU kernel with tiles on this machine."
    )
