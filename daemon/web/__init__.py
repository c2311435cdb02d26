"""What the daemon shows of itself: the page at `/`, and Prometheus's `/metrics`."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import Field

from ..api.body import Body
from ..api.owner import why_not_owner
from ..api.removal import REMOVALS, removable_names
from ..api.route import Route
from ..api.wire import json_response
from ..catalog.live import LIVE_CONFIG
from ..library.fit import suggestions
from ..metrics import Metrics
from ..pool import POOL
from . import markdown

_STATIC = Path(__file__).parent / "static"
_CONTENT_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_MAX_MARKDOWN = 100_000  # characters at a time; the page shows more than this as plain text
# Opening a saved chat parses all its replies at once. They must not fill the threads that requests need.
_PARSER = ThreadPoolExecutor(1, "markdown")
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' data:",  # the images that the user attaches
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # no string can become markup, even by mistake
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def _serve(file: Path) -> Handler:
    body = file.read_bytes()  # now, so that an upgrade on disk cannot put a new page on an old daemon

    async def handler(request: web.Request) -> web.Response:
        return web.Response(
            body=body, content_type=_CONTENT_TYPES[file.suffix], charset="utf-8", headers=_HEADERS
        )

    return handler


class MarkdownRequest(Body):
    text: str = Field(max_length=_MAX_MARKDOWN)


async def _parse_markdown(request: web.Request, body: MarkdownRequest) -> object:
    return await asyncio.wrap_future(_PARSER.submit(markdown.parse, body.text))


async def _library(request: web.Request) -> web.Response:
    """What the page shows beside the status. It is asked for as often, since the config may change."""
    fitting = [model._asdict() for model in suggestions(request.app[POOL].status().memory_budget)]
    removals = request.app[REMOVALS].items()
    return json_response(
        {
            "removals": {
                name: {"waiting_for": each.waiting_for, "error": each.error} for name, each in removals
            },
            "removable": removable_names(request.app[LIVE_CONFIG]),
            "allowed": not why_not_owner(request),
            "suggestions": fitting,
        }
    )


def add_routes(app: web.Application) -> None:
    for file in _STATIC.iterdir():
        if file.suffix in _CONTENT_TYPES:
            app.router.add_get("/" if file.name == "index.html" else f"/static/{file.name}", _serve(file))
    parse = Route("POST", "/page/markdown", _parse_markdown, "Parse a reply")
    app.router.add_post(parse.path, parse.handle)
    app.router.add_get("/page/library", _library)
    app.router.add_get("/metrics", Metrics(app[POOL]).scrape)
