"""Files of prompts: plain text with one a line, or JSON Lines."""

import json
import re
import sys
from typing import Any

from quantization.text import read_text
from tpu_models.engine.params import SamplingParams
from weight_mapping.errors import InputError

MAX_BYTES = 256 * 2**20
_KEYS = {"prompt": str, "messages": list, "prompt_token_ids": list}
_RECORD = re.compile(rf'\s*\{{.*"({"|".join(_KEYS)})"\s*:')


def read_stdin() -> str:
    data = sys.stdin.buffer.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise InputError(f"The prompt on stdin is larger than the limit of {MAX_BYTES:,} bytes.")
    return data.decode("utf-8-sig", "surrogateescape")


def read_prompts(path: str) -> list[Any]:
    """Each is a string, a conversation or a dict of token ids. Blank lines are skipped."""
    lines = [(n, line) for n, line in enumerate(read_text(path, MAX_BYTES).split("\n"), 1) if line.strip()]
    if not lines:
        raise InputError(f"{path} has no prompts.")
    if not path.lower().endswith((".jsonl", ".ndjson", ".json")) and not _RECORD.match(lines[0][1]):
        return [line for _, line in lines]
    return [_prompt(line, f"{path}, line {number}") for number, line in lines]


def _prompt(line: str, where: str) -> Any:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{where} is not JSON Lines, which has one whole JSON value a line: {error}."
        ) from None
    record = value if isinstance(value, dict) else {"prompt": value}
    keys = [key for key in _KEYS if key in record]
    if len(keys) != 1 or not isinstance(record[keys[0]], _KEYS[keys[0]]) or not record[keys[0]]:
        raise InputError(
            f"{where} must be a string, or an object with one of {', '.join(_KEYS)}, and not empty."
        )
    if settings := sorted(record.keys() & SamplingParams.__dataclass_fields__):
        raise InputError(f"{where} sets `{settings[0]}`, but sampling is set by flags, for the whole file.")
    return {keys[0]: record[keys[0]]} if keys[0] == "prompt_token_ids" else record[keys[0]]
