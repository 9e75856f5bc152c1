"""`tpu-models generate`."""

import json
import sys
from contextlib import closing
from typing import Annotated, Any

import typer

from tpu_models.cli.options import DEFAULT_MODEL, EngineFlags, Lora, Model, SamplingFlags
from weight_mapping.errors import InputError

Images = Annotated[list[str] | None, typer.Option("--image", help="An image's file. May be repeated.")]
Videos = Annotated[list[str] | None, typer.Option("--video", help="A video's file. May be repeated.")]


def generate(
    engine: EngineFlags,
    sampling: SamplingFlags,
    prompt: Annotated[str | None, typer.Argument(help="The prompt, or - to read it from stdin.")] = None,
    model: Model = DEFAULT_MODEL,
    prompts: Annotated[
        str | None, typer.Option(help="A file of prompts: one a line, or JSON Lines. Writes JSON Lines.")
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Skip the chat template.")] = False,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    lora: Lora = None,
    image: Images = None,
    video: Videos = None,
) -> None:
    """Stream the answer to a prompt, or answer a file of prompts in one batch."""
    from tpu_models.cli.prompt_files import read_prompts, read_stdin

    if (prompt is None) == (prompts is None):
        raise InputError("Give either a prompt or --prompts FILE.")
    if raw and system:
        raise InputError("--system needs the chat template, which --raw skips.")
    given = read_prompts(prompts) if prompts is not None else [read_stdin() if prompt == "-" else prompt]
    if given == [""]:
        raise InputError("The prompt is empty.")
    if (image or video) and not all(isinstance(each, str) for each in given):
        raise InputError(
            "--image and --video go with prompts that are text. A conversation has its own parts."
        )
    check_files(image, video)
    sampling.params()
    llm = engine.open(model, [lora])
    if (
        not raw
        and any(isinstance(each, str) for each in given)
        and not llm.get_tokenizer().chat_template
        and not system
    ):
        print("This model has no chat template, so it continues the prompt as it is.", file=sys.stderr)
        raw = True

    params = sampling.params(llm)

    def prepared(each: Any) -> tuple[Any, Any]:
        if isinstance(each, str) and raw:
            return {"prompt": each, "multi_modal_data": {"image": image, "video": video}}, params
        if isinstance(each, str):
            each = [*opening(system), user_message(each, image, video)]
        return llm.frontend.render_turn(each, params) if isinstance(each, list) else (each, params)

    if prompts is None:
        show(llm.stream(*prepared(given[0]), lora=lora))
        return
    rendered, each_params = zip(*map(prepared, given), strict=True)
    results = llm.generate(rendered, each_params, lora=lora, use_tqdm=True)
    for each, result in zip(given, results, strict=True):
        (output,) = result.outputs
        record = each if isinstance(each, dict) else {"prompt" if isinstance(each, str) else "messages": each}
        record |= {"text": output.text, "token_ids": output.token_ids, "finish_reason": output.finish_reason}
        print(json.dumps(record, ensure_ascii=sys.stdout.encoding.lower() != "utf-8"))


def opening(system: str | None) -> list[dict[str, Any]]:
    return [{"role": "system", "content": system}] if system else []


def user_message(
    text: str, images: list[str] | None = None, videos: list[str] | None = None
) -> dict[str, Any]:
    files = {"image": images or (), "video": videos or ()}
    parts = [{"type": kind, kind: path} for kind, paths in files.items() for path in paths]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}] if parts else text}


def check_files(images: list[str] | None, videos: list[str] | None = None) -> None:
    """A mistyped path fails now, not after the model has loaded."""
    from tpu_models.media.sources import open_file

    for path in (*(images or ()), *(videos or ())):
        open_file(path).close()


def show(deltas: Any) -> str:
    """Print a stream as it comes, and return its text."""
    text = ""
    try:
        with closing(deltas):
            for delta in deltas:
                print(delta.text, end="", flush=True)
                text += delta.text
    finally:
        print()
    if delta.finish_reason == "length":
        print("(Cut short by --max-tokens or the end of the context.)", file=sys.stderr)
    return text
