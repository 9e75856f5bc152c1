"""`tpu-models inspect`."""

from collections.abc import Sequence
from typing import Annotated

import typer

from tpu_models.cli.options import Source


def inspect(
    source: Source,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit on the hub.")] = None,
    every: Annotated[bool, typer.Option("--all", help="List every layer and expert by itself.")] = False,
) -> None:
    """Show a checkpoint's architecture, its sizes and where each tensor maps. Reads headers only."""
    from tpu_models.checkpoints.describe import describe

    found = describe(source, revision, folded=not every)
    rows = [(row.tensor, f"{count:,}", row.shape, row.dtype, row.target) for row, count in found.rows.items()]
    typer.echo(_table(list(found.facts.items())))
    typer.echo()
    typer.echo(_table([("tensor", "count", "shape", "dtype", "maps to"), *rows]))


def _table(rows: Sequence[Sequence[str]]) -> str:
    """Plain columns, which never shorten a name and so suit grep."""
    rows = [[cell if cell.isprintable() else ascii(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
