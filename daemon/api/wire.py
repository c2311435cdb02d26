"""JSON on its way out: whole, as server-sent events and as lines."""

import secrets
from collections.abc import Mapping
from typing import Any

import msgspec
from aiohttp import web

EVENT_STREAM = "text/event-stream"
JSON_LINES = "application/x-ndjson"

encode = msgspec.json.encode


def json_response(body: Any, *, status: int = 200, headers: Mapping[str, str] | None = None) -> web.Response:
    return web.Response(body=encode(body), status=status, headers=headers, content_type="application/json")


def data_event(data: Any) -> bytes:
    return b"data: %b\n\n" % encode(data)


def named_event(kind: str, **fields: Any) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), encode({"type": kind, **fields}))


def json_line(data: Any) -> bytes:
    return encode(data) + b"\n"


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


def success() -> web.Response:
    """Ollama's last word. One line of JSON is a valid reply whether or not the client asked for a stream."""
    return web.Response(body=json_line({"status": "success"}), content_type="application/json")
