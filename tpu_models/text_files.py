"""The records of a JSON or CSV file, as editors and spreadsheets save them. Needs no JAX."""

import csv
import io
import json
import re
from collections.abc import Iterator
from typing import Any

from weight_mapping.errors import InputError

_TEXTS = ("text", "prompt", "completion", "chosen", "rejected")
_STRUCTURES = (
    *("messages", "tools", "chat_template_kwargs", "prompt_token_ids"),
    *("input_ids", "labels", "completion_mask", "assistant_masks", "attention_mask"),
)
_CONVERSATION = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']""")
_SEPARATOR_LINE = re.compile(r"sep=([,;|\t])(?=\n)")

Placed = Iterator[tuple[str, Any]]
"""Records, each after the place that an error names."""


def json_values(text: str, path: object) -> Placed:
    """A list, or objects one after another, however an editor has spread them over lines."""
    decoder = json.JSONDecoder()
    position = len(text) - len(text.lstrip())
    end = len(text.rstrip())
    is_list = text.startswith("[", position) and text.endswith("]", 0, end)
    position += is_list
    end -= is_list
    line = 1
    counted = 0
    number = 0
    while position < end:
        if text[position].isspace() or (is_list and text[position] == ","):
            position += 1
            continue
        line += text.count("\n", counted, position)
        counted = position
        number += 1
        where = f"{path}, line {line}" + (f" (entry {number})" if is_list else "")
        try:
            row, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{where} is not valid JSON: {getattr(error, 'msg', error)}.") from None
        yield where, row


def csv_rows(text: str, path: object) -> Placed:
    """Dicts by the names in the header. Lists and conversations stand in a cell as JSON."""
    header: list[str] = []
    for where, cells in _lines(text, path):
        if not header:
            header = list(map(_column, cells))
            if repeated := [name for name in header if name and header.count(name) > 1]:
                raise InputError(f"{where} names the column `{repeated[0]}` twice.")
        elif any(cells[len(header) :]) or any(header[len(cells) :]):
            raise InputError(f"{where} has {len(cells)} cells, and the header has {len(header)}.")
        else:
            yield where, {name: _cell(name, x, where) for name, x in zip(header, cells, strict=False) if name}


def csv_header(text: str) -> list[str]:
    """Empty if the text does not begin as CSV."""
    try:
        return next((list(map(_column, cells)) for _, cells in _lines(text, "")), [])
    except InputError:
        return []


def _lines(text: str, path: object) -> Iterator[tuple[str, list[str]]]:
    """The cells of each line that is not blank."""
    declared = _SEPARATOR_LINE.match(text)  # Excel's.
    text = text[declared.end() :] if declared else text
    first = text.lstrip().partition("\n")[0]
    # Spreadsheets write semicolons where the decimal mark is a comma.
    delimiter = declared[1] if declared else max(",;\t", key=first.count)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    # A completion may begin with a space, so those after separators go only if the header has them too.
    spaced = f"{delimiter} " in first
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    while True:
        where = f"{path}, line {reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise InputError(f"{where} is not valid CSV: {error}.") from None
        if cells is None:
            return
        if any(map(str.strip, cells)):
            yield where, cells


def _column(cell: str) -> str:
    """A column that we read may have capitals. Others go to a reward function as they are spelled."""
    name = cell.strip()
    return name.lower() if name.lower() in (*_TEXTS, *_STRUCTURES) else name


def _cell(column: str, text: str, where: str) -> Any:
    if column not in _STRUCTURES and not (column in _TEXTS and _CONVERSATION.match(text)):
        return text
    try:
        return json.loads(text) if text else None
    except (ValueError, RecursionError) as error:
        advice = " pandas writes Python's notation: apply `json.dumps` to the column first." * ("{'" in text)
        raise InputError(f"{where}: `{column}` is not valid JSON: {error}.{advice}") from None
