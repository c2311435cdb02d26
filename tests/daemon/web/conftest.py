import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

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
    program = next(filter(None, map(shutil.which, _BROWSERS)), None)
    if program is None:
        pytest.skip("neither Chromium nor Chrome is installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_FLAGS)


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
