"""`tpu-models convert`."""

import logging
import re
from typing import Annotated

import typer

from tpu_models.cli.options import Source
from weight_mapping.errors import ConfigError


def convert(
    source: Source,
    destination: Annotated[str, typer.Argument(help="A folder, or the URL of one in a bucket.")],
    to: Annotated[str, typer.Option(help="orbax, or safetensors for transformers.")] = "orbax",
    quantization: Annotated[str | None, typer.Option(help="A recipe's name, or a recipe file.")] = None,
    calibration: Annotated[
        str | None, typer.Option(help="A text file that GPTQ tunes the recipe on.")
    ] = None,
    dtype: Annotated[
        str, typer.Option(help="float32, bfloat16 or float16. With auto, each tensor keeps its own.")
    ] = "auto",
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit on the hub.")] = None,
    max_memory: Annotated[
        str | None,
        typer.Option(help="The most RAM to use, such as 800MB. By default 2GiB, or what calibration needs."),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a checkpoint that is there.")
    ] = False,
) -> None:
    """Stream a checkpoint into another format. If it is interrupted, run it again to resume."""
    limit = None if max_memory is None else parse_size(max_memory)
    from tpu_models.checkpoints.convert import convert as convert_checkpoint
    from weight_mapping.files import readable

    logging.getLogger("tpu_models").setLevel(logging.INFO)  # Shows a recipe's report.
    size = convert_checkpoint(
        source,
        destination,
        format=to,
        dtype=dtype,
        quantization=quantization,
        calibration=calibration,
        revision=revision,
        max_memory=limit,
        overwrite=overwrite,
    )
    typer.echo(f"Wrote {readable(size)} to {destination}", err=True)


def parse_size(text: str) -> int:
    """Bytes. As in `dd`, MB is a million, and both M and MiB are 2**20."""
    found = re.fullmatch(r"\s*(\d{1,15}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(ib|i|b)?|b)?\s*", text.lower())
    if not found:
        raise ConfigError(f"--max-memory takes a size such as 800MB or 2GiB, not {text!r}.")
    number, prefix, suffix = found.groups()
    return int(float(number) * (1000 if suffix == "b" else 1024) ** " kmgt".index(prefix or " "))
