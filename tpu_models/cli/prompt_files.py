"""Files of prompts: plain text with one a line, JSON, or a table."""

import re
import sys
from typing import Any

from quantization.text import decode, read_text
from tpu_models.engine.requests.params import SamplingParams
from tpu_models.text_files import Placed, csv_header, csv_rows, json_values
from weight_mapping.errors import InputError

MAX_BYTES = 256 * 2**20
_KEYS = {"prompt": str, "messages": list, "prompt_token_ids": list}
_RECORD = re.compile(rf'\s*\{{.*"({"|".join(_KEYS)})"\s*:')


def read_stdin() -> str:
    return decode(sys.stdin.buffer.read(MAX_BYTES + 1), MAX_BYTES, "The prompt on stdin")


def read_prompts(path: str) -> list[Any]:
    """Each is a string, a conversation or a dict of token ids. Blank lines are skipped."""
    prompts = [_prompt(value, where) for where, value in _values(read_text(path, MAX_BYTES), path)]
    if not prompts:
        raise InputError(f"{path} has no prompts.")
    return prompts


def _values(text: str, path: str) -> Placed:
    name = path.lower()
    if name.endswith((".jsonl", ".ndjson", ".json")) or _RECORD.match(text):
        return json_values(text, path)
    if name.endswith((".csv", ".tsv")) and _KEYS.keys() & csv_header(text):
        return ((where, {key: x for key, x in row.items() if x}) for where, row in csv_rows(text, path))
    return ((f"{path}, line {n}", line) for n, line in enumerate(text.split("\n"), 1) if line.strip())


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
