"""The rows of a data set or a file, each with the place that an error names."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from quantization.text import local_path, read_text
from tpu_models.text_files import Placed, csv_rows, json_values
from weight_mapping.errors import InputError

MAX_BYTES = 2**30

Row = dict[str, Any]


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
    return json_values(read_text(path, MAX_BYTES), path)


def _from_csv(path: Any) -> Placed:
    return csv_rows(read_text(path, MAX_BYTES), path)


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
