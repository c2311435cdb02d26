"""What holds in all four dialects alike."""

import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.dialects import ANTHROPIC_TOOLS, CHAT_TOOLS, END, RESPONSES_TOOLS, call, user
from support.pacing import paused
from support.server import Response, wait_until

CHAT, MESSAGES, RESPONSES, OLLAMA = PATHS = (
    "/v1/chat/completions",
    "/v1/messages",
    "/v1/responses",
    "/api/chat",
)
WITH_IMAGE = {
    CHAT: {"content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]},
    MESSAGES: {"content": [{"type": "image", "source": {"type": "base64", "data": "AAAA"}}]},
    RESPONSES: {"content": [{"type": "input_image", "image_url": "data:image/png;base64,AAAA"}]},
    OLLAMA: {"content": "", "images": ["AAAA"]},
}
every_dialect = pytest.mark.parametrize("path", PATHS)


def request_body(path, model, messages, limit=300, **fields):
    own = {
        CHAT: {"messages": messages, "tools": CHAT_TOOLS, "max_tokens": limit},
        MESSAGES: {"messages": messages, "tools": ANTHROPIC_TOOLS, "max_tokens": limit},
        RESPONSES: {"input": messages, "tools": RESPONSES_TOOLS, "max_output_tokens": limit},
        OLLAMA: {"messages": messages, "tools": CHAT_TOOLS, "options": {"num_predict": limit}},
    }
    return {"model": model, "stream": False} | own[path] | fields


def error_message(path, response):
    error = response.json()["error"]
    assert (response.json().get("type") == "error") == (path == MESSAGES)
    return error if path == OLLAMA else error["message"]


def test_the_same_reasoning_text_and_calls(openai_sdk, anthropic_sdk, ollama_sdk, qwen):
    script = (
        f"<think>考え\n🤔</think>Two  calls:\n\n- é\n{call(city='Oslo')}\n{call(city=' 東京 ', days=2)}{END}"
    )
    expected = ("考え\n🤔", "Two  calls:\n\n- é", [{"city": "Oslo"}, {"city": " 東京 ", "days": 2}])
    model, messages = qwen.name, user(qwen.message(script))

    chat = openai_sdk.chat.completions.create(model=model, messages=messages, tools=CHAT_TOOLS)
    reply = chat.choices[0].message
    calls = [json.loads(use.function.arguments) for use in reply.tool_calls]
    assert (reply.reasoning_content, reply.content, calls) == expected

    message = anthropic_sdk.messages.create(
        model=model, messages=messages, tools=ANTHROPIC_TOOLS, max_tokens=300
    )
    thought, text, *uses = message.content
    assert (thought.thinking, text.text, [use.input for use in uses]) == expected

    response = openai_sdk.responses.create(model=model, input=messages, tools=RESPONSES_TOOLS)
    thought, _, *uses = response.output
    assert (
        thought.content[0].text,
        response.output_text,
        [json.loads(use.arguments) for use in uses],
    ) == expected

    line = ollama_sdk.chat(model, messages, tools=CHAT_TOOLS)
    reply = line.message
    assert (reply.thinking, reply.content, [use.function.arguments for use in reply.tool_calls]) == expected

    counts = {chat.usage.completion_tokens, message.usage.output_tokens, response.usage.output_tokens}
    assert counts == {line.eval_count}


def test_a_cut_off_call_is_never_complete(echo_server, qwen):
    messages = user(qwen.message(call(city="O" * 90) + END))
    replies = [echo_server.post(path, request_body(path, qwen.name, messages, 70)).json() for path in PATHS]
    chat, message, response, line = replies
    assert chat["choices"][0]["finish_reason"] == "length"
    assert message["stop_reason"] == "max_tokens"
    assert response["status"] == response["output"][0]["status"] == "incomplete"
    assert (line["done_reason"], line["message"]) == ("length", {"role": "assistant", "content": ""})


@every_dialect
@pytest.mark.parametrize("stream", [False, True])
def test_a_broken_call_is_left_out_and_a_valid_one_kept(echo_server, qwen, path, stream):
    broken = call("broken", text="@").replace("@", 'print("hi")')
    messages = user(qwen.message(f"{broken}\n{call(city='Oslo')}{END}"))
    text = echo_server.post(path, request_body(path, qwen.name, messages, stream=stream)).text
    assert "Oslo" in text and '"name":"broken"' not in text
    assert {CHAT: '"finish_reason":"tool_calls"', MESSAGES: '"stop_reason":"tool_use"'}.get(path, "") in text


def test_a_long_call_that_breaks_off_is_disowned(echo_server, qwen):
    messages = user(qwen.message(call("long", city="O" * 120 + "@").replace("@", '"x') + END))
    for path in PATHS:
        assert '"name":"long"' not in echo_server.post(path, request_body(path, qwen.name, messages)).text
    # A call that began and broke within one batch of events would simply be left out.
    body = request_body(MESSAGES, qwen.name, messages, stream=True, speculation=False)
    with paused(echo_server, after="CALL_NAME"):
        stream = urllib.request.urlopen(echo_server.url + MESSAGES, json.dumps(body).encode())
        next(line for line in stream if b'"name":"long"' in line)
    with stream:
        events = Response(stream.status, stream.headers, stream.read().decode()).events()
    assert events[-1]["type"] == "error" and not any(
        e == {"type": "content_block_stop", "index": 0} for e in events
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_number_that_was_cut_off_makes_no_tool_use(echo_server, qwen, stream):
    script = call(days=12345)
    body = request_body(MESSAGES, qwen.name, user(qwen.message(script + END)), stream=stream)
    text = echo_server.post(MESSAGES, body | {"max_tokens": qwen.count(script.partition("345")[0])}).text
    assert '"max_tokens"' in text and "tool_use" not in text


@pytest.mark.parametrize("path", [MESSAGES, OLLAMA])
def test_deep_arguments_arrive_whole(echo_server, qwen, path):
    deep = "[" * 201 + "1e999" + "]" * 201
    messages = user(qwen.message(call(a="@").replace('"@"', deep) + END))
    assert f'{{"a":{deep}}}' in echo_server.post(path, request_body(path, qwen.name, messages, 500)).text


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_that_breaks_its_schema_ends_in_an_error(echo_server, qwen, stream):
    schema = {"properties": {"tags": {"type": "array", "uniqueItems": True}}}
    wanted = {"type": "json_schema", "json_schema": {"name": "tags", "schema": schema}}
    for tags, is_valid in (("[1,2]", True), ("[1,1]", False)):
        messages = user(qwen.message(f'{{"tags":{tags}}}{END}'))
        body = {"model": qwen.name, "messages": messages, "response_format": wanted, "stream": stream}
        text = echo_server.post(CHAT, body).text
        assert ('"finish_reason":"stop"' in text) == is_valid
        assert ("keyword 'uniqueItems' at /tags" in text) != is_valid


@every_dialect
def test_a_budget(echo_server, qwen, path):
    messages = user(qwen.message("<think>" + "0123456789" * 3 + END))
    assert (
        '"01234"' in echo_server.post(path, request_body(path, qwen.name, messages, thinking_budget=5)).text
    )


@every_dialect
def test_only_the_newest_image_is_refused(echo_server, qwen, path):
    pasted = {"role": "user"} | WITH_IMAGE[path]
    refused = echo_server.post(path, request_body(path, qwen.name, [pasted], stream=True))
    assert refused.status == 400
    assert error_message(path, refused).startswith("Could not process image")  # Claude Code then drops it

    later = [pasted, {"role": "assistant", "content": "No."}, *user(qwen.message(f"Fine.{END}"))]
    assert '"Fine."' in echo_server.post(path, request_body(path, qwen.name, later)).text


@every_dialect
def test_an_image_in_a_tool_result_is_a_placeholder(echo_server, qwen, path):
    image = WITH_IMAGE[path]
    past = {
        "role": "assistant",
        "tool_calls": [{"id": "a", "function": {"name": "weather", "arguments": {}}}],
    }
    turns = {
        CHAT: [past, {"role": "tool", "tool_call_id": "a"} | image],
        MESSAGES: [
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "a", "name": "weather", "input": {}}],
            },
            *user([{"type": "tool_result", "tool_use_id": "a"} | image]),
        ],
        RESPONSES: [
            {"type": "function_call", "call_id": "a", "name": "weather", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": image["content"]},
        ],
        OLLAMA: [past, {"role": "tool"} | image],
    }[path]
    # The echo model repeats its prompt, so the reply shows what it was given.
    response = echo_server.post(path, request_body(path, qwen.name, [*user("_" * 600), *turns], 512))
    assert "[image omitted: this model reads only text]" in response.text


@every_dialect
@pytest.mark.parametrize(
    ("model", "text", "status", "cause"),
    [("someone/unlisted", "Hi", 404, "someone/unlisted"), (None, "x" * 33_000, 400, "prompt is too long")],
    ids=["unknown model", "overflow"],
)
def test_a_refusal_comes_before_the_stream(echo_server, qwen, path, model, text, status, cause):
    response = echo_server.post(path, request_body(path, model or qwen.name, user(text), stream=True))
    assert response.status == status
    assert cause in error_message(path, response)


def test_a_quiet_stream_is_kept_alive_and_a_broken_one_ends_in_an_error(echo_server, qwen):
    def open_stream(path):
        # With no end marker, the reply is endless.
        body = request_body(path, qwen.name, user(qwen.message("on")), 30_000, stream=True, speculation=False)
        return urllib.request.urlopen(echo_server.url + path, json.dumps(body).encode())

    def is_ping(path, line):
        pings = {CHAT: b'"delta":{},', MESSAGES: b"ping", RESPONSES: b"in_progress", OLLAMA: b'"content":""'}
        return pings[path] in line

    def wait_for_ping(path):
        lines = iter(streams[path])
        next(line for line in lines if b"__" in line or b'"_"' in line)
        return any(is_ping(path, line) for line in lines)

    streams = {path: open_stream(path) for path in PATHS}
    status = echo_server.get("/admin/status").json
    wait_until(
        lambda: all(r["completion_tokens"] > 9 for r in echo_server.get("/admin/status").json()["requests"])
    )
    (pid,) = [model["pid"] for model in status()["models"] if model["name"] == qwen.name]
    (worker,) = [worker for worker in echo_server.workers() if worker.pid == pid]
    worker.suspend()
    try:
        with ThreadPoolExecutor() as threads:
            assert all(threads.map(wait_for_ping, PATHS))
    finally:
        worker.resume()

    for running in status()["requests"]:
        echo_server.post("/admin/cancel", {"id": running["id"]})
    endings = {}
    for path, stream in streams.items():
        with stream:
            endings[path] = json.loads(stream.read().strip().splitlines()[-1].removeprefix(b"data: "))
    assert endings[CHAT]["error"]["message"]
    assert endings[MESSAGES]["type"] == "error"
    assert endings[RESPONSES]["type"] == "response.failed"
    assert endings[OLLAMA]["error"]


@pytest.mark.parametrize(
    "ending", [', "days": oops}}\n</tool_call>', ', "days": '], ids=["malformed", "ended"]
)
def test_a_broken_call_is_the_same_text_everywhere(echo_server, qwen, ending):
    written = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"' + ending
    messages = user(qwen.message(written + END))
    replies = [echo_server.post(path, request_body(path, qwen.name, messages)).json() for path in PATHS]
    chat, message, response, line = replies
    text = chat["choices"][0]["message"]["content"]
    assert text.strip() == written.strip()
    assert (message["content"][-1]["text"], message["stop_reason"]) == (text, "end_turn")
    assert response["output"][-1]["content"][0]["text"] == text
    assert line["message"] == {"role": "assistant", "content": text}


@every_dialect
@pytest.mark.parametrize("field", [{"typical_p": 0.5}, {"min_tokens": -9}, {"temperature": True}], ids=str)
def test_a_field_that_cannot_be_honoured_is_named(echo_server, qwen, path, field):
    fields = {"options": field} if path == OLLAMA else field
    response = echo_server.post(path, request_body(path, qwen.name, user("Hi"), 1, **fields))
    assert response.status == 400
    assert next(iter(field)) in error_message(path, response)
