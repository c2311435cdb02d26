import shutil
from contextlib import suppress
from urllib.parse import urljoin

import pytest
from playwright.sync_api import Error, expect, sync_playwright

from support.pacing import PACED, paused
from support.page import DESKTOP, KEY, ODD_NAME, unlock
from support.retrieval import encoder
from support.server import Server, keyed_config

_BROWSERS = (
    *("chromium", "chromium-browser", "google-chrome", "google-chrome-stable"),
    "/Applications/Chromium.app/Contents/MacOS/Chromium",
    "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
)
_FLAGS = [
    *("--no-sandbox", "--disable-gpu", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    "--use-fake-device-for-media-stream",  # a microphone that beeps
]

expect.set_options(timeout=60_000)


# Playwright keeps an event loop running on this thread, so it must stop before other packages' tests start.
@pytest.fixture(scope="package")
def tab():
    """Every test uses this one, since a new tab costs Chromium a second of processor time."""
    with sync_playwright() as playwright:
        browser = _launch(playwright)
        if browser is None:
            pytest.skip("neither Chromium nor Chrome is installed and able to start")
        context = browser.new_context(reduced_motion="reduce")
        context.set_default_timeout(60_000)
        yield context.new_page()


def _launch(playwright):
    for program in filter(None, map(shutil.which, _BROWSERS)):
        with suppress(Error):  # Ubuntu's package is a stub that needs a snap
            return playwright.chromium.launch(executable_path=program, args=_FLAGS, timeout=60_000)
    return None


@pytest.fixture
def visit(tab):
    """Opens a server's page. A script error, a breach of its policy or an outside fetch fails the test."""
    addresses, faults = [], []
    listeners = {
        "pageerror": lambda error: faults.append(error),
        "console": lambda line: "Content Security Policy" in line.text and faults.append(line.text),
        "request": lambda sent: sent.url.startswith(tuple(addresses)) or faults.append(sent.url),
    }

    def visit(server, viewport=DESKTOP, headers=None):
        addresses.append(f"{server.url}/")
        tab.set_viewport_size(viewport)
        tab.set_extra_http_headers(headers or {})
        tab.goto(server.url)
        return tab

    for event, listener in listeners.items():
        tab.on(event, listener)
    yield visit
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    _reset(tab)
    assert not faults


def _reset(tab):
    tab.context.set_offline(False)
    if tab.url.startswith("http"):
        # Storage is cleared from an empty page of the same origin, or a late save would fill it again.
        empty = urljoin(tab.url, "/empty")
        tab.route(empty, lambda route: route.fulfill(body="", content_type="text/html"))
        tab.goto(empty)
        tab.evaluate("sessionStorage.clear()")
        tab.evaluate("new Promise((done) => (indexedDB.deleteDatabase('mlxd').onsuccess = () => done()))")
    tab.unroute_all(behavior="ignoreErrors")
    tab.goto("about:blank")
    tab.mouse.move(0, 0)
    tab.emulate_media(color_scheme="light")
    tab.context.clear_permissions()


@pytest.fixture(scope="package")
def server(tmp_path_factory, echo_folders):
    root = tmp_path_factory.mktemp("page")
    models = {"echo": echo_folders["qwen3"], ODD_NAME: encoder(root / "embedder")}
    config = 'hang_timeout = "1h"\n' + keyed_config(KEY, models)  # tests hold its worker
    with Server(root, config=config, env=PACED, api_key=KEY) as server:
        yield server


@pytest.fixture
def slow_model(server):
    """An endless reply then takes minutes to fill its context, on any machine."""
    with paused(server, after="Delta", seconds=0.01):
        yield


@pytest.fixture
def page(visit, server):
    page = unlock(visit(server))
    expect(page.locator("#models")).to_contain_text("echo")
    return page
