"""JSON for replies. A large one is written piece by piece, as its client reads it."""

import json
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from typing import Any

from starlette.responses import Response, StreamingResponse

_CHUNK_CHARACTERS = 2**16

# ASCII, because some clients split a stream's lines at U+2028 and U+0085 too.
to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(value), status, headers, "application/json")


def event_stream(events: AsyncIterator[str]) -> Response:
    unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(events, headers=unbuffered, media_type="text/event-stream")


def named_event(value: Mapping[str, Any]) -> str:
    return f"event: {value['type']}\ndata: {to_json(value)}\n\n"


def json_pieces(value: Any) -> Iterator[str]:
    """Like `to_json`, but an iterator within `value` is a list whose items are made one at a time."""
    try:
        whole = to_json(value)
    except TypeError:  # The encoder has met an iterator.
        whole = None
    if whole is not None:
        yield whole
    elif isinstance(value, dict):
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' if index else '{'}{to_json(key)}:"
            yield from json_pieces(item)
        yield "}"
    else:
        yield "["
        for index, item in enumerate(value):
            yield "," if index else ""
            yield from json_pieces(item)
        yield "]"


def in_chunks(pieces: Iterable[str]) -> Iterator[str]:
    """Pieces joined to a size that is worth a write."""
    chunk: list[str] = []
    size = 0
    for piece in pieces:
        chunk.append(piece)
        size += len(piece)
        if size >= _CHUNK_CHARACTERS:
            yield "".join(chunk)
            chunk.clear()
            size = 0
    yield "".join(chunk)
