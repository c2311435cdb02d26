"""Finding, pulling, setting up and removing models on the page."""

import http.client
import json
import shutil
from contextlib import closing

import psutil
import pytest
from playwright.sync_api import expect

from support.hub import Hub
from support.page import DESKTOP, PHONE, press
from support.server import Server, wait_until


@pytest.fixture(scope="module")
def hub(echo_folders):
    with Hub(echo_folders["qwen3"]) as hub:
        yield hub


@pytest.fixture(scope="module")
def server(tmp_path_factory, hub):
    with Server(tmp_path_factory.mktemp("shelf"), env=hub.environment) as server:
        yield server


def configure(server, text):
    server.write_config(text)
    assert server.post("/admin/reload").status == 200


def stored(server, pattern):
    return list(server.home.parent.glob(f"user/.cache/huggingface/hub/{pattern}"))


def press_button(page, name):
    expect(page.locator("[aria-disabled]")).to_have_count(0)  # a button ignores keys while it is at work
    press(page.get_by_role("button", name=name, exact=True))


def remove(page, name, accept=True):
    """Returns the question that was asked."""
    # A handler answers, as the key press may not return while the dialog is open.
    page.once("dialog", lambda dialog: dialog.accept() if accept else dialog.dismiss())
    with page.expect_event("dialog") as asked:
        press_button(page, f"Remove {name}")
    return asked.value.message


def test_the_page_suggests_finds_pulls_and_removes_models(visit, server, hub):
    def enter(text):
        page.get_by_label("Model to find or pull").fill(text)
        page.keyboard.press("Enter")

    forwarded = visit(server, headers={"X-Forwarded-For": "127.0.0.1"})
    expect(forwarded.locator("#suggestions li")).to_have_count(3)
    expect(forwarded.get_by_role("button", name="Pull")).to_have_count(0)

    page = visit(server)
    enter("qwen3:8b")
    expect(page.locator("#results .muted")).to_contain_text(["fits", "too large", "cannot load"])
    page.set_viewport_size(PHONE | {"height": 300})  # too short for the results, as a phone is for ten
    page.locator("#results li").last.evaluate("(row) => row.scrollIntoView()")
    press_button(page, "Pull mlx/Qwen3-8B-alien")
    expect(page.locator("#pulls")).to_contain_text("would not load")
    expect(page.locator("#pulls .name")).to_be_in_viewport()
    page.set_viewport_size(DESKTOP)
    page.get_by_role("button", name="Pull anyway").click()
    page.get_by_text("1 model on disk cannot be served").click()
    expect(page.locator("#unusable li")).to_contain_text("'alien'")
    press_button(page, "Close mlx/Qwen3-8B-alien")

    hub.broken = {"maker/echo"}
    enter("https://huggingface.co/maker/echo")
    expect(page.locator("#pulls .error")).to_contain_text("403")
    hub.broken = set()
    hub.flowing.clear()
    press(page.get_by_role("button", name="Retry"))
    expect(page.locator("#pulls")).to_contain_text("kB of ")
    assert 0 < page.locator("#pulls progress").evaluate("(bar) => bar.value") < 1
    hub.flowing.set()
    expect(page.locator("#models")).to_contain_text("maker/echo")
    enter("maker/echo")
    expect(page.locator("#pulls .outcome")).to_contain_text(["Pulled", "Already here"])

    remove(page, "mlx/Qwen3-8B-alien", accept=False)
    assert stored(server, "models--mlx--*")
    remove(page, "mlx/Qwen3-8B-alien")
    expect(page.locator("#unusable")).to_be_hidden()
    wait_until(lambda: not stored(server, "models--mlx--*"))  # a scan may find it gone before all of it is


@pytest.fixture
def pulled(server):
    assert server.post("/api/pull", {"model": "maker/echo", "stream": False}).status == 200


def test_settings_are_changed_and_a_profile_is_made_and_removed(visit, server, pulled):
    configure(server, written := '# mine\n[models."maker/echo"]\ntop_k = 5  # few\n')
    page, config = visit(server, viewport=PHONE), server.home / "config.toml"
    press_button(page, "Settings of maker/echo")
    expect(page.get_by_label("Top k")).to_have_value("5")
    page.get_by_label("Top k").fill("7")
    page.get_by_label("new profile").fill(" ")
    page.get_by_label("Unload when idle").fill("soon")
    page.keyboard.press("Enter")
    expect(page.get_by_text("expected a time")).to_be_in_viewport(ratio=1)
    page.get_by_label("Unload when idle").fill("")
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Settings of maker/echo")).to_be_focused()
    assert config.read_text() == written.replace("5", "7")

    press_button(page, "Settings of maker/echo")
    page.get_by_label("Thinking").select_option("Off")
    page.get_by_label("new profile").fill("quick")
    page.keyboard.press("Enter")
    expect(page.locator("#models")).to_contain_text("shares maker/echo")
    expect(page.locator("#settings")).to_be_hidden()  # until then, it takes every key
    assert config.read_text().endswith('model = "maker/echo"\nthinking = false\n')
    assert "No weights" in remove(page, "quick")
    expect(page.locator("#models li")).to_have_count(1)
    assert config.read_text().strip() == written.replace("5", "7").strip()


def test_remove_is_offered_only_where_it_would_work(visit, server, pulled, tmp_path, echo_folders):
    shutil.copytree(echo_folders["qwen3"], tmp_path / "models--a--b/snapshots/c")
    shutil.copytree(echo_folders["qwen3"], tmp_path / "own")
    (shutil.copytree(echo_folders["qwen3"], tmp_path / "broken") / "model.safetensors").unlink()
    configure(server, f'model_folders = ["{tmp_path}"]')
    page = visit(server)
    page.get_by_text("on disk cannot be served").click()
    expect(page.locator("#models")).to_contain_text("own")
    expect(page.get_by_role("button", name="Remove")).to_have_count(1)
    configure(server, 'manage_models = "nobody"')
    expect(page.get_by_role("button", name="Remove")).to_have_count(0)
    expect(page.locator("#pull-form")).to_be_hidden()


def test_a_removal_says_what_it_waits_for_and_can_be_called_off(visit, server, pulled):
    configure(server, 'hang_timeout = "1h"\n[models."maker/echo"]\n[models.quick]\nmodel = "maker/echo"')
    worker = psutil.Process(server.post("/admin/load", {"model": "quick"}).json()["pid"])
    page = visit(server)
    line = page.locator("#models .removal").first
    with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as client:
        worker.suspend()
        try:
            client.request("POST", "/v1/completions", json.dumps({"model": "quick", "prompt": "a"}))
            wait_until(lambda: server.status()["requests"])
            for way_out in ("Keep maker/echo", "Pin maker/echo", None):
                question = remove(page, "maker/echo")
                assert "stop working: quick" in question and "config.toml names it" in question
                expect(line).to_contain_text("waiting for 1 running request")
                if way_out:
                    press_button(page, way_out)
                    expect(line).to_be_hidden()
            expect(page.get_by_role("heading", name="Models")).to_be_focused()
            page.reload()
            expect(line).to_contain_text("waiting for 1 running request")
        finally:
            worker.resume()
    expect(page.locator("#connection")).to_have_text("2 models failed")
    wait_until(lambda: not stored(server, "models--maker--echo"))
    for name in ("maker/echo", "quick"):
        press_button(page, f"Clear the failure of {name}")
    expect(page.locator("#connection")).to_have_text("Running")
    expect(page.get_by_text("No models yet")).to_be_visible()
    expect(page.get_by_role("heading", name="Models")).to_be_focused()
