"""The `tpu-models` command. Each command imports what is heavy only when it runs."""

import gc
import importlib
import logging
import os
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import tpu_models
from tpu_models.cli.options import with_flag_groups
from tpu_models.cli.plugins import import_plugin
from tpu_models.dependencies import explaining_broken_imports
from weight_mapping.errors import Error

_COMMANDS = (
    "generate",
    "chat",
    "serve",
    "batch",
    "moderate",
    "convert",
    "inspect",
    "verify",
    "perplexity",
    "eval",
    "train",
    "train_draft",
    "plan",
    "bench",
    "tune",
    "doctor",
)


class _Command(TyperCommand):
    """Plain help, in sections. Importing what draws Typer's panels takes longer than all the rest."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[Any]] = {"Arguments": [], "Options": []}
        for param in self.get_params(ctx):
            if record := param.get_help_record(ctx):
                title = getattr(param, "rich_help_panel", None) or f"{param.param_type_name.title()}s"
                sections.setdefault(title, []).append(record)
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)


app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"max_content_width": 110, "help_option_names": ["-h", "--help"]},
)
for _name in _COMMANDS:
    app.command(cls=_Command, context_settings={"ignore_unknown_options": _name == "eval"})(
        with_flag_groups(getattr(importlib.import_module(f"{__name__}.{_name}"), _name))
    )


def _show_version(asked: bool) -> None:
    if asked:
        print(tpu_models.__version__)
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
    plugins: Annotated[
        list[str] | None,
        typer.Option(
            "--import", help="A Python file or module that registers an architecture. May be repeated."
        ),
    ] = None,
) -> None:
    """Run, serve, inspect and convert transformer models in JAX."""
    for name in plugins or ():
        import_plugin(name)


def main() -> None:
    gc.set_threshold(10_000)  # At the default, looking for garbage slows the imports.
    logging.getLogger("tpu_models").addHandler(logging.StreamHandler())
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        with explaining_broken_imports():
            app(prog_name="tpu-models")
    except Error as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except BrokenPipeError:
        # The reader has gone, as `| head` does. Python would try to flush once more on the way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
