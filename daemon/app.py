"""The HTTP application: middlewares, outermost first, and every route."""

from aiohttp import web
from aiohttp.typedefs import Handler

from .api import admin, routes
from .api.errors import error_middleware
from .api.guards import add_cors_headers, guard_middleware
from .config.live import LIVE_CONFIG, LiveConfig
from .pool import POOL, Pool
from .web import add_routes as add_page_routes

_MODEL_LISTS = ("/v1/models", "/api/tags")
_NEVER_DELAYED = ("/health", "/metrics")


def build_app(live: LiveConfig, pool: Pool) -> web.Application:
    app = web.Application(
        middlewares=[error_middleware, guard_middleware, _models_middleware],
        client_max_size=live.config.max_body,
    )
    app[LIVE_CONFIG], app[POOL] = live, pool
    app.on_response_prepare.append(add_cors_headers)
    app.add_routes(route.definition() for route in admin.ROUTES)
    routes.add_routes(app)
    add_page_routes(app)
    return app


@web.middleware
async def _models_middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Routes see the models that are on disk now. Clients take a list of models to mean "ready"."""
    if request.path not in _NEVER_DELAYED:
        await request.app[LIVE_CONFIG].look_for_models()
    if request.path.startswith(_MODEL_LISTS):
        await request.app[POOL].wait_until_started()
    return await handler(request)
