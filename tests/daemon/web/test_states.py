"""The page cancels only what was chosen, and hides no failure and no change of state."""

import http.client
import json
import shutil
from contextlib import ExitStack, closing

import pytest
from playwright.sync_api import expect

from support.pacing import PACED, paused
from support.page import KEY, say, unlock
from support.server import Server, keyed_config, model_tables, wait_until


@pytest.fixture
def begin(scripter):
    """`begin(server)` starts an endless reply for another client, and gives its id."""

    def begin(server, model="echo"):
        connection = clients.enter_context(closing(http.client.HTTPConnection("127.0.0.1", server.port)))
        body = json.dumps({"model": model, "prompt": scripter().prompt("on and on"), "stream": True})
        connection.request("POST", "/v1/completions", body, {"Authorization": f"Bearer {KEY}"})
        return connection.getresponse().headers["X-Request-Id"]

    with ExitStack() as clients:
        yield begin


def running(server):
    return [request["id"] for request in server.status()["requests"]]


def cancel_button(page, request_id):
    return page.get_by_role("button", name=f"Cancel {request_id}")


def test_only_the_chosen_request_is_cancelled(page, server, slow_model, begin):
    page.set_viewport_size({"width": 1560, "height": 1200})  # no row wraps as its figures grow
    wait_until(lambda: not running(server))
    first, second, third, fourth, fifth = (begin(server) for _ in range(5))
    expect(cancel_button(page, fifth)).to_be_visible()
    cancel_button(page, first).dblclick(delay=150)
    expect(page.locator("#requests li", has_text=first)).to_contain_text("Ended")
    assert running(server) == [second, third, fourth, fifth]

    cancel_button(page, third).hover()
    place = cancel_button(page, third).bounding_box()
    server.post("/admin/cancel", {"id": second})
    expect(page.locator("#requests li", has_text=second)).to_contain_text("Ended")
    page.wait_for_timeout(3000)  # longer than an ended row stays when the pointer is elsewhere
    assert cancel_button(page, third).bounding_box() == place
    page.mouse.down()
    page.mouse.up()
    wait_until(lambda: running(server) == [fourth, fifth])

    # A finger cannot hold the rows still, so a button that has just moved lets a tap through.
    page.evaluate("""() => new MutationObserver(() => {
        const button = document.querySelector("#requests li:last-child button");
        window.reachable = getComputedStyle(button).pointerEvents !== "none";
    }).observe(document.getElementById("requests"), { childList: true })""")
    page.mouse.move(0, 0)
    expect(page.locator("#requests li")).to_have_count(2)
    assert page.evaluate("reachable") is False


@pytest.fixture
def five_models(server, tmp_path, echo_folders):
    """The shared server gets three more, of which the last has damaged weights."""
    before = (server.home / "config.toml").read_text()
    folders = {name: shutil.copytree(echo_folders["qwen3"], tmp_path / name) for name in "xyz"}
    weights = folders["z"] / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1000])
    server.write_config("\n".join([before, *model_tables(folders)]))
    server.post("/admin/reload")
    yield
    server.post("/admin/pin", {"model": "echo", "pinned": False})
    server.write_config(before)
    server.post("/admin/reload")


def test_a_failure_shows_and_stays_until_it_is_cleared(five_models, page, server):
    pin = page.get_by_role("button", name="Pin echo")
    pin.hover()  # which holds the fifth row out of sight
    assert server.post("/admin/load", {"model": "z"}).status == 503
    reason = server.get("/health").json()["models"]["z"]["error"]
    expect(page.locator("#connection")).to_have_text("1 model failed")
    expect(page.locator("#problems").get_by_text(reason)).to_be_in_viewport(ratio=1)
    pin.click()
    expect(pin).to_have_attribute("aria-pressed", "true")
    assert server.get("/health").json()["status"] == "degraded"
    expect(page.locator("#connection")).to_have_text("1 model failed")
    page.get_by_role("button", name="Clear the failure of z").click()
    expect(page.locator("#connection")).to_have_text("Running")
    expect(page.locator("#problems")).to_be_hidden()


def test_the_page_follows_a_server_through_its_life(visit, tmp_path, echo_folders, begin, scripter):
    config = 'drain_timeout = "1h"\nhang_timeout = "1h"\n' + keyed_config(
        KEY, {"echo": echo_folders["qwen3"]}
    )
    server = Server(tmp_path, "echo", config=config, env=PACED, api_key=KEY)
    with ExitStack() as stack:
        with paused(server, after="Hello"):
            page = unlock(visit(stack.enter_context(server)))
            header, speed = page.locator("#connection"), page.locator(".plot", has_text="Tokens per second")
            expect(header).to_have_text("Starting")
            reply = say(page, scripter().message("on and on"))
            expect(page.locator("#requests")).to_contain_text("Waiting for the model to load")
        stack.enter_context(paused(server, after="Delta", seconds=0.01))
        expect(header).to_have_text("Running")
        expect(reply.locator(".markdown")).to_contain_text("on and on")
        expect(speed).to_contain_text("peak")
        page.get_by_role("button", name="Unload echo").click()
        expect(page.locator("#models .badge")).to_have_text("Unloading")

        # The page does not see the next daemon until that has been up for longer than the last one.
        uptime = server.status()["uptime"]
        server.process.kill()
        expect(reply.locator(".error")).to_contain_text("Check that it is running")
        expect(reply.locator(".markdown")).to_contain_text("on and on")

        def later(route):
            route.fulfill(json=route.fetch().json() | {"uptime": uptime + 5})

        page.context.set_offline(True)
        server.process.wait()
        server.start()
        page.route("**/admin/status", later)
        page.context.set_offline(False)
        expect(speed.locator("strong")).to_have_text("–")
        page.unroute_all(behavior="wait")

        begin(server)
        server.process.terminate()
        expect(header).to_have_text("Stopping")
