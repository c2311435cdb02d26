"""The HTTP application: middlewares, outermost first, and every route."""

from aiohttp import web
from aiohttp.typedefs import Handler

from .api.errors import error_middleware
from .api.guards import add_cors_headers, guard_middleware
from .api.library import BUSY
from .api.openapi import openapi
from .api.removal import REMOVALS
from .api.responses.store import STORE, ResponseStore
from .api.routes import ROUTES
from .catalog.live import LIVE_CONFIG, LiveConfig
from .pool import POOL, Pool
from .web import add_routes as add_page_routes

_MODEL_LISTS = ("/v1/models", "/models", "/api/tags")
_MONITORING = ("/health", "/metrics")  # polled for ever, so they must let the disks sleep


def build_app(live: LiveConfig, pool: Pool) -> web.Application:
    app = web.Application(
        middlewares=[error_middleware, guard_middleware, _models_middleware],
        client_max_size=live.config.max_body,
    )
    app[LIVE_CONFIG], app[POOL] = live, pool
    app[STORE], app[BUSY], app[REMOVALS] = ResponseStore(), set(), {}
    app.on_response_prepare.append(add_cors_headers)
    for route in ROUTES:
        # Base URLs are often given without /v1, since llama.cpp's server needs none.
        for path in {route.path, route.path.removeprefix("/v1")}:
            app.add_routes([web.route(route.method, path, route.handle)])
    app.router.add_get("/openapi.json", openapi)
    add_page_routes(app)
    return app


@web.middleware
async def _models_middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Starts a scan for new models. Clients take a list of models to mean "ready", so only that one waits."""
    if request.path.startswith(_MODEL_LISTS):
        await request.app[LIVE_CONFIG].look_for_models()
        await request.app[POOL].wait_until_started()
    elif request.path not in _MONITORING:
        request.app[LIVE_CONFIG].scan_if_stale()
    return await handler(request)
