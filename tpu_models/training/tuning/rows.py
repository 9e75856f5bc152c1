"""The rows of a data set or a file, each with the place that an error names."""

import csv
import io
import json
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from quantization.text import local_path, read_text
from weight_mapping.errors import InputError

MAX_BYTES = 2**30
_LISTS = ("messages", "input_ids", "labels", "completion_mask", "tools", "chat_template_kwargs")
_TEXTS = ("text", "prompt", "completion", "chosen", "rejected")

Row = dict[str, Any]
Placed = Iterator[tuple[str, Any]]


def read_rows(data: Any, name: str) -> Iterator[tuple[str, Row]]:
    """`name` is the argument that held the data."""
    is_file = isinstance(data, str | os.PathLike)
    where = None
    for where, row in _from_file(data) if is_file else _from_sequence(data, name):
        if not isinstance(row, Mapping):
            raise InputError(f"{where} must be an object with named columns, not {row!r:.80}.")
        yield (
            where,
            {key: value.tolist() if hasattr(value, "tolist") else value for key, value in row.items()},
        )
    if where is None:
        raise InputError(f"{data if is_file else f'`{name}`'} has no rows.")


def _from_sequence(data: Any, name: str) -> Placed:
    if hasattr(data, "iloc"):  # Indexing a DataFrame gives its columns.
        data = data.to_dict("records")
    if isinstance(data, Mapping) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise InputError(
            f"`{name}` must be a file's path, a list of dicts, or one split of a data set that has a length, "
            f"not a {type(data).__name__}."
        )
    return ((f"{name}[{index}]", data[index]) for index in range(len(data)))


def _from_file(path: Any) -> Placed:
    reader = _READERS.get(local_path(path).suffix.lower())
    if reader is None:
        raise InputError(f"{path} is not a data file: its name must end in one of {', '.join(_READERS)}.")
    return reader(path)


def _from_json(path: Any) -> Placed:
    """A list, or objects one after another, however an editor has spread them over lines."""
    text = read_text(path, MAX_BYTES)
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


def _from_csv(path: Any) -> Placed:
    text = read_text(path, MAX_BYTES)
    # Spreadsheets write semicolons where the decimal mark is a comma.
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
    header: list[str] = []
    while True:
        where = f"{path}, line {reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise InputError(f"{where} is not valid CSV: {error}.") from None
        if cells is None:
            return
        if not any(cells):
            continue
        if not header:
            header = [cell.strip() for cell in cells]
            if repeated := [name for name in header if name and header.count(name) > 1]:
                raise InputError(f"{where} names the column `{repeated[0]}` twice.")
        elif any(cells[len(header) :]) or any(header[len(cells) :]):
            raise InputError(f"{where} has {len(cells)} cells, and the header has {len(header)}.")
        else:
            yield where, {name: _cell(name, x, where) for name, x in zip(header, cells, strict=False) if name}


def _cell(column: str, text: str, where: str) -> Any:
    """Lists and conversations stand in a cell as JSON."""
    is_conversation = column in _TEXTS and "".join(text[:80].split()).startswith(('[{"role"', '[{"content"'))
    if column not in _LISTS and not is_conversation:
        return text
    try:
        return json.loads(text) if text else None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where}: `{column}` is not valid JSON: {error}.") from None


def _from_parquet(path: Any) -> Placed:
    import pyarrow
    import pyarrow.parquet

    try:
        with local_path(path).open("rb") as file:
            batches = pyarrow.parquet.ParquetFile(file).iter_batches()
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield f"{path}, row {number}", row
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}") from None


_READERS: dict[str, Callable[[Any], Placed]] = {
    ".jsonl": _from_json,
    ".ndjson": _from_json,
    ".json": _from_json,
    ".csv": _from_csv,
    ".tsv": _from_csv,
    ".parquet": _from_parquet,
}
