import json

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from support.dialects import CHAT_TOOLS, END, call, user
from support.pacing import drafts_are_free
from support.server import Server

THOUGHT = f"<think>\nHm.\n</think>\n\nIt is 4.{END}"
DIGITS = "<think>" + "0123456789" * 4 + END


@pytest.fixture(params=["whole", "streamed"])
def chat(request, openai_sdk, qwen):
    """Asks through the SDK, and returns a completion either way."""

    def ask(messages, **fields):
        messages = user(qwen.message(messages)) if isinstance(messages, str) else messages
        arguments = {"model": qwen.name, "messages": messages, "extra_body": {"max_tokens": 300} | fields}
        if request.param == "whole":
            return openai_sdk.chat.completions.create(**arguments)
        with openai_sdk.chat.completions.stream(
            **arguments, stream_options={"include_usage": True}
        ) as stream:
            stream.until_done()
            return stream.current_completion_snapshot

    return ask


def said(completion):
    message = completion.choices[0].message
    return getattr(message, "reasoning_content", None), message.content


def test_a_tool_loop_with_thinking(chat, qwen):
    messages = user(
        qwen.message(f"<think>Ask.</think>Checking.\n{call(city='Oslo')}\n{call(city='東京')}{END}")
    )
    first = chat(messages, tools=CHAT_TOOLS)
    calls = first.choices[0].message.tool_calls
    assert said(first) == ("Ask.", "Checking.")
    assert [json.loads(c.function.arguments) for c in calls] == [{"city": "Oslo"}, {"city": "東京"}]
    assert first.choices[0].finish_reason == "tool_calls"
    assert calls[0].id != calls[1].id

    messages += [
        first.choices[0].message.model_dump(),
        {"role": "tool", "tool_call_id": calls[0].id, "content": "Rain"},
        {"role": "tool", "tool_call_id": calls[1].id, "content": qwen.tool_result(THOUGHT)},
    ]
    second = chat(messages, tools=CHAT_TOOLS)
    assert said(second) == ("Hm.", "It is 4.")
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - 20


def test_replies_match_the_sdk_types_strictly(echo_server, qwen):
    body = {
        "model": qwen.name,
        "messages": user(qwen.message(f"<think>Hm.</think>Hi\n{call(city='Oslo')}{END}")),
        "tools": CHAT_TOOLS,
        "logprobs": True,
        "top_logprobs": 2,
    }
    ChatCompletion.model_validate_json(echo_server.post("/v1/chat/completions", body).text, strict=True)
    streamed = echo_server.post(
        "/v1/chat/completions", body | {"stream": True, "stream_options": {"include_usage": True}}
    )
    *chunks, last = [ChatCompletionChunk.model_validate(event, strict=True) for event in streamed.events()]
    assert streamed.text.endswith("data: [DONE]\n\n")
    assert {chunk.id for chunk in chunks} == {last.id}
    assert all(chunk.usage is None for chunk in chunks)
    assert last.choices == []
    assert last.timings["predicted_n"] == last.usage.completion_tokens
    assert last.timings["cache_n"] + last.timings["prompt_n"] == last.usage.prompt_tokens
    assert 0 <= last.timings["draft_n_accepted"] <= last.timings["draft_n"]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ("Hm.", "It is 4.")),
        ({"reasoning_format": "raw"}, (None, "<think>Hm.</think>It is 4.")),
        ({"reasoning_format": "hidden"}, (None, "It is 4.")),
        ({"reasoning": {"exclude": True}}, (None, "It is 4.")),
    ],
)
def test_reasoning_formats(chat, fields, expected):
    completion = chat(THOUGHT, **fields)
    assert said(completion) == expected
    assert completion.usage.completion_tokens_details.reasoning_tokens >= 3


def test_a_server_default_of_raw_supplies_the_tag_that_the_template_wrote(tmp_path, scripter):
    model = scripter("qwen3.6")
    body = {"model": model.name, "messages": user(model.message(f"Hm.\n</think>\n\nHi{END}"))}
    with Server(tmp_path, model.folder, config='[defaults]\nreasoning_format = "raw"') as server:
        variants = ({}, {"reasoning_format": "parsed"}, {"max_tokens": 2})
        replies = [server.post("/v1/chat/completions", body | fields).json() for fields in variants]
    contents = [reply["choices"][0]["message"]["content"] for reply in replies]
    assert contents == ["<think>Hm.</think>Hi", "Hi", "<think>Hm</think>"]


def test_a_raw_reply_in_the_history_renders_like_a_parsed_one(echo_server, qwen):
    def tokens(**assistant):
        past = {"id": "a", "function": {"name": "weather", "arguments": "{}"}}
        turn = {"role": "assistant", "tool_calls": [past], **assistant}
        messages = [*user("Hi"), turn, {"role": "tool", "tool_call_id": "a", "content": "Rain"}]
        return echo_server.post("/tokenize", {"model": qwen.name, "messages": messages}).json()["tokens"]

    parsed = tokens(content="Wait.", reasoning_content="Hm.")
    assert tokens(content="<think>Hm.</think>Wait.") == parsed
    assert tokens(content="<think>\nHm.\n</think>\n\nWait.") == parsed
    assert tokens(content="Wait.") != parsed


@pytest.mark.parametrize(
    "budget",
    [
        {"thinking_token_budget": 7},
        {"thinking_budget": 7},
        {"thinking_budget_tokens": 7},
        {"reasoning_budget_tokens": 7},
        {"reasoning_max_tokens": 7},
        {"reasoning": {"max_tokens": 7}},
        {"custom_params": {"thinking_budget": 7}},
        {"thinking": {"type": "enabled", "budget_tokens": 7}},
    ],
)
def test_every_spelling_of_a_budget(openai_sdk, qwen, budget):
    messages = user(qwen.message(DIGITS))
    completion = openai_sdk.chat.completions.create(model=qwen.name, messages=messages, extra_body=budget)
    assert said(completion)[0] == "0123456"


@pytest.mark.parametrize(
    "off",
    [
        {"reasoning_effort": "none"},
        {"enable_thinking": False},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"reasoning": {"enabled": False}},
        {"reasoning_effort": "high", "enable_thinking": False},
    ],
)
def test_every_way_to_switch_thinking_off(chat, qwen, off):
    assert said(chat(user(qwen.message(f"12{END}", enable_thinking=False)), **off)) == (None, "12")


def test_several_choices_count_the_prompt_once(chat):
    one, three = chat(f"Hi{END}"), chat(f"Hi{END}", n=3)
    assert [(choice.index, choice.message.content) for choice in three.choices] == [
        (i, "Hi") for i in range(3)
    ]
    assert three.usage.prompt_tokens == one.usage.prompt_tokens
    assert three.usage.completion_tokens == 3 * one.usage.completion_tokens


@pytest.mark.parametrize("reasoning_format", ["parsed", "hidden"])
def test_logprobs_spell_the_content(chat, reasoning_format):
    completion = chat(
        f"<think>Hm.</think>né{END}", logprobs=True, top_logprobs=3, reasoning_format=reasoning_format
    )
    entries = completion.choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == "né"
    assert all(len(entry.top_logprobs) == 3 and entry.logprob <= 0 for entry in entries)


def test_limits_and_stops(chat):
    cut = chat(f"0123456789{END}", max_completion_tokens=4)
    assert (said(cut)[1], cut.choices[0].finish_reason) == ("0123", "length")
    assert said(chat(f"one STOP two{END}", stop="STOP"))[1] == "one "


def test_parse_with_a_pydantic_model(openai_sdk, qwen):
    class Verdict(pydantic.BaseModel):
        ok: bool

    messages = user(qwen.message(f'<think>Hm.</think>{{"ok": true}}{END}'))
    completion = openai_sdk.chat.completions.parse(
        model=qwen.name, messages=messages, response_format=Verdict
    )
    assert completion.choices[0].message.parsed == Verdict(ok=True)


@pytest.mark.parametrize(
    "constraint",
    [{"regex": "yes"}, {"choice": ["yes"]}, {"grammar": 'start: "yes"'}],
    ids=lambda c: next(iter(c)),
)
def test_structured_outputs_hold_against_the_model(chat, qwen, constraint):
    messages = user(qwen.message(f"No.{END}", enable_thinking=False))
    assert said(chat(messages, structured_outputs=constraint, enable_thinking=False))[1] == "yes"


def test_one_token_has_no_speed(openai_sdk, qwen):
    timings = openai_sdk.chat.completions.create(model=qwen.name, messages=user("Hi"), max_tokens=1).timings
    assert (timings["predicted_n"], timings["predicted_per_second"]) == (1, 0)


def test_a_worker_does_not_warn_of_pytorch(chat, echo_server):
    chat(f"Hi{END}")
    assert "PyTorch" not in echo_server.output()


def test_allowed_tools_must_be_offered(chat):
    allowed = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "absent"}}]}
    with pytest.raises(openai.BadRequestError, match="absent"):
        chat("Hi", tools=CHAT_TOOLS, tool_choice={"type": "allowed_tools", "allowed_tools": allowed})


def test_a_named_tool_is_forced(chat, qwen):
    city = {"type": "object", "required": ["city"], "properties": {"city": {"const": "Oslo"}}}
    other = {
        "type": "function",
        "function": {"name": "other", "parameters": city | {"additionalProperties": False}},
    }
    messages = user(qwen.message(f"No.{END}", enable_thinking=False))
    choice = {"type": "function", "function": {"name": "other"}}
    completion = chat(messages, tools=[*CHAT_TOOLS, other], tool_choice=choice, enable_thinking=False)
    assert [c.function.name for c in completion.choices[0].message.tool_calls] == ["other"]


def test_a_prediction_is_counted_and_changes_nothing(chat):
    text = "0123456789abcdefghijklmnopqrstuvwxyz"
    prediction = {"type": "content", "content": [{"type": "text", "text": text}]}
    predicted, plain = chat(text + END, prediction=prediction), chat(text + END, speculation=False)
    assert said(predicted) == said(plain) == (None, text)
    assert predicted.usage.completion_tokens_details.accepted_prediction_tokens > 0


def test_speculation_can_be_switched_off_for_one_request(echo_server, qwen):
    text = "0123456789abcdefghijklmnopqrstuvwxyz"
    body = {"model": qwen.name, "messages": user(qwen.message(text + END)), "prediction": {"content": text}}
    with drafts_are_free(echo_server):
        on, off = (
            echo_server.post("/v1/chat/completions", body | {"speculation": s}).json() for s in (True, False)
        )
    assert on["timings"]["draft_n"] > off["timings"]["draft_n"] == 0


def test_models(openai_sdk, anthropic_sdk, qwen):
    assert qwen.name in [model.id for model in openai_sdk.models.list()]
    assert qwen.name in [model.id for model in anthropic_sdk.models.list()]
    assert openai_sdk.models.retrieve(qwen.name).context_length == 32768
    with pytest.raises(openai.NotFoundError) as refusal:
        openai_sdk.models.retrieve("someone/unlisted")
    assert refusal.value.code == "model_not_found"
