"""`tpu-models verify`."""

from typing import Annotated

import typer

from tpu_models.cli.options import Source


def verify(
    source: Source,
    tokens: Annotated[int, typer.Option(min=1, max=32768, help="How many random tokens to run.")] = 48,
    dtype: Annotated[str, typer.Option(help="Our dtype. The reference is always float32.")] = "float32",
    quantization: Annotated[str | None, typer.Option(help="A recipe for our side, to see its error.")] = None,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit on the hub.")] = None,
    tolerance: Annotated[
        float | None, typer.Option(help="The largest relative error; 1e-4 in float32, otherwise 0.1.")
    ] = None,
) -> None:
    """Compare with transformers, layer by layer. Needs torch. Exits with status 1 if they differ."""
    from tpu_models.evaluation.verify import compare

    if tolerance is None:
        tolerance = 1e-4 if dtype == "float32" and quantization is None else 0.1
    failed = []
    for name, absolute, relative in compare(
        source, tokens, dtype=dtype, quantization=quantization, revision=revision
    ):
        if name == "embed_tokens":
            print(f"{'':<14}{'max error':>11}{'relative':>11}")
        if not relative <= tolerance:
            failed.append(name)
        print(f"{name:<14}{absolute:>11.2e}{relative:>11.2e}{'  DIFFERS' * (name in failed)}")
    print(
        f"The first difference is in {failed[0]}."
        if failed
        else f"Equal to transformers within {tolerance:g}."
    )
    raise typer.Exit(1 if failed else 0)
