"""Conversations in the browser's storage."""

import pytest
from playwright.sync_api import expect

from support.page import press, say, unlock
from support.server import wait_until

RECORDS = """(added) => new Promise((resolve) => {
    indexedDB.open("mlxd").onsuccess = ({ target: { result: database } }) => {
        const store = database.transaction("conversations", "readwrite").objectStore("conversations");
        if (added) store.put(added);
        store.getAll().onsuccess = (event) => resolve(event.target.result);
        database.close();
    };
})"""

# The page's list of conversations waits for the saves that have begun.
SAVES = "import('./static/store.js').then((store) => store.list()).catch(() => null)"


@pytest.fixture
def answered(scripter):
    def answered(page, word):
        reply = say(page, scripter().message(f"**{word}**<|im_end|>"))
        expect(reply.get_by_role("button", name="Source")).to_be_visible()
        page.evaluate(SAVES)

    return answered


def saved(page):
    return sorted([turn["reply"]["content"] for turn in each["turns"]] for each in page.evaluate(RECORDS))


def test_a_conversation_survives_a_reload_and_a_second_tab_until_it_is_deleted(page, server, answered):
    answered(page, "a")
    assert saved(page) == [["**a**"]]
    page.get_by_label("Message").fill("a draft")
    press(page.get_by_role("button", name="Edit"))
    page.keyboard.press("Escape")
    page.reload()
    expect(page.locator(".reply strong")).to_have_text("a")
    expect(page.get_by_label("Message")).to_have_value("a draft")
    with page.context.new_page() as other:
        other.goto(server.url)
        unlock(other).get_by_role("button", name="Chats").click()
        other.locator("#history .title").click()
        expect(other.locator(".reply strong")).to_have_text("a")
        answered(other, "b")
        answered(page, "c")
    assert saved(page) == [["**a**", "**b**"], ["**a**", "**c**"]]
    press(page.get_by_role("button", name="Chats"))
    page.once("dialog", lambda dialog: dialog.accept())
    press(page.get_by_role("button", name="Delete").first)
    expect(page.get_by_role("heading", name="Chats in this")).to_be_focused()
    assert saved(page) == [["**a**", "**b**"]]
    expect(page.locator("#transcript")).to_be_empty()


def test_an_edit_and_the_draft_that_it_displaced_survive_a_reload(page, answered):
    answered(page, "a")
    wait_until(lambda: saved(page) == [["**a**"]])
    page.get_by_label("Message").fill("a draft")
    press(page.get_by_role("button", name="Edit"))
    page.get_by_label("Message").fill("an edit")
    page.reload()
    expect(page.locator(".edited")).to_be_visible()
    expect(page.get_by_label("Message")).to_have_value("an edit")
    page.evaluate("sessionStorage.chat = 'deleted in another tab'")
    page.reload()
    expect(page.get_by_label("Message")).to_have_value("an edit")
    press(page.locator("#cancel-edit"))
    expect(page.get_by_label("Message")).to_have_value("a draft")


def test_opening_the_conversation_in_view_leaves_its_reply_running(page):
    page.route("**/chat/completions", lambda route: None)
    expect(reply := say(page, "a")).to_be_visible()
    wait_until(lambda: saved(page))
    press(page.get_by_role("button", name="Chats"))
    press(page.locator("#history .title"))
    expect(page.locator("#history")).to_be_hidden()
    expect(reply).to_contain_text("Waiting for the first token")


def test_a_question_is_sent_though_the_tabs_storage_is_full(page, answered):
    page.evaluate("""() => {
        for (let size = 2 ** 22, key = 0; size; key++) {
            try { sessionStorage[key] = "x".repeat(size); } catch { size >>= 1; }
        }
    }""")
    answered(page, "a")


def test_a_system_prompt_survives_a_reload_before_the_first_question(page):
    press(page.locator("#chat-settings"))
    page.get_by_label("System prompt").fill("Be brief")
    press(page.get_by_role("button", name="Save"))
    expect(page.locator("#settings")).to_be_hidden()
    page.reload()
    press(page.locator("#chat-settings"))
    expect(page.get_by_label("System prompt")).to_have_value("Be brief")


def test_the_chosen_model_and_think_survive_a_reload(page, answered):
    def with_another_model(route):
        status = route.fetch().json()
        echo = next(model for model in status["models"] if model["name"] == "echo")
        route.fulfill(json=status | {"models": [echo, echo | {"name": "other"}]})

    answered(page, "a")
    page.route("**/admin/status", with_another_model)
    page.locator("#chat-model").select_option("other")
    page.get_by_label("Think").uncheck()
    page.reload()
    expect(page.locator(".reply strong")).to_have_text("a")
    assert page.locator("#chat-model").input_value() == "other"
    assert not page.get_by_label("Think").is_checked()


def test_a_reload_keeps_what_a_running_reply_has_written(page, scripter, slow_model):
    expect(say(page, scripter().message("on and on"))).to_contain_text("on and on")
    page.evaluate(SAVES)
    wait_until(lambda: saved(page) != [[""]])
    page.reload()
    expect(page.locator(".reply .markdown")).to_contain_text("on")


def test_another_versions_record_is_neither_read_nor_overwritten(page, answered):
    answered(page, "a")
    (record,) = page.evaluate(RECORDS)
    assert record["version"] == 1
    page.evaluate(RECORDS, later := record | {"version": 2, "turns": "otherwise"})
    answered(page, "b")
    page.evaluate("(id) => { sessionStorage.chat = id; }", later["id"])
    page.reload()
    page.get_by_role("button", name="Chats").click()
    expect(page.locator("#history li", has_text="another version").get_by_role("button")).to_be_disabled()
    expect(page.locator("#transcript")).to_be_empty()
    assert later in (records := page.evaluate(RECORDS)) and len(records) == 2


def test_a_full_store_is_reported_and_the_chat_goes_on(tab, server, answered):
    origin = (
        f"http://localhost:{server.port}"  # a fresh one, as Chromium remembers the room that it has found
    )
    with tab.context.new_page() as page:
        tools = page.context.new_cdp_session(page)
        tools.send("Storage.overrideQuotaForOrigin", {"origin": origin, "quotaSize": 1})
        page.goto(origin)
        answered(unlock(page), "a")
        expect(page.locator("#unsaved")).to_contain_text("is full")
        tools.send("Storage.overrideQuotaForOrigin", {"origin": origin})
        answered(page, "b")
        expect(page.locator("#unsaved")).to_be_hidden()
        assert saved(page) == [["**a**", "**b**"]]


def test_the_page_works_where_storage_is_blocked(tab, server, answered):
    with tab.context.new_page() as page:
        page.add_init_script("""for (const name of ["sessionStorage", "indexedDB"]) {
            Object.defineProperty(window, name, { get() { throw new DOMException("", "SecurityError"); } });
        }""")
        page.goto(server.url)
        expect(unlock(page).get_by_label("Message")).to_be_focused()
        answered(page, "a")
        expect(page.locator("#unsaved")).to_contain_text("is blocked")
