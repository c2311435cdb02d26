"""In every dialect, a reply that is sent back as it came is found in the cache, though it was rewritten."""

import pytest

from support.dialects import ANTHROPIC_TOOLS, CHAT_TOOLS, END, RESPONSES_TOOLS, call, user
from support.server import Server, wait_until

CHAT, MESSAGES, RESPONSES, OLLAMA = PATHS = (
    "/v1/chat/completions",
    "/v1/messages",
    "/v1/responses",
    "/api/chat",
)
TEXT = 'It is "sunny" <b>in Tromsø</b>,\n\nand   ' + "very " * 20 + "warm.\n"


@pytest.fixture(scope="module")
def server(tmp_path_factory, qwen):
    with Server(tmp_path_factory.mktemp("ahead"), qwen.folder, "--no-speculation") as server:
        wait_until(lambda: server.card(qwen.name)["stats"])
        yield server


def exchange(server, path, model, messages, limit=400):
    """Returns the reply as the dialect's messages, and what each of its calls is answered with."""
    if path == RESPONSES:
        body = {"input": messages, "tools": RESPONSES_TOOLS, "max_output_tokens": limit}
        items = server.post(path, body | {"model": model}).json()["output"]
        calls = [item for item in items if item["type"] == "function_call"]
        return items, [
            {"type": "function_call_output", "call_id": c["call_id"], "output": "@"} for c in calls
        ]
    body = {"model": model, "messages": messages, "stream": False, "tools": CHAT_TOOLS, "max_tokens": limit}
    if path == MESSAGES:
        blocks = server.post(path, body | {"tools": ANTHROPIC_TOOLS}).json()["content"]
        uses = [block for block in blocks if block["type"] == "tool_use"]
        results = [
            user([{"type": "tool_result", "tool_use_id": use["id"], "content": "@"}])[0] for use in uses
        ]
        return [{"role": "assistant", "content": blocks}], results
    answer = server.post(path, body | {"options": {"num_predict": limit}} if path == OLLAMA else body).json()
    message = answer["message"] if path == OLLAMA else answer["choices"][0]["message"]
    calls = message.get("tool_calls") or []
    return [message], [{"role": "tool", "tool_call_id": each.get("id"), "content": "@"} for each in calls]


def counts(server):
    counters = server.get("/admin/status").json()["counters"]
    return counters["prompt_tokens"] - counters["cached_tokens"], counters["completion_tokens"]


def read_ahead(server, model):
    """All the tokens that the worker has read beyond what the requests account for, once it is at rest."""
    stats = wait_until(lambda: not (stats := server.card(model)["stats"])["live_bytes"] and stats)
    return stats["computed_tokens"] - sum(counts(server)) + server.status()["counters"]["requests"]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("ending", [TEXT, TEXT + call(city="Tromsø")], ids=["answer", "call"])
def test_the_next_turn_reads_only_what_is_new(server, qwen, path, ending):
    messages = user(path + qwen.message(f"<think>{len(ending)}</think>{ending}{END}"))
    before = read_ahead(server, qwen.name)
    reply, results = exchange(server, path, qwen.name, messages)
    wait_until(lambda: read_ahead(server, qwen.name) >= before + qwen.count(TEXT) * (1 + len(results)))
    unread, _ = counts(server)
    exchange(server, path, qwen.name, [*messages, *reply, *(results or user("Why?"))], limit=1)
    assert counts(server)[0] - unread < 30
