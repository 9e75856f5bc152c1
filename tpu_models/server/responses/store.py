"""Responses kept in memory, for a while and up to a size. The least recently used leave first."""

import json
import threading
import uuid
from collections.abc import Sequence
from typing import NamedTuple

from cachetools import TTLCache

from tpu_models.server.encoding import to_json
from tpu_models.server.errors import ApiError
from tpu_models.server.parsing import Object

_OVERHEAD = 256
"""Bytes that Python takes for an entry or an item, beside its text."""


class _Entry(NamedTuple):
    """As JSON, whose size is known. Each entry has its whole conversation, so it outlives earlier ones."""

    response: str
    inputs: str
    outputs: dict[str, str]

    def size(self) -> int:
        texts = [self.response, self.inputs, *self.outputs.values()]
        return sum(len(text) + _OVERHEAD for text in texts)


class Store:
    """Any thread may call it."""

    def __init__(self, max_bytes: int, seconds: float, max_read_bytes: int, tag: str = "") -> None:
        self._tag = tag
        self._entries = TTLCache[str, _Entry](max_bytes, seconds, getsizeof=_Entry.size)
        self._max_read_bytes = max_read_bytes
        self._lock = threading.Lock()

    def new_key(self) -> str:
        """What the ids of a response and of its items are made from."""
        return self._tag + uuid.uuid4().hex[len(self._tag) :]

    def put(self, response: Object, inputs: list[Object]) -> bool:
        """False if it is larger than the whole store."""
        outputs = {item["id"]: to_json(item) for item in response["output"]}
        entry = _Entry(to_json(response), to_json(inputs), outputs)
        with self._lock:
            if fits := entry.size() <= self._entries.maxsize:
                self._entries[response["id"]] = entry
        return fits

    def response(self, id: str) -> str:
        return self._entry(id).response

    def delete(self, id: str) -> None:
        with self._lock:
            if self._entries.pop(id, None) is None:
                raise _not_found(id, None)

    def conversation(self, id: str) -> list[Object]:
        """A response's input and output."""
        entry = self._entry(id, "previous_response_id")
        self._check_size(len(entry.inputs))
        return [*json.loads(entry.inputs), *map(json.loads, entry.outputs.values())]

    def items(self, ids: Sequence[str]) -> list[Object]:
        """Output items, whose ids hold that of their response."""
        texts = []
        for id in ids:
            with self._lock:
                entry = self._entries.get("resp_" + id.partition("_")[2].partition("_")[0])
            if entry is None or id not in entry.outputs:
                raise _not_found(id, "input")
            texts.append(entry.outputs[id])
        self._check_size(sum(map(len, texts)))
        return list(map(json.loads, texts))

    def _entry(self, id: str, param: str | None = None) -> _Entry:
        with self._lock:
            if (entry := self._entries.get(id)) is None:
                raise _not_found(id, param)
        return entry

    def _check_size(self, size: int) -> None:
        if size > self._max_read_bytes:
            limit = f"{self._max_read_bytes:,} bytes"
            raise ApiError(f"The stored items are past the limit of {limit}. See --max-body-size.", 413)


def _not_found(id: str, param: str | None) -> ApiError:
    message = f"{id!r:.80} was not found. It may have expired, or have been made with `store: false`."
    code = "previous_response_not_found" if param == "previous_response_id" else "not_found"
    return ApiError(message, 404, param=param, code=code)
