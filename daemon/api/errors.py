"""Failures, in the shape that each dialect's clients parse."""

import logging
from typing import Any, NamedTuple

from aiohttp import web
from aiohttp.typedefs import Handler

from ...protocol.errors import Fault, RequestError
from ..config.file import ConfigError
from ..library import LibraryError, NotFound, Unsuitable
from .wire import data_event, json_line, json_response

log = logging.getLogger(__name__)


class _Shape(NamedTuple):
    status: int
    openai_type: str = "invalid_request_error"
    anthropic_type: str = "invalid_request_error"
    openai_code: str | None = None  # where it is not the fault's own name


_SHAPES = {
    Fault.INVALID_REQUEST: _Shape(400),
    Fault.CONTEXT_OVERFLOW: _Shape(400, openai_code="context_length_exceeded"),
    Fault.UNAUTHORIZED: _Shape(401, "authentication_error", "authentication_error", "invalid_api_key"),
    Fault.FORBIDDEN: _Shape(403, "permission_error", "permission_error"),
    Fault.NOT_FOUND: _Shape(404, anthropic_type="not_found_error"),
    Fault.UNKNOWN_MODEL: _Shape(404, anthropic_type="not_found_error", openai_code="model_not_found"),
    Fault.TOO_LARGE: _Shape(413, anthropic_type="request_too_large"),
    Fault.QUEUE_FULL: _Shape(429, "rate_limit_error", "rate_limit_error", "rate_limit_exceeded"),
    Fault.INTERNAL: _Shape(500, "server_error", "api_error"),
    Fault.UNAVAILABLE: _Shape(503, "server_error", "overloaded_error"),
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "5"}}


def openai_error(error: RequestError) -> dict[str, Any]:
    shape = _SHAPES[error.fault]
    code = shape.openai_code or error.fault.value
    return {"error": {"message": error.message, "type": shape.openai_type, "param": None, "code": code}}


def openai_error_event(error: RequestError) -> bytes:
    return data_event(openai_error(error))


def anthropic_error(error: RequestError) -> dict[str, Any]:
    return {"type": "error", "error": {"type": _SHAPES[error.fault].anthropic_type, "message": error.message}}


def ollama_error_line(error: RequestError) -> bytes:
    return json_line({"error": error.message})


def as_request_error(error: Exception) -> RequestError:
    """What the client is told. A bug is logged, and its details stay in the log."""
    match error:
        case RequestError():
            return error
        case Unsuitable():
            return RequestError(f'{error}. To download it anyway, send "force": true')
        case NotFound():
            return RequestError(str(error), Fault.UNKNOWN_MODEL)
        case LibraryError() | ConfigError():
            return RequestError(str(error))
    log.error("a request failed unexpectedly", exc_info=error)
    return RequestError("internal error: the daemon's log has the details", Fault.INTERNAL)


@web.middleware
async def error_middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPError as refusal:
        fault = Fault.NOT_FOUND if refusal.status == 404 else Fault.INVALID_REQUEST
        error = RequestError(f"{refusal.reason}: {request.method} {request.rel_url.raw_path}", fault)
        status = refusal.status
        headers = {"Allow": refusal.headers["Allow"]} if "Allow" in refusal.headers else None
    except Exception as failure:
        error = as_request_error(failure)
        status = _SHAPES[error.fault].status
        headers = _HEADERS.get(status)
    # A message may quote a path or a header, whose stray bytes arrive as lone surrogates.
    error.message = error.message.encode(errors="replace").decode()
    if request.path.removeprefix("/v1").startswith("/messages"):
        body = anthropic_error(error)
    else:
        body = {"error": error.message} if request.path.startswith("/api/") else openai_error(error)
    return json_response(body, status=status, headers=headers)
