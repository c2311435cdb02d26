"""What the daemon shows of itself: the page at `/`, and Prometheus's `/metrics`."""

from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from ..metrics import Metrics
from ..pool import POOL

_STATIC = Path(__file__).parent / "static"
_CONTENT_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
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


def add_routes(app: web.Application) -> None:
    for file in _STATIC.iterdir():
        if file.suffix in _CONTENT_TYPES:
            app.router.add_get("/" if file.name == "index.html" else f"/static/{file.name}", _serve(file))
    app.router.add_get("/metrics", Metrics(app[POOL]).scrape)
