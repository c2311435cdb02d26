"""Failures, in the shape that each dialect's clients parse."""

import logging
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from ...protocol.errors import Fault, RequestError
from .wire import json_response

log = logging.getLogger(__name__)

_STATUS = {
    Fault.INVALID_REQUEST: 400,
    Fault.CONTEXT_OVERFLOW: 400,
    Fault.UNAUTHORIZED: 401,
    Fault.FORBIDDEN: 403,
    Fault.NOT_FOUND: 404,
    Fault.UNKNOWN_MODEL: 404,
    Fault.TOO_LARGE: 413,
    Fault.QUEUE_FULL: 429,
    Fault.INTERNAL: 500,
    Fault.UNAVAILABLE: 503,
}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "5"},
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_OPENAI_TYPES = _TYPES | {500: "server_error", 503: "server_error"}
_ANTHROPIC_TYPES = _TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
_OPENAI_CODES = {
    Fault.CONTEXT_OVERFLOW: "context_length_exceeded",
    Fault.UNAUTHORIZED: "invalid_api_key",
    Fault.UNKNOWN_MODEL: "model_not_found",
    Fault.QUEUE_FULL: "rate_limit_exceeded",
}


def openai_error(error: RequestError) -> dict[str, Any]:
    kind = _OPENAI_TYPES.get(_STATUS[error.fault], "invalid_request_error")
    code = _OPENAI_CODES.get(error.fault, error.fault.value)
    return {"error": {"message": error.message, "type": kind, "param": None, "code": code}}


def anthropic_error(error: RequestError) -> dict[str, Any]:
    kind = _ANTHROPIC_TYPES.get(_STATUS[error.fault], "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": error.message}}


def ollama_error(error: RequestError) -> dict[str, Any]:
    return {"error": error.message}


def error_body(path: str, error: RequestError) -> dict[str, Any]:
    if path.removeprefix("/v1").startswith("/messages"):
        return anthropic_error(error)
    if path.startswith("/api/"):
        return ollama_error(error)
    return openai_error(error)


def as_request_error(error: Exception) -> RequestError:
    """What the client is told. A bug is logged, and its details stay in the log."""
    if isinstance(error, RequestError):
        return error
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
    except web.HTTPException:
        raise  # a redirect
    except Exception as failure:
        error = as_request_error(failure)
        status = _STATUS[error.fault]
        headers = _HEADERS.get(status)
    # A message may quote a path or a header, whose stray bytes arrive as lone surrogates.
    error.message = error.message.encode(errors="replace").decode()
    return json_response(error_body(request.path, error), status=status, headers=headers)
