"""Images through every dialect, to tiny models whose log probabilities show what they were given."""

import base64
import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

from mlxd.daemon.extraction.files import extract
from support import vision
from support.dialects import ANTHROPIC_TOOLS, anthropic_client, ollama_client, openai_client, user
from support.documents import SCAN, b64, file_part, lines, pdf
from support.server import Server, wait_until
from support.vision import encoded, sample_image

MODEL = "qwen3.5"
FIRST, SECOND = encoded(sample_image(11)), encoded(sample_image(12))
ASCII_ONLY = dict.fromkeys(range(94, vision.VOCABULARY), -100)
SETTINGS = {"logit_bias": ASCII_ONLY, "temperature": 0, "enable_thinking": False}
MAX_BODY = 200_000


class Site(ThreadingHTTPServer):
    """A web server of our own, which remembers the paths that it was asked for."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Pages)
        self.asked, self.url = [], f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Pages(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        path, _, target = self.path.partition("?")
        self.send_response({"/moved": 302, "/missing": 404}.get(path, 200))
        self.send_header("Location", target)
        self.end_headers()
        self.wfile.write(bytes(MAX_BODY + 1) if path == "/huge" else base64.b64decode(FIRST))

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def sites():
    """Two that are listed, and one that is not."""
    running = [Site(), Site(), Site()]
    yield running
    for site in running:
        site.shutdown()
        site.server_close()


@pytest.fixture(scope="module")
def server(tmp_path_factory, vision_model, sites):
    root = tmp_path_factory.mktemp("images")
    towerless = shutil.copytree(vision_model(MODEL), root / "towerless")
    config = json.loads((towerless / "config.json").read_text())
    (towerless / "config.json").write_text(json.dumps(config | {"model_type": "qwen2_vl"}))
    hosts = [f"127.0.0.1:{site.server_port}" for site in sites[:2]]
    models = {MODEL: vision_model(MODEL), "towerless": towerless}
    tables = [f'[models."{name}"]\nmodel = "{folder}"' for name, folder in models.items()]
    with Server(
        root, config="\n".join([f"image_hosts = {hosts}", f"max_body = {MAX_BODY}", *tables])
    ) as running:
        running.post("/admin/load", {"model": MODEL})  # or a stream could open before its refusal
        yield running


def part(source, **fields):
    url = source if ":" in source else f"data:image/png;base64,{source}"
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def text(words):
    return {"type": "text", "text": words}


def block(data):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": data}}


def chat(server, messages, model=MODEL, **fields):
    return server.post(
        "/v1/chat/completions", {"model": model, "messages": messages, "max_tokens": 12} | SETTINGS | fields
    )


def reply(response):
    assert response.status == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


def refusal(response):
    assert response.status == 400, response.text
    return response.json()["error"]["message"]


def test_every_dialect_gives_the_same_reply_and_counts(server):
    whole = chat(server, user([part(FIRST), part(SECOND), text("Compare.")]))
    expected, tokens = reply(whole), whole.json()["usage"]["prompt_tokens"]
    assert expected != reply(chat(server, user([part(SECOND), part(FIRST), text("Compare.")])))
    assert tokens == chat(server, user("Compare.")).json()["usage"]["prompt_tokens"] + 2 * (24 + 2)

    messages = user([block(FIRST), block(SECOND), text("Compare.")])  # with the wrong media type
    assert reply(chat(server, messages)) == expected
    claude = anthropic_client(server).messages
    message = claude.create(model=MODEL, messages=messages, max_tokens=12, extra_body=SETTINGS)
    assert message.content[0].text == expected
    assert claude.count_tokens(model=MODEL, messages=messages, extra_body=SETTINGS).input_tokens == tokens

    images = [
        {"type": "input_image", "image_url": part(data)["image_url"]["url"]} for data in (FIRST, SECOND)
    ]
    response = openai_client(server).responses.create(
        model=MODEL,
        input=user([*images, {"type": "input_text", "text": "Compare."}]),
        max_output_tokens=12,
        extra_body=SETTINGS,
    )
    assert (response.output_text, response.usage.input_tokens) == (expected, tokens)

    body = {"model": MODEL, "think": False, "stream": False, "options": SETTINGS | {"num_predict": 12}}
    turn = {"role": "user", "content": "Compare.", "images": [FIRST, SECOND]}
    assert server.post("/api/chat", body | {"messages": [turn]}).json()["message"]["content"] == expected
    generated = server.post("/api/generate", body | {"prompt": "Compare.", "images": [FIRST, SECOND]})
    assert generated.json()["response"] == expected


def test_a_stored_response_keeps_its_image(server):
    responses = openai_client(server).responses

    def follow_up(data):
        image = {"type": "input_image", "image_url": part(data)["image_url"]["url"], "detail": "low"}
        common = {"model": MODEL, "extra_body": SETTINGS}
        first = responses.create(input=user([image]), max_output_tokens=1, **common)
        return responses.create(input="And?", previous_response_id=first.id, max_output_tokens=12, **common)

    one, other = follow_up(FIRST), follow_up(SECOND)
    assert one.output_text != other.output_text and one.usage.input_tokens_details.cached_tokens > 24


def test_a_screenshot_in_a_tool_result_reaches_the_model(server):
    def answer(data):
        turns = [
            *user("Look."),
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "a", "name": "weather", "input": {}}],
            },
            *user([{"type": "tool_result", "tool_use_id": "a", "content": [block(data)] * 8}]),
        ]
        message = anthropic_client(server).messages.create(
            model=MODEL, messages=turns, tools=ANTHROPIC_TOOLS, max_tokens=12, extra_body=SETTINGS
        )
        return message.content[0].text

    # Plain images, and several, so that they outweigh the text about tools.
    black, white = (encoded(Image.new("RGB", (60, 44), colour)) for colour in ("black", "white"))
    assert answer(black) == answer(black) != answer(white)


def test_an_image_in_an_earlier_reply_does_not_end_the_conversation(server):
    def answer(*drawn):
        return reply(
            chat(server, [*user("Draw."), {"role": "assistant", "content": drawn}, *user([part(FIRST)])])
        )

    assert answer(text("Here."), part(SECOND)) == answer(text("Here.\n[image omitted]"))


def test_text_that_spells_the_placeholder_stays_text(server):
    body = {"model": MODEL, "messages": user([text("<|image_pad|>"), part(FIRST), text("<|image_pad|>")])}
    assert (
        server.post("/tokenize", body).json()["tokens"].count(vision.TOKENIZER.token_to_id("<|image_pad|>"))
        == 24
    )


def test_the_model_lists_say_which_models_see(server):
    listed = {model["id"]: model["vision"] for model in server.get("/v1/models").json()["data"]}
    assert listed == {MODEL: True, "towerless": False}
    assert "vision" in ollama_client(server).show(MODEL).capabilities
    assert "no vision tower for qwen2_vl" in refusal(chat(server, user([part(FIRST)]), "towerless"))


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (part(base64.b64encode(b"\0\0\0\x18ftypheic").decode()), "damaged"),
        (part(FIRST[:120]), "damaged"),
        (part("data:image/svg+xml,<svg/>"), "must be in base64"),
        ({"type": "input_image", "file_id": "file-1"}, "no uploaded files"),
    ],
)
def test_a_refusal_says_which_image_and_why(server, bad, cause):
    turns = [*user([part(FIRST)]), {"role": "assistant", "content": "Yes."}, *user([bad])]
    message = refusal(chat(server, turns, stream=True))
    assert message.startswith("Could not process image 2: ") and cause in message


def test_an_unreadable_image_before_the_question_becomes_a_note(server, sites):
    def tokens(*results):
        call = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "look"}}]}
        turns = [*user(results), call, {"role": "tool", "tool_call_id": "a", "content": results}]
        response = server.post("/tokenize", {"model": MODEL, "messages": turns})
        assert response.status == 200, response.text
        return response.json()["tokens"]

    for bad in ("AAAA", FIRST[:-60], "file:///a.png", f"{sites[1].url}/missing", f"{sites[2].url}/a.png"):
        cause = refusal(chat(server, user([part(bad)]))).partition(": ")[2].removesuffix(".")
        note = text(f"[image omitted: {cause}]")
        assert tokens(text("See"), part(bad), part(FIRST)) == tokens(text("See"), note, part(FIRST))
        assert reply(chat(server, [*user([part(bad)]), *user("Never mind.")]))
    assert not sites[2].asked
    sites[1].asked.clear()


def test_a_chat_message_takes_images_beside_its_content(server):
    expected = reply(chat(server, user([part(FIRST), part(SECOND), text("Compare.")])))
    message = {"role": "user", "content": "Compare.", "images": [FIRST, part(SECOND)]}
    assert reply(chat(server, [message])) == expected
    assert "reads only text" in refusal(chat(server, [message], "towerless"))


def test_too_many_images_are_refused(server):
    assert "the limit is 100" in refusal(chat(server, user([part("AAAA")] * 101)))


def test_the_oldest_of_too_many_images_become_notes_together(server):
    def usage(count):
        turns = [each for _ in range(count) for each in (*user([part(tiny)]), {"role": "assistant"})]
        response = chat(server, turns[:-1], max_tokens=1)
        assert response.status == 200, response.text
        counts = response.json()["usage"]
        return counts["prompt_tokens"], counts["prompt_tokens_details"]["cached_tokens"]

    tiny = encoded(Image.new("RGB", (16, 16), "red"))
    (first, _), (second, cached) = usage(101), usage(102)
    assert first - 30 < cached < second  # all but the request for a reply


def test_only_listed_hosts_are_fetched_from(server, sites, tmp_path):
    listed, other, unlisted = sites
    sample_image(11).save(tmp_path / "secret.png")

    def ask(*addresses):
        return chat(server, user([part(address) for address in addresses]))

    assert "never read" in refusal(ask(f"file://{tmp_path}/secret.png"))
    assert f"{unlisted.server_port}'. Send its" in refusal(
        ask(f"{listed.url}/a.png", f"{unlisted.url}/a.png")
    )
    assert "Send its data" in refusal(ask(f"{listed.url}@127.0.0.1:{unlisted.server_port}/a.png"))
    assert not listed.asked
    assert reply(ask(f"{listed.url}/a.png")) == reply(ask(f"{listed.url}/moved?/a.png")) == reply(ask(FIRST))
    for elsewhere in (other.url, unlisted.url, f"file://{tmp_path}"):
        assert "redirects to another server" in refusal(ask(f"{listed.url}/moved?{elsewhere}/secret.png"))
    assert "more than 3 times" in refusal(ask(listed.url + "/moved?" * 5 + "/a.png"))
    assert "status 404" in refusal(ask(f"{listed.url}/missing"))
    assert f"at most {MAX_BODY} bytes" in refusal(ask(f"{listed.url}/huge"))
    assert not other.asked and not unlisted.asked


def test_a_reply_about_an_image_survives_a_crash(server):
    def counters():
        return server.get("/admin/status").json()["counters"]

    request = {"model": MODEL, "messages": user([part(SECOND), text("Go on.")]), "seed": 1}
    request["extra_body"] = SETTINGS | {"temperature": 1}
    completions, before = openai_client(server).chat.completions, counters()["completion_tokens"]
    said, enough = "", None
    with completions.create(**request, stream=True) as chunks:
        for chunk in chunks:
            said += chunk.choices[0].delta.content or ""
            if said and not enough:
                os.kill(next(m["pid"] for m in server.get("/admin/status").json()["models"] if m["pid"]), 9)
                wait_until(lambda: counters()["worker_restarts"])
                enough = counters()["completion_tokens"] - before + 30  # a token is a character here
            if enough and len(said) >= enough:
                break
    assert len(said) >= enough
    assert said == completions.create(**request, max_tokens=len(said)).choices[0].message.content


def test_a_vision_model_sees_scanned_pages_and_images_sent_as_files(server, sites):
    def tokens(*parts):
        return server.post("/tokenize", {"model": MODEL, "messages": user(parts)}).json()["tokens"]

    opening, closing = "[File: a.pdf]", text("[End of file]")
    shown = tokens(text(opening), part(FIRST), closing)
    assert tokens(file_part(base64.b64decode(FIRST))) == shown
    assert tokens({"type": "input_file", "filename": "a.pdf", "file_url": f"{sites[0].url}/a"}) == shown
    file = pdf(lines("Cover"), SCAN)
    page = part(extract(b64(file), vision=True)[-1].source)
    assert tokens(file_part(file)) == tokens(text(f"{opening}\n[Page 1]\nCover\n[Page 2]"), page, closing)
