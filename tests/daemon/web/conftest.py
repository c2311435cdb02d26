import shutil
from contextlib import suppress

import pytest
from playwright.sync_api import Error, expect, sync_playwright

from support.page import KEY, ODD_NAME, unlock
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
]

expect.set_options(timeout=60_000)


# Playwright keeps an event loop running on this thread, so it must stop before other modules' tests start.
@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield _launch(playwright) or pytest.skip("neither Chromium nor Chrome is installed and able to start")


def _launch(playwright):
    for program in filter(None, map(shutil.which, _BROWSERS)):
        with suppress(Error):  # Ubuntu's package is a stub that needs a snap
            return playwright.chromium.launch(executable_path=program, args=_FLAGS, timeout=60_000)
    return None


@pytest.fixture
def visit(browser):
    """Opens a server's page. A script error, a breach of its policy or an outside fetch fails the test."""
    pages, faults = [], []

    def visit(server, **options):
        page = browser.new_page(**options)
        pages.append(page)
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda sent: sent.url.startswith(f"{server.url}/") or faults.append(sent.url))
        page.goto(server.url)
        return page

    yield visit
    for page in pages:
        page.close()
    assert not faults


@pytest.fixture(scope="session")
def server(tmp_path_factory, echo_folders):
    root = tmp_path_factory.mktemp("page")
    models = {"echo": echo_folders["qwen3"], ODD_NAME: encoder(root / "embedder")}
    with Server(root, config=keyed_config(KEY, models), api_key=KEY) as server:
        yield server


@pytest.fixture
def page(visit, server):
    page = unlock(visit(server))
    expect(page.locator("#models")).to_contain_text("echo")
    return page
