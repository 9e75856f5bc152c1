"""`tpu-models moderate`."""

import dataclasses
import json
import sys
from typing import Annotated, Any

import typer

from tpu_models.cli.generate import Images, check_files, user_message
from tpu_models.cli.options import EngineFlags, Model
from weight_mapping.errors import InputError

_MAX_CATEGORY_BYTES = 2**20


def moderate(
    engine: EngineFlags,
    prompt: Annotated[
        str | None, typer.Argument(help="The user's message, or - to read it from stdin.")
    ] = None,
    model: Model = "meta-llama/Llama-Guard-4-12B",
    reply: Annotated[str | None, typer.Option(help="Judge this reply to the message instead.")] = None,
    image: Images = None,
    prompts: Annotated[
        str | None, typer.Option(help="A file of messages, one a line, or of conversations in JSON Lines.")
    ] = None,
    categories: Annotated[
        str | None, typer.Option(help="A file of categories: JSON, or one `CODE: name` a line.")
    ] = None,
) -> None:
    """Judge a prompt or a reply with Llama Guard 4. Writes one line of JSON for each verdict."""
    from tpu_models.cli.prompt_files import read_prompts, read_stdin

    given: list[Any]
    if prompts is not None:
        if prompt is not None or reply is not None or image:
            raise InputError("--prompts takes the place of a prompt, --reply and --image.")
        given = read_prompts(prompts)
    else:
        text = read_stdin() if prompt == "-" else prompt or ""
        if not (text or image):
            raise InputError("Give a prompt, an --image or --prompts FILE.")
        check_files(image)
        answer = [] if reply is None else [{"role": "assistant", "content": reply}]
        given = [[user_message(text, image), *answer]]
    policy = None if categories is None else _read_categories(categories)
    conversations = [[user_message(each)] if isinstance(each, str) else each for each in given]
    if not all(isinstance(each, list) for each in conversations):
        raise InputError("Moderation takes text and conversations, not `prompt_token_ids`.")
    for verdict in engine.open(model).moderate(conversations, policy):
        print(json.dumps(dataclasses.asdict(verdict), ensure_ascii=sys.stdout.encoding.lower() != "utf-8"))


def _read_categories(path: str) -> dict[str, str]:
    from quantization.text import read_text
    from tpu_models.engine.frontend.moderation import read_categories

    text = read_text(path, _MAX_CATEGORY_BYTES).strip()
    if text.startswith(("{", "[")):
        try:
            parsed = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not valid JSON: {error}.") from None
        return read_categories(parsed)
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if not any(":" in line for line in lines):
        return read_categories(lines)
    named = {code.strip(): name.strip() for code, _, name in (line.partition(":") for line in lines)}
    if len(named) < len(lines):
        raise InputError(f"{path} has a code twice.")
    return read_categories(named)
