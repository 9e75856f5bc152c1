"""`tpu-models chat`."""

import contextlib
import sys
from typing import Annotated

import typer

from tpu_models.cli.generate import opening, show
from tpu_models.cli.options import DEFAULT_MODEL, EngineFlags, Model, SamplingFlags
from weight_mapping.errors import InputError


def chat(
    engine: EngineFlags,
    sampling: SamplingFlags,
    model: Model = DEFAULT_MODEL,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
) -> None:
    """A conversation in the terminal."""
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (gives `input` editing and history)

    sampling.params()
    llm, messages = engine.open(model), opening(system)
    llm._render([*messages, {"role": "user", "content": "Hello"}])  # Fails now if the model cannot chat.
    print("Ctrl-C stops an answer, /reset starts anew, and /exit or Ctrl-D leaves.", file=sys.stderr)
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "").strip()
        except EOFError:
            return
        if line in ("/exit", "/quit"):
            return
        if line == "/reset":
            messages = opening(system)
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                messages = [
                    *asked,
                    {"role": "assistant", "content": show(llm.stream(asked, sampling.params(llm)))},
                ]
            except KeyboardInterrupt:
                print("(Stopped. That turn is forgotten.)", file=sys.stderr)
            except InputError as error:
                print(f"{error} Type /reset to start anew.", file=sys.stderr)
