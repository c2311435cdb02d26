"""The page's chat: what is shown is what is sent, and its controls stay where they are needed."""

from playwright.sync_api import expect

from support.page import PHONE, press, say, unlock

ENDLESS = "on and on\n\n" * 30 + "on"  # or the padding after it would show as a rule, and then as text
DISTANCE_TO_END = "(box) => box.scrollHeight - box.scrollTop - box.clientHeight"


def test_a_question_whose_reply_was_stopped_stays_in_the_conversation(page, scripter, slow_model):
    first = scripter().message("<think>on and on")
    expect(say(page, first).locator("summary")).to_have_text("Thinking…")
    page.keyboard.press("Escape")
    expect(page.locator(".reply")).to_contain_text("Stopped")
    second = scripter().message("Yes<|im_end|>")
    with page.expect_request("**/chat/completions") as sent:
        expect(say(page, second).locator(".markdown")).to_have_text("Yes")
    assert sent.value.post_data_json["messages"] == [{"role": "user", "content": f"{first}\n\n{second}"}]
    expect(page.locator(".question")).to_have_count(2)


def test_a_refused_question_blocks_nothing_and_can_be_edited(page, scripter):
    expect(say(page, "x" * 40_000).locator(".error")).to_contain_text("too long")
    expect(say(page, scripter().message("Yes<|im_end|>")).locator(".markdown")).to_have_text("Yes")
    expect(page.locator(".left-out")).to_have_count(1)
    page.get_by_label("Message").fill("a draft")
    press(page.get_by_role("button", name="Edit").first)
    expect(page.get_by_label("Message")).to_have_value("x" * 40_000)
    expect(say(page, scripter().message("Short<|im_end|>")).locator(".markdown")).to_have_text("Short")
    expect(page.locator(".turn")).to_have_count(1)
    expect(page.get_by_label("Message")).to_have_value("a draft")
    press(page.get_by_role("button", name="Chats"))
    press(page.locator("#history .title", has_text="xxx"))  # the turns that the edit replaced
    expect(page.locator(".markdown").last).to_have_text("Yes")


def test_a_question_that_was_stopped_before_its_refusal_blocks_nothing(page, scripter):
    held = []
    page.route("**/chat/completions", lambda route: held.append(route), times=1)
    say(page, "x" * 40_000)
    while not held:  # stopped any sooner, it would leave the route to catch the next request
        page.wait_for_timeout(20)
    expect(page.get_by_role("button", name="Stop")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.locator(".reply")).to_contain_text("Stopped")
    expect(say(page, scripter().message("Yes<|im_end|>")).locator(".markdown")).to_have_text("Yes")
    expect(page.locator(".turn").first).to_have_class("turn left-out")


def test_settings_are_sent_and_a_reply_shows_its_source(page, scripter):
    reply = say(page, scripter().message("**a** $x^2$<|im_end|>"))
    expect(reply.locator("math msup")).to_be_visible()
    press(reply.get_by_role("button", name="Source"))
    assert reply.locator(".source").text_content() == "**a** $x^2$"
    press(page.locator("#chat-settings"))
    page.keyboard.type("Be brief.")
    page.keyboard.press("Tab")
    page.keyboard.type("0")
    page.get_by_label("Longest reply").fill("2")
    page.keyboard.press("Enter")
    expect(page.locator("#chat-settings")).to_be_focused()
    with page.expect_request("**/chat/completions") as sent:
        press(page.get_by_role("button", name="Send again"))
    body = sent.value.post_data_json
    assert (body["temperature"], body["max_tokens"], len(body["messages"])) == (0, 2, 2)
    assert body["messages"][0] == {"role": "system", "content": "Be brief."}
    expect(page.locator(".reply")).to_contain_text("Cut off")


def test_signs_before_lines_and_right_to_left_sentences_keep_their_meaning(page, scripter):
    reply = say(page, scripter().message("- old\n+ new\n- gone\n\nא *a* ב *b*\n\n- plain<|im_end|>"))
    expect(reply.get_by_role("button", name="Source")).to_be_visible()
    markers = reply.locator("li").evaluate_all("(all) => all.map((li) => getComputedStyle(li).listStyleType)")
    assert markers == ['"− "', '"+ "', '"− "', "disc"]
    first, second = reply.locator("em").evaluate_all("(all) => all.map((em) => em.offsetLeft)")
    assert first > second


def test_think_stays_off_when_the_model_is_unloaded(page, server, scripter):
    page.get_by_label("Think").uncheck()
    server.post("/admin/unload", {"model": "echo"})
    expect(page.locator("#models li", has_text="echo")).to_contain_text("On disk")
    # The script plays only after the template's empty thought.
    reply = say(page, scripter().message("No thought<|im_end|>", enable_thinking=False))
    expect(reply.locator(".markdown")).to_have_text("No thought")


def test_each_code_block_can_be_copied(page, scripter):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    reply = say(page, scripter().message("```py\n  one\n```\nand\n\n    two<|im_end|>"))
    expect(reply.get_by_role("button", name="Source")).to_be_visible()  # it has ended, and is drawn
    expect(reply.locator(".speed")).to_contain_text("tokens/s")
    page.evaluate("window.board = navigator.clipboard")
    for block, code in enumerate(["  one", "two"]):
        button = reply.locator("figure button").nth(block)
        button.click()
        expect(button).to_have_text("Copied")
        assert page.evaluate("board.readText()") == code
        page.evaluate("delete Navigator.prototype.clipboard")  # as over plain HTTP from another machine


def test_a_double_click_on_send_gives_one_reply(page, scripter):
    page.get_by_label("Message").fill(scripter().message("Whole<|im_end|>"))
    page.get_by_role("button", name="Send").dblclick()
    expect(page.locator(".reply .speed")).to_contain_text("tokens/s")
    expect(page.locator(".reply .markdown")).to_have_text("Whole")
    expect(page.locator(".reply")).not_to_contain_text("Stopped")


def test_the_view_follows_a_reply_until_the_reader_scrolls_up(page, scripter):
    def distance_after_growth():
        height = transcript.evaluate("(box) => box.scrollHeight")
        while transcript.evaluate("(box) => box.scrollHeight") < height + 100:
            page.wait_for_timeout(20)
        page.keyboard.press("Escape")
        expect(page.locator(".reply").last).to_contain_text("Stopped")
        page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
        return transcript.evaluate(DISTANCE_TO_END)

    transcript = page.locator("#transcript")
    expect(say(page, scripter().message(ENDLESS)).locator("p").nth(30)).to_be_attached()
    page.keyboard.insert_text("a line\n" * 6)
    assert distance_after_growth() < 8
    expect(say(page, scripter().message(ENDLESS)).locator("p").nth(5)).to_be_attached()
    transcript.evaluate("(box) => box.scrollTo(0, 0)")
    assert distance_after_growth() > 100


def test_on_a_phone_stop_and_an_outage_stay_in_view(visit, server, scripter, slow_model):
    page = unlock(visit(server, viewport=PHONE))
    expect(page.locator("#models")).to_contain_text("echo")
    say(page, scripter().message(ENDLESS))
    expect(page.locator("#requests")).to_contain_text("Decoding")
    expect(page.get_by_role("button", name="Stop")).to_be_in_viewport(ratio=1)
    page.keyboard.press("Escape")
    page.get_by_role("heading", name="Requests").scroll_into_view_if_needed()
    page.context.set_offline(True)
    expect(page.get_by_text("Not reachable")).to_be_in_viewport(ratio=1)
