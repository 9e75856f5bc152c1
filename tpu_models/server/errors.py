"""Errors in OpenAI's shape, or in Anthropic's on its routes."""

from collections.abc import Mapping

from starlette.exceptions import HTTPException
from starlette.responses import Response

from tpu_models.server.encoding import json_response
from weight_mapping.errors import Error

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 408: "timeout_error", 503: "overloaded_error"}


class ApiError(Error):
    def __init__(
        self,
        message: str,
        status: int = 400,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        """What a client is told. The library's own errors are mistakes in the input; others stay private."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, HTTPException):
            return cls(f"{error.detail}.", error.status_code, headers=error.headers)
        if isinstance(error, Error):
            too_long = str(error).startswith("The prompt is too long")
            return cls(str(error), code="context_length_exceeded" if too_long else None)
        if isinstance(error, RecursionError):  # Chat templates walk through schemas.
            return cls("The request is nested too deeply.")
        return cls("The server failed on this request. Its log has the cause.", 500)

    @property
    def anthropic_body(self) -> dict[str, object]:
        kind = _ANTHROPIC_TYPES.get(
            self.status, "invalid_request_error" if self.status < 500 else "api_error"
        )
        return {"type": "error", "error": {"type": kind, "message": str(self)}}

    def response(self, path: str) -> Response:
        body = self.anthropic_body if path.startswith("/v1/messages") else self.body
        return json_response(body, self.status, self.headers)
