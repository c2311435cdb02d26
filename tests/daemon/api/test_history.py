"""Nothing in a conversation's history ends it, and tools that are loaded late keep its prefix."""

import pytest
from openai.types.responses import Response

from mlxd.daemon.api.anthropic.request import MessagesRequest
from mlxd.daemon.api.ollama.request import OllamaChatRequest
from mlxd.daemon.api.openai.chat_request import ChatRequest
from mlxd.daemon.api.responses.request import ResponsesRequest
from support.dialects import ANTHROPIC_TOOLS, END, RESPONSES_TOOLS, VERDICT, call, user

CHAT, MESSAGES, RESPONSES, OLLAMA = "/v1/chat/completions", "/v1/messages", "/v1/responses", "/api/chat"


def block(kind, **fields):
    return {"type": kind, **fields}


def turn(role, *blocks):
    return {"role": role, "content": list(blocks)}


def used(*content, name="weather"):
    use = block("tool_use", id="a", name=name, input={})
    return [
        turn("assistant", use),
        turn("user", block("tool_result", tool_use_id="a", content=list(content))),
    ]


def body(path, messages, **fields):
    limit = {"options": {"num_predict": 1}} if path == OLLAMA else {"max_tokens": 1}
    return {"input" if path == RESPONSES else "messages": messages, "stream": False} | limit | fields


def generation(path, messages, **fields):
    kinds = {
        CHAT: ChatRequest,
        MESSAGES: MessagesRequest,
        RESPONSES: ResponsesRequest,
        OLLAMA: OllamaChatRequest,
    }
    request = kinds[path].model_validate(body(path, messages, model="m", **fields))
    if path == RESPONSES:
        return request.generation(request.items(), request.toolbox(request.items()))
    return request.generation(request.prompt()) if path == OLLAMA else request.generation()


@pytest.fixture
def send(echo_server, qwen):
    def send(path, messages, **fields):
        return echo_server.post(path, body(path, messages, model=qwen.name, **fields))

    return send


@pytest.fixture
def prompt(player):
    """The text that the model is given, without the request for a reply."""
    frontend = player("qwen3.6").frontend

    def prompt(path, messages, **fields):
        asked = generation(path, messages, **fields)
        return frontend.detokenize(frontend.packed_tokens(asked.prompt, asked.thinking).tolist()).rpartition(
            "<|im_start|>"
        )[0]

    return prompt


WORDS = block("text", text="@words")
NEW = block("hologram", id="@secret", layers=[{"text": "@words", "data": "@secret"}])
OPAQUE = block("hologram", encrypted_content="@secret")
OMITTED = "[hologram omitted"
LATE = {"name": "verdict", "description": "@late", "input_schema": VERDICT}
ADDED = block("tool_addition", tool=block("tool_definition", definition=LATE))
REMOVED = block("tool_removal", tool=block("tool_reference", name="weather"))
HISTORIES = [
    *(
        (path, [turn(role, part)], shown)
        for path in (CHAT, MESSAGES, RESPONSES)
        for role in ("user", "assistant", "system")
        for part, shown in ((NEW, "@words"), (OPAQUE, OMITTED))
    ),
    *(
        (path, [{"role": "critic", "content": "@words"}], "@words")
        for path in (CHAT, MESSAGES, RESPONSES, OLLAMA)
    ),
    (CHAT, [turn("user", block("input_audio", input_audio={"data": "@secret"}))], "[audio omitted"),
    (CHAT, [{"role": "assistant", "function_call": {"name": "f"}}], "[message omitted"),
    (CHAT, [{"role": "assistant", "content": "@words", "tool_calls": [block("custom")]}], "@words"),
    (CHAT, [{"role": "tool", "content": "@words"}], "@words"),
    (CHAT, [turn("assistant", block("refusal", refusal="@words"))], "@words"),
    (MESSAGES, [turn("system", ADDED, REMOVED)], "@late"),
    (
        MESSAGES,
        [turn("assistant", block("compaction", content="@words", encrypted_content="@secret"))],
        "@words",
    ),
    (MESSAGES, [turn("assistant", block("compaction", content=None, tool_changes=[ADDED]))], "@late"),
    (
        MESSAGES,
        [turn("assistant", block("mcp_tool_use", id="a", name="f", input={}))],
        "[mcp_tool_use omitted",
    ),
    (MESSAGES, [turn("assistant", block("advisor_tool_result", content=WORDS))], "@words"),
    (MESSAGES, [turn("assistant", block("redacted_thinking", data="@secret"), WORDS)], "@words"),
    (MESSAGES, [turn("user", block("container_upload", file_id="@secret"))], "[uploaded file omitted"),
    (MESSAGES, [turn("user", block("tool_use", id="a", name="f"), WORDS)], "@words"),
    (MESSAGES, used(block("browser_state", tabs=[{"tab_id": "1", "title": "@words"}])), "@words"),
    (RESPONSES, [block("agent_message", author="/root", content=[WORDS, OPAQUE])], "/root:\n@words"),
    (RESPONSES, [block("function_call_output", output="@words")], "@words"),
    (RESPONSES, [block("compaction", encrypted_content="@secret")], "[compaction omitted"),
    (RESPONSES, [block("configuration_update", reasoning={"effort": "low"})], "Go."),
    (RESPONSES, [block("web_search_call", action={"query": "@words"})], "@words"),
    (RESPONSES, [NEW], "@words"),
]


@pytest.mark.parametrize(("path", "history", "shown"), HISTORIES)
def test_any_history_gives_its_text_or_a_note(prompt, send, path, history, shown):
    messages = [*user("Go."), *history, *user("And?")]
    text = prompt(path, messages)
    assert shown in text and "@secret" not in text
    assert send(path, messages).status == 200


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
def test_only_the_newest_message_is_refused(send, path):
    assert "Could not process hologram" in send(path, [turn("user", OPAQUE)]).text
    assert ".1.role: " in send(path, [*user("Hi"), {"role": "critic", "content": "Hm."}]).text
    assert send(path, [turn("user", NEW)]).status == 200


def answered(path, content):
    if path == MESSAGES:
        return [used()[0], turn("user", block("tool_result", tool_use_id="a", content=content))]
    if path == RESPONSES:
        asked = block("function_call", call_id="a", name="weather")
        return [asked, block("function_call_output", call_id="a", output=content)]
    asked = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "weather"}}]}
    return [asked, {"role": "tool", "tool_call_id": "a", "content": content}]


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES, OLLAMA])
@pytest.mark.parametrize(
    ("content", "text"),
    [
        ({"degrees": 31}, '{"degrees":31}'),
        (31, "31"),
        ([{"id": 1}], '[{"id":1}]'),
        (None, ""),
        ([WORDS, block("text", data="@secret")], "@words"),
    ],
)
def test_whatever_a_tool_returned_is_its_result_also_when_it_comes_last(path, content, text):
    for later in ([], user("And?")):
        result = generation(path, [*user("Go."), *answered(path, content), *later]).prompt.messages[2]
        assert (result.role, result.tool_call_id, result.content) == ("tool", "a", text)


@pytest.mark.parametrize(
    ("path", "last", "shown"),
    [
        (MESSAGES, turn("user", block("tool_result", tool_use_id="a"), OPAQUE), OMITTED),
        (MESSAGES, turn("user", block("tool_result", content="@words")), "@words"),
        (MESSAGES, turn("system", block("text"), WORDS), "@words"),
        (CHAT, {"role": "function", "name": "weather", "content": "@words"}, "@words"),
    ],
)
def test_what_an_agent_adds_last_is_not_refused(prompt, path, last, shown):
    assert shown in prompt(path, [*user("Go."), answered(path, "")[0], last])


def test_new_kinds_of_block_leave_a_system_prompt_and_a_thought_what_they_are():
    system, _ = generation(MESSAGES, user("Go."), system=[WORDS, OPAQUE]).prompt.messages
    assert system.content.startswith(f"@words\n{OMITTED}")
    items = [*user("Go."), block("reasoning", summary=[NEW]), *user("And?")]
    assert generation(RESPONSES, items).prompt.messages[1].reasoning == "@words"


def test_a_result_may_open_a_conversation(prompt):
    assert "The tool f returned:\n@words" in prompt(
        RESPONSES, [block("function_call_output", name="f", output="@words")]
    )


def test_unknown_items_are_stored_and_forgotten_ones_are_noted(send):
    first = send(RESPONSES, [OPAQUE, NEW, block("item_reference", id="msg_gone_0"), *user("Hi")]).json()
    second = send(RESPONSES, user("And?"), previous_response_id=first["id"]).json()
    assert second["usage"]["input_tokens"] > first["usage"]["input_tokens"]
    assert send(RESPONSES, [block("item_reference", id="msg_gone_0")]).status == 404


def test_the_latest_configuration_gives_the_effort():
    updates = [block("configuration_update", reasoning={"effort": each}) for each in ("high", "low", None)]
    assert (
        generation(RESPONSES, [*user("Hi"), *updates], reasoning={"effort": "max"}).thinking.effort == "low"
    )


def test_a_thought_in_its_own_message_joins_the_answer(send):
    messages = [*user("Hi"), {"role": "thinking", "content": "Hm."}, {"role": "assistant", "content": "Yes."}]
    _, answer, _ = generation(OLLAMA, [*messages, *user("And?")]).prompt.messages
    assert (answer.reasoning, answer.content) == ("Hm.", "Yes.")
    assert send(OLLAMA, [*messages, *user("And?")]).status == 200


DEFERRED = {"name": "verdict", "description": "@late", "parameters": VERDICT, "type": "function"}
SEARCH = block("tool_search", execution="client", description="Find tools.", parameters={"type": "object"})
TOOLS = {
    MESSAGES: [LATE | {"defer_loading": True}, *ANTHROPIC_TOOLS],
    RESPONSES: [DEFERRED | {"defer_loading": True}, SEARCH, *RESPONSES_TOOLS],
}
SEARCHED = [
    block("tool_search_call", call_id="a", execution="client", arguments={"query": "judge"}),
    block("tool_search_output", call_id="a", execution="client", tools=TOOLS[RESPONSES][:1]),
]


def callable_tools(path, messages, **fields):
    return {tool.name for tool in generation(path, messages, **{"tools": TOOLS[path]} | fields).prompt.tools}


@pytest.mark.parametrize(
    ("path", "loading"),
    [
        (MESSAGES, used(block("tool_reference", tool_name="verdict"))),
        (MESSAGES, [turn("system", block("tool_addition", tool=block("tool_reference", name="verdict")))]),
        (MESSAGES, [turn("system", ADDED)]),
        (RESPONSES, SEARCHED),
        (RESPONSES, [block("additional_tools", role="developer", tools=[DEFERRED])]),
    ],
)
def test_a_deferred_tool_joins_the_prompt_where_it_is_loaded(prompt, path, loading):
    before, after = (prompt(path, [*user("Go."), *more], tools=TOOLS[path]) for more in ([], loading * 2))
    assert "verdict" not in before and "verdict" not in callable_tools(path, user("Go."))
    assert after.startswith(before.removesuffix("<|im_end|>\n")) and after.count("@late") == 1
    assert "verdict" in callable_tools(path, [*user("Go."), *loading])


def test_a_removed_tool_stays_in_the_prefix_but_cannot_be_called(prompt, send):
    messages = [*user("Go."), turn("system", ADDED, REMOVED)]
    before, after = (prompt(MESSAGES, each, tools=ANTHROPIC_TOOLS) for each in (messages[:1], messages))
    assert after.startswith(before.removesuffix("<|im_end|>\n")) and "weather is not available" in after
    assert callable_tools(MESSAGES, messages) == {"verdict"}
    forced = send(MESSAGES, messages, tools=ANTHROPIC_TOOLS, tool_choice=block("tool", name="weather"))
    assert "'weather' is not among" in forced.text


@pytest.mark.parametrize(
    ("path", "hosted"), [(MESSAGES, "tool_search_tool_regex_20251119"), (RESPONSES, "tool_search")]
)
def test_tools_that_only_a_hosted_search_could_load_are_listed(prompt, path, hosted):
    assert "@late" in prompt(path, user("Go."), tools=[TOOLS[path][0], block(hosted)])


@pytest.mark.parametrize("order", [1, -1])
def test_a_tool_that_is_declared_twice_is_deferred_only_if_both_say_so(prompt, order):
    declared, added = [DEFERRED, DEFERRED | {"defer_loading": True}][::order]
    items = [block("additional_tools", role="developer", tools=[added]), *user("Go.")]
    assert prompt(RESPONSES, items, tools=[declared, SEARCH]).count("@late") == 1


def test_to_force_a_deferred_tool_loads_it(send):
    fields = {"tool_choice": block("tool", name="verdict"), "thinking": block("disabled"), "max_tokens": 99}
    (use,) = send(MESSAGES, user("Go."), tools=TOOLS[MESSAGES], **fields).json()["content"]
    assert (use["name"], list(use["input"])) == ("verdict", ["ok"])


def test_the_model_searches_for_a_tool_and_then_calls_it(send, qwen):
    fields = {"tools": TOOLS[RESPONSES], "max_tokens": 200}
    first = send(RESPONSES, user(qwen.message(call("tool_search", query="judge") + END)), **fields)
    first = Response.model_validate_json(first.text, strict=True)
    (search,) = first.output
    assert (search.type, search.arguments) == ("tool_search_call", {"query": "judge"})
    items = [SEARCHED[1] | {"call_id": search.call_id}, *user(qwen.message(call("verdict", ok=True) + END))]
    second = send(RESPONSES, items, previous_response_id=first.id, **fields).json()
    assert second["output"][0]["name"] == "verdict"
    assert second["usage"]["input_tokens_details"]["cached_tokens"] >= first.usage.input_tokens - 8
