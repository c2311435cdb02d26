import re
from concurrent.futures import ThreadPoolExecutor

from playwright.sync_api import expect

from support.pacing import paused
from support.page import ODD_NAME, press, say, unlock


def test_the_files_are_public_and_carry_a_strict_policy(server):
    for method, path in (("GET", "/"), ("HEAD", "/"), ("GET", "/static/main.js")):
        response = server.request(method, path, headers={"Authorization": ""})
        assert response.status == 200
        assert "default-src 'none'" in response.headers["Content-Security-Policy"]
    assert server.get("/static/missing.js").status == 404


def test_nothing_shows_without_the_key(visit, server):
    page = unlock(visit(server), "wrong")
    expect(page.get_by_text("refused that key")).to_be_visible()
    assert "echo" not in page.content()
    expect(unlock(page).locator("#models")).to_contain_text("echo")
    page.reload()
    page.get_by_role("button", name="Forget key").click()
    expect(page.get_by_label("API key")).to_be_visible()
    assert "echo" not in page.content()


def test_a_model_is_loaded_pinned_and_unloaded_by_keyboard(page, server):
    server.post("/admin/unload", {"model": "echo"})
    page.reload()
    row = page.locator("#models li", has_text=ODD_NAME)
    press(row.get_by_role("button", name="Load"))
    expect(row.locator(".badge")).to_have_text("Loaded")
    expect(page.locator("#models li").last).to_contain_text(ODD_NAME)  # it stays put while it has the focus
    expect(page.get_by_role("meter")).not_to_have_attribute("aria-valuenow", "0")
    expect(row.get_by_role("button", name="Unload")).to_be_focused()
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Space")
    expect(row.get_by_role("button", name="Pin")).to_have_attribute("aria-pressed", "true")
    assert [card["name"] for card in server.status()["models"] if card["pinned"]] == [ODD_NAME]
    page.get_by_label("Message").focus()
    expect(page.locator("#models li").first).to_contain_text(ODD_NAME)
    expect(page.locator("[aria-disabled]")).to_have_count(0)  # a button ignores keys while it is at work
    row.get_by_role("button", name="Pin").focus()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(row.locator(".badge")).to_have_text("On disk")
    expect(row.locator("img, b")).to_have_count(0)


def test_a_reply_folds_its_thinking_and_shows_markdown_and_speed(page, scripter):
    reply = say(page, scripter().message("<think>hm <i></think>**Yes** <img src=x><|im_end|>"))
    expect(reply.locator(".speed")).to_contain_text("tokens/s")
    expect(reply.locator(".markdown")).to_have_text("Yes <img src=x>")
    expect(reply.locator("strong")).to_have_text("Yes")
    expect(reply.locator(".thought")).to_be_hidden()
    press(reply.locator("summary"))
    expect(reply.locator(".thought")).to_be_visible()
    expect(reply.locator(".thought")).to_have_text("hm <i>")
    expect(page.locator(".plot", has_text="first token").locator("strong")).to_have_text(
        re.compile(r"\d m?s")
    )
    expect(page.locator(".plot", has_text="Tokens per second")).to_contain_text("peak")
    with page.expect_request("**/chat/completions") as sent:
        reply = say(page, scripter().message("Again<|im_end|>"))
    assert sent.value.post_data_json["messages"][1]["reasoning_content"] == "hm <i>"
    expect(reply.locator(".markdown")).to_have_text("Again")


def test_escape_stops_a_reply(page, scripter, slow_model):
    reply = say(page, scripter().message("on and on"))
    expect(page.locator("#requests")).to_contain_text("Decoding")
    expect(reply.locator(".speed")).to_contain_text("tokens/s")
    page.keyboard.press("Escape")
    expect(reply).to_contain_text("Stopped")
    expect(page.get_by_text("Nothing is running")).to_be_visible()
    page.get_by_role("button", name="New chat").click()
    expect(page.locator("#transcript")).to_be_empty()


def test_another_clients_prefill_shows_progress_and_can_be_cancelled(page, server):
    with ThreadPoolExecutor() as clients, paused(server, after=r"Progress\(id=\d+, computed_tokens=[1-9]"):
        response = clients.submit(server.post, "/v1/completions", {"model": "echo", "prompt": "z" * 30_000})
        expect(page.locator("#requests")).to_contain_text("of 30,000 prompt tokens")
        expect(page.get_by_role("progressbar")).to_have_attribute("value", re.compile(r"0\.\d+"))
        press(page.get_by_role("button", name="Cancel"))
        assert "cancelled" in response.result().json()["error"]["message"]
    expect(page.get_by_role("heading", name="Requests")).to_be_focused()


def test_the_page_fits_a_phone_and_follows_the_systems_look(visit, server):
    page = unlock(visit(server, viewport={"width": 320, "height": 640}))
    expect(page.locator("#models")).to_contain_text("echo")
    page.route("**/admin/pin", lambda route: route.fulfill(status=400, json={"error": "No " * 40}))
    page.get_by_role("button", name="Pin echo").click()
    notice, field = (page.locator(name) for name in ("#notice", "#pull-name"))
    expect(notice).to_be_visible()
    expect(page.locator("html")).not_to_have_css("--problems", "0px")  # the room that scrolling leaves it
    page.get_by_label("Model to find or pull").focus()
    expect(notice).to_be_in_viewport()
    assert notice.bounding_box()["y"] + notice.bounding_box()["height"] < field.bounding_box()["y"]
    widest = "(badge) => ((badge.textContent = 'Config not applied'), document.documentElement.scrollWidth)"
    assert page.locator("#connection").evaluate(widest) == 320
    assert min(page.locator("button:visible").evaluate_all("(all) => all.map((b) => b.offsetHeight)")) >= 44
    brightness = {}
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        brightness[scheme] = int(
            re.findall(r"\d+", page.evaluate("getComputedStyle(document.body).background"))[0]
        )
    assert brightness["dark"] < 50 < 200 < brightness["light"]


def test_the_page_says_when_the_daemon_is_gone_and_recovers(page):
    expect(page.locator("#connection")).to_have_text("Running")
    page.context.set_offline(True)
    expect(page.locator("#connection")).to_have_text("Not reachable")
    page.context.set_offline(False)
    expect(page.locator("#connection")).to_have_text("Running")
