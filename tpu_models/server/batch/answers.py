"""A line of the output."""

import json
import uuid
from typing import Any, NamedTuple

from tpu_models.server.batch.requests import Request
from tpu_models.server.encoding import to_json


class Answer(NamedTuple):
    text: str
    """One line of ASCII."""
    error: str | None

    @classmethod
    def of_fault(cls, request: Request) -> "Answer":
        assert request.fault is not None
        return cls._of(request, "null", *request.fault)

    @classmethod
    def of_response(cls, request: Request, status: int, body: str) -> "Answer":
        """The body is JSON already, and may be large."""
        response = f'{{"status_code":{status},"request_id":"req_{uuid.uuid4().hex}","body":{body}}}'
        if status == 200:
            return cls._of(request, response, None, None)
        error = json.loads(body)["error"]
        return cls._of(request, response, error.get("code") or error["type"], error["message"])

    @classmethod
    def _of(cls, request: Request, response: str, code: str | None, message: str | None) -> "Answer":
        error: Any = code and {"code": code, "message": message, "line": request.line}
        head = f'"id":"{request.id}","custom_id":{to_json(request.custom_id)}'
        text = f'{{{head},"response":{response},"error":{to_json(error)}}}\n'
        return cls(text, error and f"line {request.line}: {message}")
