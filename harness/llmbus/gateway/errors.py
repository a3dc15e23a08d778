"""The gateway's HTTP errors, in OpenAI's format or in Anthropic's, and its JSON encoding."""

import json
import logging
from collections.abc import Callable
from typing import Any

import msgspec
from starlette.responses import Response

from llmbus.client import BusError, LlmbusError, NoWorkerError, RequestError
from llmbus.protocol import ErrorCode
from llmbus.protocol.errors import overflow_counts
from llmbus.protocol.values import on_one_line

log = logging.getLogger(__name__)

_STATUS_AND_CODE: dict[ErrorCode, tuple[int, str]] = {
    "bad_request": (400, "bad_request"),
    "too_large": (413, "too_large"),
    "context_overflow": (400, "context_length_exceeded"),
    "unsupported": (400, "unsupported"),
    "overloaded": (429, "overloaded"),
    "timeout": (504, "timeout"),
    "internal": (500, "internal"),
}
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    504: "timeout_error",
}


class ApiError(LlmbusError):
    """An error with an HTTP status. `param` names the request's field that caused it."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    @property
    def body(self) -> dict[str, Any]:
        default = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _OPENAI_TYPES.get(self.status, default)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    @property
    def anthropic_body(self) -> dict[str, Any]:
        default = "api_error" if self.status >= 500 else "invalid_request_error"
        kind, message = _ANTHROPIC_TYPES.get(self.status, default), str(self)
        # Anthropic's clients look for these words and numbers, and then shorten the conversation.
        if self.code == "context_length_exceeded":
            if counts := overflow_counts(message):
                message = f"{counts[0]} tokens > {counts[1] - 1} maximum"
            message = f"prompt is too long: {message}"
        error: dict[str, Any] = {"type": kind, "message": message}
        if self.param == "thread":  # On this code, Anthropic's clients send the whole conversation.
            error["details"] = {"error_code": "thread_unsupported_request"}
        return {"type": "error", "error": error}

    def response(self, path: str) -> Response:
        response = json_response(error_formatter(path)(self), self.status)
        if self.status in (429, 503):
            response.headers["retry-after"] = "1"
        elif self.status == 401:
            response.headers["www-authenticate"] = "Bearer"
        elif self.status >= 500:  # OpenAI's clients would otherwise have it generated twice more.
            response.headers["x-should-retry"] = "false"
        return response


def error_formatter(path: str) -> Callable[[ApiError], dict[str, Any]]:
    """Returns the function that writes an error's body for the API at this path."""
    is_anthropic = path.startswith("/v1/messages")
    return lambda error: error.anthropic_body if is_anthropic else error.body


def as_api_error(error: LlmbusError) -> ApiError:
    """Maps an error of the queue's client to an HTTP status and a message for the caller."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RequestError):
        return ApiError(*_STATUS_AND_CODE[error.code], error.message)
    # These messages leave out Redis's address, which the caller has no business knowing.
    if isinstance(error, NoWorkerError):
        return ApiError(503, "no_worker", "no worker serves this model at the moment")
    if isinstance(error, BusError):
        log.warning("%s", error)
    return ApiError(503, "bus_unavailable", "the gateway cannot use Redis; its log says why")


def bad_request(message: str, param: str | None = None) -> ApiError:
    return ApiError(400, "bad_request", message, param)


def unsupported(message: str, param: str | None = None) -> ApiError:
    return ApiError(400, "unsupported", message, param)


def internal() -> ApiError:
    return ApiError(500, "internal", "the gateway failed; see its log")


def json_response(value: object, status: int = 200) -> Response:
    return Response(encode(value), status, media_type="application/json")


def encode(value: object) -> bytes:
    try:
        data = msgspec.json.encode(value)
    except UnicodeEncodeError:  # A caller's JSON can hold half of a surrogate pair.
        text = json.dumps(value, ensure_ascii=False, default=msgspec.to_builtins)
        data = text.encode(errors="replace")
    return on_one_line(data)
