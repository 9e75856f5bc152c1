"""The input: one request in each line, read one at a time."""

import hashlib
import io
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from weight_mapping.errors import InputError
from weight_mapping.files import is_local

ID_PREFIX = "batch_req_v1_"
"""With the version of the hash that follows, by which a later run tells whether the request has changed."""
ROUTES = (
    *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings", "/v1/moderations"),
    *("/v1/messages", "/classify"),
)
_BUFFER_BYTES = 4 << 20
_log = logging.getLogger("tpu_models")


class Request(NamedTuple):
    id: str
    custom_id: str | None
    line: int
    url: str = ""
    body: str = ""
    fault: tuple[str, str] | None = None
    """The code and the message, if the line is no request that can be sent."""

    def refused(self, code: str, message: str) -> "Request":
        """Without a `custom_id`, only its place tells a line from others like it."""
        place = self.line if self.custom_id is None else None
        return Request(_id_of([self.id, code, place]), self.custom_id, self.line, fault=(code, message))


class Parser:
    def __init__(self, max_length: int, only_model: str | None) -> None:
        """`only_model` answers whatever model a request names."""
        self._max_length = max_length
        self._only_model = only_model
        self._warned = False

    def read(self, path: Path) -> Iterator[Request]:
        """Blank lines are skipped."""
        size = io.DEFAULT_BUFFER_SIZE if is_local(path) else _BUFFER_BYTES
        try:
            with io.BufferedReader(path.open("rb"), size) as file:  # type: ignore[type-var]
                text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), "surrogateescape")
                for number, line in enumerate(iter(lambda: text.readline(self._max_length + 1), ""), 1):
                    if len(line) > self._max_length and not line.endswith("\n"):
                        while (rest := text.readline(_BUFFER_BYTES)) and not rest.endswith("\n"):
                            pass
                        limit = f"The line is past the limit of {self._max_length:,} characters."
                        yield Request("", None, number).refused("too_large", f"{limit} See --max-body-size.")
                    elif stripped := line.removeprefix("\ufeff").strip():
                        yield self._parse(stripped, number)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
        except UnicodeDecodeError as error:
            raise InputError(f"{path} is not {error.encoding.upper()} text. Save it as UTF-8.") from None

    def _parse(self, line: str, number: int) -> Request:
        try:
            given = json.loads(line)
            request = Request(_id_of(given), None, number)
        except (ValueError, RecursionError) as error:
            message = f"The line is not one whole JSON value: {error}."
            return Request(_id_of(line), None, number).refused("invalid_json_line", message)
        if not isinstance(given, dict) or not isinstance(name := given.get("custom_id"), str) or not name:
            message = "The line must be an object with a `custom_id`, which is a string."
            return request.refused("missing_required_parameter", message)
        request = request._replace(custom_id=name)
        if fault := _fault(line, given):
            return request.refused(*fault)
        body = given["body"]
        if self._only_model and (model := body.pop("model", None)) not in (None, self._only_model):
            if not self._warned:
                _log.warning(f"Line {number} names the model {model!r:.80}. {self._only_model} answers all.")
            self._warned = True
        text = json.dumps(body, ensure_ascii=False, separators=(",", ":"))
        return request._replace(url=given["url"], body=text)


def _fault(line: str, given: dict[str, Any]) -> tuple[str, str] | None:
    try:
        line.encode()
    except UnicodeEncodeError:
        return "invalid_json_line", "The line is not UTF-8 text. Save the file as UTF-8."
    if given.get("method", "POST") != "POST":
        return "invalid_method", "`method` must be POST."
    if given.get("url") not in ROUTES:
        return "invalid_url", f"`url` must be one of {', '.join(ROUTES)}."
    if not isinstance(given.get("body"), dict):
        return "missing_required_parameter", "The line needs a `body`, which is an object."
    if given["body"].get("stream"):
        return "invalid_request", "A request in a batch cannot stream."
    return None


def _id_of(value: Any) -> str:
    return ID_PREFIX + hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
