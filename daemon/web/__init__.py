"""What the daemon shows of itself: the page at `/` and Prometheus's `/metrics`."""

from aiohttp import web


async def _page(request: web.Request) -> web.Response:
    return web.Response(text="mlxd is running")


def add_routes(app: web.Application) -> None:
    app.router.add_get("/", _page)
