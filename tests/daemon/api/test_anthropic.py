import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from support.dialects import ANTHROPIC_TOOLS, END, VERDICT, call, user

THINKING = {"type": "enabled", "budget_tokens": 1024}


@pytest.fixture(params=["whole", "streamed"])
def ask(request, anthropic_sdk, qwen):
    def ask(messages, **fields):
        messages = user(qwen.message(messages)) if isinstance(messages, str) else messages
        arguments = {"model": qwen.name, "messages": messages, "max_tokens": 300} | fields
        if request.param == "whole":
            return anthropic_sdk.messages.create(**arguments)
        with anthropic_sdk.messages.stream(**arguments) as stream:
            return stream.get_final_message()

    return ask


@pytest.fixture
def count(anthropic_sdk, qwen):
    def count(messages, **fields):
        return anthropic_sdk.messages.count_tokens(model=qwen.name, messages=messages, **fields).input_tokens

    return count


def prompt_tokens(usage):
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_tool_loop_with_thinking(ask, count, qwen, display):
    settings = {"tools": ANTHROPIC_TOOLS, "thinking": THINKING | {"display": display}}
    messages = user(qwen.message(f"<think>\nAsk them.\n</think>\n\nWait.\n{call(city='Oslo')}{END}"))
    first = ask(messages, **settings)
    thought, text, use = first.content
    assert thought.thinking == ("" if display == "omitted" else "Ask them.")
    assert (text.text, use.name, use.input, first.stop_reason) == (
        "Wait.",
        "weather",
        {"city": "Oslo"},
        "tool_use",
    )

    result = {"type": "tool_result", "tool_use_id": use.id, "content": qwen.tool_result(f"Rain.{END}")}
    history = [*messages, {"role": "assistant", "content": first.content}, *user([result])]
    second = ask(history, **settings)
    assert ([block.text for block in second.content], second.stop_reason) == (["Rain."], "end_turn")
    assert prompt_tokens(second.usage) == count(history, **settings)
    # Only a prompt that holds the thought again can reuse the first reply's tokens.
    assert second.usage.cache_read_input_tokens > prompt_tokens(first.usage) + 10


def test_replies_match_the_sdk_types_strictly(echo_server, qwen):
    script = f"<think>Hm.</think>Wait.\n{call(city='Oslo')}{END}"
    body = {"model": qwen.name, "messages": user(qwen.message(script)), "tools": ANTHROPIC_TOOLS}
    Message.model_validate_json(echo_server.post("/v1/messages", body).text, strict=True)
    events = echo_server.post("/v1/messages?beta=true", body | {"stream": True}).events()
    events = [event for event in events if event["type"] != "ping"]  # any two quiet seconds add one
    pydantic.TypeAdapter(list[RawMessageStreamEvent]).validate_python(events, strict=True)
    outline = [event["type"] for event in events if event["type"] != "content_block_delta"]
    blocks = ["content_block_start", "content_block_stop"] * 3
    assert outline == ["message_start", *blocks, "message_delta", "message_stop"]


def test_stop_sequences_and_limits(ask):
    stopped = ask(f"one STOP two{END}", stop_sequences=["STOP"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "one ",
        "stop_sequence",
        "STOP",
    )
    assert ask(f"0123456789{END}", max_tokens=3).stop_reason == "max_tokens"


def test_a_thinking_budget(ask):
    reply = ask("<think>" + "0123456789" * 3 + END, thinking={"type": "enabled", "budget_tokens": 5})
    assert reply.content[0].thinking == "01234"


def test_prefill_is_continued(ask, qwen):
    prefill = {"role": "assistant", "content": qwen.prompt(f" and on.{END}")}
    assert [block.text for block in ask([*user("Go"), prefill]).content] == [" and on."]


def test_structured_output_and_forced_tools(ask, qwen):
    messages, off = user(qwen.message(f"No.{END}", enable_thinking=False)), {"type": "disabled"}
    output_config = {"format": {"type": "json_schema", "schema": {"const": "yes"}}}
    assert ask(messages, thinking=off, output_config=output_config).content[0].text == '"yes"'
    tools = [*ANTHROPIC_TOOLS, {"name": "verdict", "input_schema": VERDICT}]
    choice = {"type": "tool", "name": "verdict", "disable_parallel_tool_use": True}
    (use,) = ask(messages, thinking=off, tools=tools, tool_choice=choice).content
    assert (use.name, list(use.input)) == ("verdict", ["ok"])


def test_the_billing_line_does_not_defeat_the_cache(ask, qwen):
    def usage(version):
        lines = (f"x-anthropic-billing-header: cc_version={version};", "Be brief. " * 50)
        return ask(f"Hi{END}", system=[{"type": "text", "text": line} for line in lines]).usage

    usage("1.a")
    assert usage("1.b").input_tokens < 20


def test_a_late_system_message_reads_alike_as_text_and_as_blocks(count):
    def with_system(content):
        return count([*user("Hi"), {"role": "system", "content": content}])

    block = {"type": "text", "text": "Be kind.", "cache_control": {"type": "ephemeral"}}
    assert with_system("Be kind.") == with_system([block]) > count(user("Hi"))


def test_hosted_tools_are_left_out(count):
    search = {"type": "web_search_20250305", "name": "web_search"}
    assert count(user("Hi"), tools=[*ANTHROPIC_TOOLS, search]) == count(user("Hi"), tools=ANTHROPIC_TOOLS)


def test_an_overflow_has_the_words_that_make_an_agent_compact(ask):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        ask(user("x" * 33_000))
    error = refusal.value.body["error"]
    assert error["type"] == "invalid_request_error"
    assert error["message"].startswith("prompt is too long: 330")


def test_a_tool_with_a_schema_is_kept_whatever_its_type(count):
    typed = [tool | {"type": "function"} for tool in ANTHROPIC_TOOLS]
    assert count(user("Hi"), tools=typed) == count(user("Hi"), tools=ANTHROPIC_TOOLS)


def test_claude_code_switches_thinking_off_by_leaving_it_out(count):
    as_agent = {"extra_headers": {"X-Claude-Code-Session-Id": "1"}, "output_config": {"effort": "high"}}
    off, on = count(user("Hi"), thinking={"type": "disabled"}), count(user("Hi"))
    assert count(user("Hi"), **as_agent) == off != on
    assert count(user("Hi"), thinking={"type": "adaptive"}, **as_agent) == on


@pytest.mark.parametrize("key", ["thinking", "signature"])
def test_a_bad_key_of_a_block_is_named(count, key):
    with pytest.raises(anthropic.BadRequestError, match=f"messages.0.content.0.{key}: "):
        count([{"role": "assistant", "content": [{"type": "thinking", "thinking": "", key: 1}]}])
