"""Who may call: the Host and Origin checks that keep web pages out, and the API keys."""

import hmac
import socket
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler

from ...protocol.errors import Fault, RequestError
from ..catalog.live import LIVE_CONFIG
from ..config.network import as_address, is_loopback
from ..config.schema import Config

_CONTAINER_HOSTS = ("host.docker.internal", "host.containers.internal", "host.lima.internal")
_MACHINE = socket.gethostname().lower()
_MACHINE_NAMES = (_MACHINE, _MACHINE.partition(".")[0], _MACHINE.partition(".")[0] + ".local")
# No web site can have an origin with one of these. Browser extensions are left out: they must be allowed.
_APP_SCHEMES = ("app", "capacitor", "file", "tauri", "vscode-file", "vscode-webview")


@web.middleware
async def guard_middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
    config = request.app[LIVE_CONFIG].config
    host, origin = request.headers.get("Host"), request.headers.get("Origin")
    if host is not None and not host_allowed(host, config):
        raise RequestError(f"the Host {host[:100]!r} is not allowed: see allowed_hosts", Fault.FORBIDDEN)
    if origin is not None:
        if not origin_allowed(origin, host, config):
            message = f"the Origin {origin[:100]!r} is not allowed: see allowed_origins"
            raise RequestError(message, Fault.FORBIDDEN)
        if request.method == "OPTIONS":
            return _preflight(request)
    if not _is_public(request) and not has_key(request):
        message = "a valid API key is required, as `Authorization: Bearer KEY` or `x-api-key: KEY`"
        raise RequestError(message, Fault.UNAUTHORIZED)
    if request.client_max_size != config.max_body:  # the limit was reloaded
        request = request.clone(client_max_size=config.max_body)
    return await handler(request)


async def add_cors_headers(request: web.Request, response: web.StreamResponse) -> None:
    origin = request.headers.get("Origin")
    if origin and origin_allowed(origin, request.headers.get("Host"), request.app[LIVE_CONFIG].config):
        response.headers["Access-Control-Allow-Origin"] = origin
        response.headers["Access-Control-Expose-Headers"] = "Retry-After, X-Request-Id"
        response.headers.add("Vary", "Origin")


def has_key(request: web.Request) -> bool:
    """True also where none is needed."""
    keys = request.app[LIVE_CONFIG].config.api_keys
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    offered = (token.strip() if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
    return not keys or any(
        text.isascii() and hmac.compare_digest(text, key) for text in offered for key in keys
    )


def host_allowed(header: str, config: Config) -> bool:
    """Stops a page that has pointed its own domain at this machine. It cannot do that with a bare address."""
    name = _split(f"//{header}")[1].removesuffix(".")
    if _is_local(name):
        return True
    if not is_loopback(config.host) and (as_address(name) or name in (*_MACHINE_NAMES, config.host.lower())):
        return True
    return any(fnmatchcase(name, pattern) for pattern in config.allowed_hosts)


def origin_allowed(header: str, host: str | None, config: Config) -> bool:
    origin = header.lower()
    if not (origin.isascii() and origin.isprintable()):
        return False
    scheme, name = _split(origin)
    if scheme in _APP_SCHEMES:
        return True
    is_own_page = host is not None and origin == f"{scheme}://{host.lower()}" and host_allowed(host, config)
    if scheme in ("http", "https") and (_is_local(name) or is_own_page):
        return True
    return any(origin == allowed or fnmatchcase(origin, allowed) for allowed in config.allowed_origins)


def _is_local(name: str) -> bool:
    return is_loopback(name) or name in _CONTAINER_HOSTS or name == "0.0.0.0"


def _split(url: str) -> tuple[str, str]:
    try:
        parts = urlsplit(url)
    except ValueError:
        return "", ""
    return parts.scheme, "" if "@" in parts.netloc else parts.hostname or ""


def _is_public(request: web.Request) -> bool:
    """Judged by the route that matched, so no spelling of a path can pass for a public one."""
    resource = request.match_info.route.resource
    if resource is None or request.method not in ("GET", "HEAD"):
        return False
    return resource.canonical in ("/", "/health") or resource.canonical.startswith("/static/")


def _preflight(request: web.Request) -> web.Response:
    asked = request.headers.get("Access-Control-Request-Headers", "")
    headers = {
        "Access-Control-Allow-Methods": "GET, POST, DELETE",
        "Access-Control-Allow-Headers": asked if asked.isascii() else "",
        "Access-Control-Allow-Private-Network": "true",
        "Access-Control-Max-Age": "600",
    }
    return web.Response(status=204, headers=headers)
