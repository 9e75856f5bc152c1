"""The `tpu-models` command. Each command imports what is heavy only when it runs."""

import importlib
import logging
import os
import sys
from typing import Annotated

import typer

import tpu_models
from tpu_models.cli.options import with_flag_groups
from weight_mapping.errors import Error

_COMMANDS = (
    "generate",
    "chat",
    "moderate",
    "convert",
    "inspect",
    "verify",
    "perplexity",
    "train_draft",
    "plan",
    "bench",
)

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for _name in _COMMANDS:
    app.command()(with_flag_groups(getattr(importlib.import_module(f"{__name__}.{_name}"), _name)))


def _show_version(asked: bool) -> None:
    if asked:
        print(tpu_models.__version__)
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Run, inspect and convert transformer models in JAX."""


def main() -> None:
    logging.getLogger("tpu_models").addHandler(logging.StreamHandler())
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        app(prog_name="tpu-models")
    except Error as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except BrokenPipeError:
        # The reader has gone, as `| head` does. Python would try to flush once more on the way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
