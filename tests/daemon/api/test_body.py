import asyncio
import json
from types import SimpleNamespace

import jsonschema
import pytest

from mlxd.daemon.api import body as bodies
from mlxd.daemon.api.routes import ROUTES
from support.dialects import CHAT_TOOLS, END, user

CHAT = "/v1/chat/completions"


@pytest.mark.parametrize("route", [route for route in ROUTES if route.body], ids=lambda route: route.path)
def test_what_is_not_a_json_object_is_refused(echo_server, route):
    for body in (b"", b"{", b"[]", b"null", b"\xff", b'{"model": []}', b"[" * 100_000):
        response = echo_server.request(route.method, route.path, body)
        assert response.status == 400, (body[:20], response.text)
        assert response.json()["error"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": []}, "messages: List should have at least 1 item"),
        ({"messages": [{"role": "robot"}]}, "messages.0.role"),
        ({"messages": user([{"type": "text"}])}, "messages.0.content.0.text: Field required"),
        ({"messages": user([{"type": "hologram"}])}, "hologram"),
        ({"messages": ["Hi"]}, "messages.0: Input should be an object"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"max_tokens": 10**30}, "max_tokens"),
        ({"temperature": "hot"}, "temperature"),
        ({"temperature": "nan"}, "temperature"),
        ({"temperature": float("nan")}, "NaN"),
        ({"metadata": {"x": float("inf")}}, "infinite"),
        ({"metadata": {"x": 10**100}}, "over 100 digits"),
        ({"thinking_budget": True}, "thinking_budget: Input should be a number"),
        ({"seed": 2**64}, "seed"),
        ({"n": 1_000}, "n: "),
        ({"stop": ["x"] * 65}, "stop: List should have at most 64"),
        ({"logit_bias": {"x": 1}}, "logit_bias"),
        ({"top_logprobs": 2}, "logprobs: true"),
        ({"typical_p": 0.5}, "`typical_p` is not supported"),
        ({"functions": [{"name": "f"}]}, "`functions` is not supported"),
        ({"tools": CHAT_TOOLS * 2}, "more than one tool is named 'weather'"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": CHAT_TOOLS, "tool_choice": {"function": {"name": "g"}}}, "'g' is not among the tools"),
        ({"response_format": {"type": "json_schema"}}, "needs a `schema`"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one"),
        ({"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}}, "not both"),
        ({"continue_final_message": True}, "from the assistant"),
        ({"metadata": json.loads("[" * 101 + "]" * 101)}, "nested more than 100"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_is_named(echo_server, qwen, fields, cause):
    response = echo_server.post(CHAT, {"model": qwen.name, "messages": user("Hi"), "max_tokens": 1} | fields)
    assert response.status == 400
    assert cause in response.json()["error"]["message"]


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": None, "stop": None, "tools": None, "n": None, "stream": None},
        {"unheard_of": {"a": 1}, "typical_p": 1.0, "mirostat": 0},
        {"seed": 2**64 - 1, "top_k": -1},
        {"tools": [{"function": {"name": "f", "parameters": {"properties": {"n": {"maximum": 10**30}}}}}]},
        {"chat_template_kwargs": {"\ud83d": "\udc00"}},
    ],
    ids=["nulls", "harmless extras", "extremes", "huge bound in a schema", "lone surrogates"],
)
def test_odd_but_harmless_fields_are_taken(echo_server, qwen, fields):
    response = echo_server.post(
        CHAT, {"model": qwen.name, "messages": user(qwen.message(f"Hi{END}"))} | fields
    )
    assert response.json()["choices"][0]["message"]["content"] == "Hi"


def test_half_an_emoji_becomes_a_replacement_character(echo_server, qwen):
    body = "\ufeff".encode() + json.dumps({"model": qwen.name, "prompt": "a\ud83d 🤔"}).encode()
    assert echo_server.post("/tokenize", body).json()["tokens"] == qwen.tokenizer.encode("a\ufffd 🤔")


@pytest.mark.parametrize("cause", ["values", "arrays", "objects", "keys", "500000 keys"])
def test_too_many_values_are_refused(echo_server, cause):
    values = {"values": [0] * 2_300_000, "arrays": [[]] * 600_000}
    values |= {"objects": [{}] * 100_001, "keys": dict.fromkeys(range(10_001))}
    values["500000 keys"] = [dict.fromkeys(range(9_000))] * 56
    response = echo_server.post(CHAT, {"text": '\\"' * 50_001 + "\\", "x": values[cause]})
    assert response.status == 413
    assert cause in response.json()["error"]["message"]


@pytest.mark.parametrize(
    "extra",
    ['1,"[\\",[' * 1_200_000, [[7] * 500] * 2_048],
    ids=["punctuation in text", "a full batch of ids"],
)
def test_a_large_body_below_the_limits_is_read(echo_server, qwen, extra):
    assert echo_server.post("/tokenize", {"model": qwen.name, "prompt": "a", "x": extra}).status == 200


def test_huge_bodies_take_turns_and_a_stalled_one_shuts_no_other_out(monkeypatch):
    monkeypatch.setattr(bodies, "_HUGE_BYTES", 1)
    monkeypatch.setattr(bodies, "_HUGE_TURNS", asyncio.Semaphore(1))

    async def upload(stalls=False):
        async def chunks():
            yield b"{ "
            if stalls:
                await asyncio.Event().wait()
            yield b"}"

        content = SimpleNamespace(iter_any=chunks)
        request = SimpleNamespace(client_max_size=9, content_length=None, content=content)
        return await bodies.read_body(request, bodies.Body)

    async def crowd():
        stalled, waiting = asyncio.create_task(upload(stalls=True)), asyncio.create_task(upload())
        await asyncio.sleep(0)
        monkeypatch.setattr(bodies, "_TURN_WAIT_SECONDS", 0)
        assert await upload() == bodies.Body()
        assert not waiting.done()
        stalled.cancel()
        assert await waiting == bodies.Body()
        assert not bodies._HUGE_TURNS.locked()

    monkeypatch.setattr(bodies, "_TURN_WAIT_SECONDS", 600)
    asyncio.run(crowd())


def test_unknown_routes_and_methods_answer_in_the_dialect(echo_server):
    assert echo_server.get("/v1/messages/batches").json()["error"]["type"] == "not_found_error"
    assert "Not Found" in echo_server.get("/api/%ff").json()["error"]
    refused = echo_server.get(CHAT)
    assert (refused.status, refused.headers["Allow"]) == (405, "POST")


def test_the_openapi_document_describes_the_requests(echo_server):
    document = echo_server.get("/openapi.json").json()
    assert sum(map(len, document["paths"].values())) == len(ROUTES)
    reference = document["paths"][CHAT]["post"]["requestBody"]["content"]["application/json"]["schema"]
    validator = jsonschema.Draft202012Validator(document | reference)
    assert validator.is_valid({"model": "m", "messages": user("Hi"), "tools": CHAT_TOOLS, "max_tokens": 1})
    assert not validator.is_valid({"model": "m", "messages": []})
    assert not validator.is_valid({"model": "m", "messages": user("Hi"), "max_tokens": 0})


@pytest.mark.parametrize("route", [CHAT, "/v1/messages/count_tokens", "/api/chat"])
def test_a_prompt_of_too_many_bytes_is_too_long_for_any_model(echo_server, qwen, route):
    response = echo_server.post(route, {"model": qwen.name, "messages": user("a" * 8_000_000)})
    assert response.status == 400
    assert "prompt is too long" in response.text and "8000000 maximum" in response.text


def test_the_arguments_of_calls_are_limited_together_like_a_body(echo_server, qwen):
    function = {"name": "f", "arguments": json.dumps({"a": [{}] * 1_000})}
    calls = [{"id": str(number), "type": "function", "function": function} for number in range(101)]
    messages = [*user("Hi"), {"role": "assistant", "tool_calls": calls}]
    response = echo_server.post(CHAT, {"model": qwen.name, "messages": messages})
    assert response.status == 413
    assert "calls and template arguments has over 100000 objects" in response.text


def with_values(qwen, place, values):
    function = {"name": "f", "arguments": json.dumps({"a": values})}
    call = {"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": function}]}
    fields = {
        "tools": [{"type": "function", "function": {"name": "f", "parameters": {"enum": values}}}],
        "chat_template_kwargs": {"a": values},
        "messages": [*user("Hi"), call, {"role": "tool", "tool_call_id": "a", "content": "Done"}],
    }
    return {"model": qwen.name, "messages": user("Hi"), place: fields[place]}


@pytest.mark.parametrize("place", ["tools", "chat_template_kwargs", "messages"])
def test_too_many_values_are_refused_before_rendering(echo_server, qwen, place):
    response = echo_server.post(CHAT, with_values(qwen, place, [0] * 250_002))
    assert response.status == 413 and "250000 values" in response.text


def test_punctuation_in_a_file_that_an_agent_wrote_is_not_counted_as_values(echo_server, qwen):
    assert echo_server.post("/tokenize", with_values(qwen, "messages", "{a, [b" * 90_000)).status == 200


def test_too_many_texts_are_not_blamed_on_their_type(echo_server):
    response = echo_server.post("/v1/embeddings", {"input": ["a"] * 2_049})
    assert "input: List should have at most 2048 items" in response.json()["error"]["message"]
