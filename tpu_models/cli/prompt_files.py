"""Files of prompts: plain text with one a line, JSON Lines, or a JSON list."""

import json
import re
import sys
from typing import Any

from quantization.text import decode, read_text
from tpu_models.engine.requests.params import SamplingParams
from weight_mapping.errors import InputError

MAX_BYTES = 256 * 2**20
_KEYS = {"prompt": str, "messages": list, "prompt_token_ids": list}
_RECORD = re.compile(rf'\s*\{{.*"({"|".join(_KEYS)})"\s*:')


def read_stdin() -> str:
    return decode(sys.stdin.buffer.read(MAX_BYTES + 1), MAX_BYTES, "The prompt on stdin")


def read_prompts(path: str) -> list[Any]:
    """Each is a string, a conversation or a dict of token ids. Blank lines are skipped."""
    text = read_text(path, MAX_BYTES)
    is_json = path.lower().endswith((".jsonl", ".ndjson", ".json"))
    lines = {f"{path}, line {n}": line for n, line in enumerate(text.split("\n"), 1) if line.strip()}
    if is_json and text.lstrip().startswith("["):
        values = {f"{path}, entry {n}": value for n, value in enumerate(_json(text, path, "a JSON list"), 1)}
    elif is_json or _RECORD.match(next(iter(lines.values()), "")):
        form = "JSON Lines, which has one whole JSON value a line"
        values = {where: _json(line, where, form) for where, line in lines.items()}
    else:
        values = lines
    if not values:
        raise InputError(f"{path} has no prompts.")
    return [_prompt(value, where) for where, value in values.items()]


def _json(text: str, where: str, form: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} is not {form}: {error}.") from None


def _prompt(value: Any, where: str) -> Any:
    record = value if isinstance(value, dict) else {"prompt": value}
    keys = [key for key in _KEYS if key in record]
    if len(keys) != 1 or not isinstance(record[keys[0]], _KEYS[keys[0]]) or not record[keys[0]]:
        raise InputError(
            f"{where} must be a string, or an object with one of {', '.join(_KEYS)}, and not empty."
        )
    if settings := sorted(record.keys() & SamplingParams.__dataclass_fields__):
        raise InputError(f"{where} sets `{settings[0]}`, but sampling is set by flags, for the whole file.")
    return {keys[0]: record[keys[0]]} if keys[0] == "prompt_token_ids" else record[keys[0]]
