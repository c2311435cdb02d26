"""Who may change which models there are, and read other clients' prompts.

An API key lets a caller use the models. These rights go, by default, only to a caller that sits at this
machine: a proxy or a tunnel also connects from loopback, and a browser does so for any page that it shows.
Reading prompts and naming a path reach the private data of the user who runs the server, so they also take
the key in that user's home folder.
"""

import hmac
from contextlib import suppress
from urllib.parse import urlsplit

from aiohttp import HttpVersion11, web

from ...protocol.errors import Fault, RequestError
from ..catalog.live import LIVE_CONFIG
from ..config.network import is_loopback
from ..home import OWNER_KEY_HEADER

_PROXY_HEADERS = (
    *("forwarded", "via", "x-forwarded-", "x-original-", "x-real-ip", "x-client-ip", "true-client-ip"),
    *("cf-", "tailscale-"),
)


def require_owner(request: web.Request, refusal: str) -> None:
    if reason := why_not_owner(request):
        raise RequestError(f"{refusal}: {reason}", Fault.FORBIDDEN)


def require_owner_key(request: web.Request, refusal: str) -> None:
    reason = _why_not_local(request)
    if reason or not _has_owner_key(request):
        reason = reason or "only the user who runs the server may, with the mlxd command"
        raise RequestError(f"{refusal}: {reason}", Fault.FORBIDDEN)


def why_not_owner(request: web.Request) -> str | None:
    allowed = request.app[LIVE_CONFIG].config.manage_models
    if allowed == "nobody":
        return 'config.toml sets manage_models = "nobody"'
    if _is_other_page(request):
        return "another web page sent the request"
    reason = None if allowed == "anyone" else _why_not_local(request)
    return reason and f"{reason}. Use the mlxd command on the server's machine, or see manage_models"


def _has_owner_key(request: web.Request) -> bool:
    offered = request.headers.get(OWNER_KEY_HEADER, "").encode(errors="replace")
    with suppress(OSError):
        key = request.app[LIVE_CONFIG].home.owner_key.read_bytes()
        return bool(key) and hmac.compare_digest(offered, key)
    return False


def _why_not_local(request: web.Request) -> str | None:
    if _is_other_page(request):
        return "another web page sent the request"
    address, port, *_ = request.get_extra_info("sockname") or ("", 0)
    if not request.remote or not (is_loopback(request.remote) or request.remote == address):
        return "the request comes from another machine"
    # A proxy that adds no header still shows: by the address that its client asked for or, as with nginx's
    # defaults, by speaking HTTP/1.0.
    direct = False
    with suppress(ValueError):
        host = urlsplit(f"//{request.headers.get('Host', '')}")
        name = host.hostname or ""
        direct = (is_loopback(name) or name in (address, "0.0.0.0")) and (host.port or 80) == port
    marked = any(header.lower().startswith(_PROXY_HEADERS) for header in request.headers)
    if marked or not direct or request.version < HttpVersion11:
        return "a proxy or a tunnel forwarded the request"
    return None


def _is_other_page(request: web.Request) -> bool:
    origin, host = request.headers.get("Origin"), request.headers.get("Host", "")
    if origin is not None and origin.lower() not in (f"http://{host}".lower(), f"https://{host}".lower()):
        return True
    return request.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin")
