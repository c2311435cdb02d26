import json

import ollama
import pytest
from safetensors.numpy import load_file

from mlxd.daemon.api.ollama.request import OllamaChatRequest
from support.dialects import CHAT_TOOLS, END, VERDICT, call, user
from support.server import wait_until


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def chat(request, ollama_sdk, qwen):
    """The last line, with the whole message in it."""

    def ask(messages, **fields):
        messages = user(qwen.message(messages)) if isinstance(messages, str) else messages
        reply = ollama_sdk.chat(qwen.name, messages, stream=request.param, **fields)
        *lines, last = list(reply) if request.param else [reply]
        assert last.done and not any(line.done for line in lines)
        parts = [line.message for line in (*lines, last)]
        last.message = ollama.Message(
            role="assistant",
            content="".join(part.content for part in parts),
            thinking="".join(part.thinking or "" for part in parts),
            tool_calls=[use for part in parts for use in part.tool_calls or ()],
        )
        return last

    return ask


def test_a_tool_loop_with_thinking(chat, qwen):
    messages = user(qwen.message(f"<think>\nAsk them.\n</think>\n\n{call(city='Oslo', days=2)}{END}"))
    first = chat(messages, tools=CHAT_TOOLS, think=True)
    assert first.message.thinking == "Ask them."
    assert [use.function.arguments for use in first.message.tool_calls] == [{"city": "Oslo", "days": 2}]

    messages += [
        first.message,
        {"role": "tool", "tool_name": "weather", "content": qwen.tool_result(f"Rain.{END}")},
    ]
    second = chat(messages, tools=CHAT_TOOLS, think=True)
    assert (second.message.content, second.done_reason) == ("Rain.", "stop")
    assert second.prompt_eval_count > first.prompt_eval_count + first.eval_count
    assert second.total_duration > second.eval_duration > 0


def test_it_streams_by_default_and_matches_the_sdk_types_strictly(echo_server, qwen):
    messages = user(qwen.message(f"<think>Hm.</think>Wait.\n{call(city='Oslo')}{END}"))
    body = {"model": f"{qwen.name}:latest", "messages": messages, "tools": CHAT_TOOLS, "logprobs": True}
    response = echo_server.post("/api/chat", body)
    assert response.headers["Content-Type"] == "application/x-ndjson"
    lines = [
        ollama.ChatResponse.model_validate_json(line, strict=True) for line in response.text.splitlines()
    ]
    assert "".join(entry.token for line in lines for entry in line.logprobs or ()).strip() == "Hm.Wait."


def test_options(chat):
    cut = chat(f"0123456789{END}", options={"num_predict": 4, "num_ctx": 256, "seed": -1})
    assert (cut.message.content, cut.done_reason) == ("0123", "length")
    assert chat(f"one STOP two{END}", options={"stop": ["STOP"], "num_predict": -1}).message.content == "one "


def test_format(chat, qwen):
    messages = user(qwen.message(f"No.{END}", enable_thinking=False))
    assert list(json.loads(chat(messages, think=False, format=VERDICT).message.content)) == ["ok"]
    assert chat(messages, think=False, format="json", options={"num_predict": 20}).message.content[0] == "{"


def test_generate(ollama_sdk, qwen):
    reply = ollama_sdk.generate(qwen.name, qwen.message(f"<think>Hm.</think>Hi{END}"), system="Be brief.")
    assert (reply.thinking, reply.response) == ("Hm.", "Hi")
    lines = ollama_sdk.generate(qwen.name, qwen.prompt(f" raw{END}"), raw=True, stream=True)
    assert "".join(line.response for line in lines) == " raw"


def test_an_empty_request_loads_or_unloads(ollama_sdk, scripter):
    name = scripter("gemma4").name

    def loaded():
        return {model.model: model for model in ollama_sdk.ps().models}

    assert ollama_sdk.generate(name, keep_alive="1h30m").done_reason == "load"
    assert loaded()[name].context_length == 32768
    capabilities = ollama_sdk.show(name).capabilities
    assert ollama_sdk.chat(name, keep_alive=0).done_reason == "unload"
    wait_until(lambda: name not in loaded())
    assert ollama_sdk.show(name).capabilities == capabilities == ["completion", "tools", "thinking"]


def test_the_time_of_loading_leaves_out_the_prefill(ollama_sdk, qwen):
    reply = ollama_sdk.chat(qwen.name, user(qwen.message(f"Timed{END}")))
    parts = reply.load_duration, reply.prompt_eval_duration, reply.eval_duration
    assert min(parts) > 0 and sum(parts) == reply.total_duration


def test_the_model_list(ollama_sdk, echo_server, qwen):
    assert qwen.name in [model.model for model in ollama_sdk.list().models]
    weights = load_file(qwen.folder / "model.safetensors")
    count = sum(tensor.size for tensor in weights.values())
    listed = next(model for model in ollama_sdk.list().models if model.model == qwen.name)
    assert listed.details.parameter_size == f"{count / 1e6:.2f}M"
    assert ".Suffix" not in ollama_sdk.show(qwen.name).template
    assert ollama_sdk.show(qwen.name).modelinfo == {
        "general.parameter_count": count,
        "qwen3.embedding_length": weights["model.norm.weight"].size,
        "general.architecture": "qwen3",
        "qwen3.context_length": 32768,
    }
    assert echo_server.post("/api/show", {"model": qwen.name}).json()["chat_format"] == {
        "thought": "<think>\n…\n</think>\n\n",
        "layout": "JSON",
        "call": '<tool_call>\n{"name": "NAME", "arguments": {"KEY": "VALUE"}}\n</tool_call>',
    }
    assert ollama_sdk.pull(qwen.name).status == "success"
    assert echo_server.get("/api/version").json()["version"].count(".") == 2
    assert echo_server.request("HEAD", "/").status == 200


@pytest.mark.parametrize(
    ("given", "seconds"),
    [(30, 30), ("30", 30), ("1h30m", 5400), ("1.5s", 1.5), ("250ms", 0.25), ("-1m", -60)],
)
def test_keep_alive_spellings(given, seconds):
    assert OllamaChatRequest.model_validate({"model": "m", "keep_alive": given}).keep_alive == seconds


def test_results_are_matched_to_calls_by_name():
    calls = [{"function": {"name": name, "arguments": {}}} for name in ("a", "b", "a")]
    results = [{"role": "tool", "tool_name": name} for name in ("b", "a", "a")]
    messages = [*user("Go"), {"role": "assistant", "tool_calls": calls}, *results]
    _, turn, *answers = (
        OllamaChatRequest.model_validate({"model": "m", "messages": messages}).prompt().messages
    )
    assert [answer.tool_call_id for answer in answers] == [turn.tool_calls[i].id for i in (1, 0, 2)]


def test_generate_carries_on_from_a_context(ollama_sdk, qwen):
    question, again = qwen.message(f"<think>Hm.</think>Héllo{END}"), qwen.message(f"Bye{END}")
    *_, last = ollama_sdk.generate(qwen.name, question, system="Be brief.", stream=True)
    second = ollama_sdk.generate(qwen.name, again, context=last.context)
    turns = zip(("system", "user", "assistant", "user"), ("Be brief.", question, "Héllo", again), strict=True)
    as_chat = ollama_sdk.chat(qwen.name, [{"role": role, "content": text} for role, text in turns])
    assert (second.response, second.prompt_eval_count) == ("Bye", as_chat.prompt_eval_count)
    for foreign in ([1, 2, 3], [151_644], [-1]):
        with pytest.raises(ollama.ResponseError, match="context: "):
            ollama_sdk.generate(qwen.name, "Hi", context=foreign)


def test_the_empty_fields_of_go_clients_are_taken(echo_server, qwen):
    for names in ({"model": "", "name": qwen.name}, {"model": qwen.name, "name": ""}):
        assert echo_server.post("/api/show", names | {"options": None}).status == 200
    messages = [{"role": "User", "content": qwen.message(call(city="Oslo") + END)}]
    tools = [CHAT_TOOLS[0] | {"type": ""}]
    body = {"model": qwen.name, "messages": messages, "tools": tools, "stream": False}
    assert echo_server.post("/api/chat", body).json()["message"]["tool_calls"]
