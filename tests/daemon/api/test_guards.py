import socket

import pytest

from mlxd.daemon.api import routes
from mlxd.daemon.api.guards import host_allowed, origin_allowed
from mlxd.daemon.config.schema import Config
from support.server import Server, wait_until

KEY = "sk-kept-out-of-logs"
CONFIG = f'api_keys = ["other", "{KEY}"]\nmax_body = "100kB"\nallowed_origins = ["https://*.example.org"]\n'
BEARER = {"Authorization": f"Bearer {KEY}"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("guards"), config=CONFIG) as server:
        yield server


@pytest.mark.parametrize(
    ("host", "on_loopback", "on_the_network"),
    [
        ("localhost:8080", True, True),
        ("[::1]:8080", True, True),
        ("host.docker.internal:8080", True, True),
        ("Proxy.example", True, True),
        ("192.0.2.7:8080", False, True),
        ("site.example", False, False),
        ("localhost.site.example", False, False),
        ("127.0.0.1.site.example", False, False),
        ("site.example@localhost", False, False),
        ("[", False, False),
    ],
)
def test_hosts(host, on_loopback, on_the_network):
    assert host_allowed(host, Config(allowed_hosts=["proxy.example"])) == on_loopback
    assert host_allowed(host, Config(allowed_hosts=["proxy.example"], host="0.0.0.0")) == on_the_network


@pytest.mark.parametrize(
    ("origin", "allowed"),
    [
        ("http://localhost:3000", True),
        ("http://tauri.localhost", True),
        ("app://obsidian.md", True),
        ("vscode-webview://abc", True),
        ("http://192.0.2.7:8080", True),  # the server's own page
        ("https://chat.example.org", True),
        ("http://192.0.2.8:8080", False),
        ("https://chat.example.org.site.example", False),
        ("http://localhost.site.example", False),
        ("chrome-extension://abc", False),
        ("null", False),
    ],
)
def test_origins(origin, allowed):
    config = Config(host="0.0.0.0", allowed_origins=["https://*.example.org/"])
    assert origin_allowed(origin, "192.0.2.7:8080", config) == allowed


def test_a_foreign_page_is_refused_even_with_the_key(server):
    for header in ({"Origin": "https://other.example"}, {"Host": "other.example"}):
        response = server.get("/v1/models", BEARER | header)
        assert response.status == 403
        assert "Access-Control-Allow-Origin" not in response.headers


def test_an_allowed_page_passes_preflight_and_can_read_errors(server):
    origin = {"Origin": "https://chat.example.org"}
    asking = origin | {"Access-Control-Request-Headers": "authorization"}
    preflight = server.request("OPTIONS", "/v1/chat/completions", None, asking)
    assert (preflight.status, preflight.headers["Access-Control-Allow-Headers"]) == (204, "authorization")
    refusal = server.get("/v1/models", origin)
    assert (refusal.status, refusal.headers["Access-Control-Allow-Origin"]) == (401, origin["Origin"])


def test_every_route_needs_the_key_but_health_and_the_page(server):
    calls = [(route.method, route.path.split("{")[0] + "x" * ("{" in route.path)) for route in routes.ROUTES]
    calls += [("GET", path) for path in ("/", "/metrics", "/openapi.json", "/unknown")]
    assert {path for method, path in calls if server.request(method, path).status != 401} == {"/", "/health"}
    assert server.get("/health").json() == {"status": "ok"}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (BEARER, 200),
        ({"x-api-key": KEY}, 200),
        ({"Authorization": "Bearer dummy", "x-api-key": KEY}, 200),
        ({"Authorization": f"Bearer {KEY}x"}, 401),
        ({"Authorization": "Bearer "}, 401),
        ({"x-api-key": "é"}, 401),
    ],
)
def test_keys(server, headers, status):
    assert server.get("/v1/models", headers).status == status


def test_a_large_body_is_refused_with_or_without_its_length(server):
    assert server.post("/v1/chat/completions", b" " * 100_001, BEARER).status == 413
    assert server.request("POST", "/v1/chat/completions", iter([b" " * 100_001]), BEARER).status == 413


def test_a_malformed_request_puts_no_key_in_the_log(server):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(f"GET / HTTP/1.1\r\nAuthorization: Bearer {KEY}\0\r\n\r\n".encode())
        assert b" 400 " in connection.recv(1000)
    assert KEY not in (server.home / "logs/mlxd.log").read_text() + server.output()


def test_a_saved_config_applies_and_a_bad_one_does_not(server):
    new = {"x-api-key": "new"}
    server.write_config(CONFIG.replace("other", "new").replace("100kB", "200kB"))
    wait_until(lambda: server.get("/v1/models", new).status == 200)
    assert server.post("/v1/chat/completions", b" " * 150_000, new).status == 400
    server.write_config("max_queue = -1")
    assert "max_queue" in server.post("/admin/reload", None, new).text
    assert "max_queue" in server.get("/admin/status", new).json()["config_error"]
    assert server.get("/v1/models").status == 401
    server.write_config(CONFIG)  # which may revoke the new key at any moment
    assert server.post("/admin/reload", None, BEARER).status == 200
