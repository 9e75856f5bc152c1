"""`tpu-models chat`."""

import contextlib
import sys
from typing import Annotated

import typer

from tpu_models.cli.generate import Images, Videos, check_files, opening, show, user_message
from tpu_models.cli.options import DEFAULT_MODEL, EngineFlags, Lora, Model, SamplingFlags
from weight_mapping.errors import InputError


def chat(
    engine: EngineFlags,
    sampling: SamplingFlags,
    model: Model = DEFAULT_MODEL,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    lora: Lora = None,
    image: Images = None,
    video: Videos = None,
) -> None:
    """A conversation in the terminal. Images and videos go with the first message."""
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (gives `input` editing and history)

    check_files(image, video)
    sampling.params()
    llm = engine.open(model, [lora])
    messages = opening(system)
    # Fails now if the model cannot chat.
    llm.frontend.render([*messages, user_message("Hello", image, video)])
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
            files = (image, video) if messages == opening(system) else ()
            asked = [*messages, user_message(line, *files)]
            try:
                answer = show(llm.stream(asked, sampling.params(llm), lora=lora))
                messages = [*asked, {"role": "assistant", "content": answer}]
            except KeyboardInterrupt:
                print("(Stopped. That turn is forgotten.)", file=sys.stderr)
            except InputError as error:
                print(f"{error} Type /reset to start anew.", file=sys.stderr)
