import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from mlxd.daemon.api.responses.items import MessageItem
from mlxd.daemon.api.responses.store import ResponseStore
from mlxd.protocol.errors import RequestError
from support.dialects import END, FUNCTION, RESPONSES_TOOLS, call, user

CALLING = f"<think>\nAsk them.\n</think>\n\nWait.\n{call(city='Oslo')}{END}"
PATCH = {
    "type": "custom",
    "name": "patch",
    "description": "Edit",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}


def namespace(name):
    return {"type": "namespace", "name": name, "description": "Sky", "tools": RESPONSES_TOOLS}


@pytest.fixture(params=["whole", "streamed"])
def respond(request, openai_sdk, qwen):
    def respond(input, **fields):
        arguments = {"model": qwen.name, "input": input, "max_output_tokens": 300} | fields
        if request.param == "whole":
            return openai_sdk.responses.create(**arguments)
        with openai_sdk.responses.stream(**arguments) as stream:
            return stream.get_final_response()

    return respond


@pytest.mark.parametrize("history", ["resent", "sealed", "stored", "referenced"])
def test_a_tool_loop_with_thinking(respond, qwen, history):
    question = user(qwen.message(CALLING))
    first = respond(question, tools=RESPONSES_TOOLS, include=["reasoning.encrypted_content"])
    thought, _, use = first.output
    assert (thought.content[0].text, first.output_text) == ("Ask them.", "Wait.")
    assert (use.name, json.loads(use.arguments)) == ("weather", {"city": "Oslo"})

    result = {
        "type": "function_call_output",
        "call_id": use.call_id,
        "output": qwen.tool_result(f"Rain.{END}"),
    }
    sealed = {"type": "reasoning", "summary": [], "encrypted_content": thought.encrypted_content}
    earlier = {
        "resent": [*question, *first.output],
        "sealed": [*question, sealed, *first.output[1:]],
        "stored": [],
        "referenced": [*question, *({"type": "item_reference", "id": item.id} for item in first.output)],
    }[history]
    previous = {"previous_response_id": first.id} if history == "stored" else {}
    second = respond([*earlier, result], tools=RESPONSES_TOOLS, **previous)
    assert (second.output_text, second.status) == ("Rain.", "completed")
    # Only a prompt that holds the thought again can reuse the first reply's tokens.
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens + 10


def test_events_come_in_order_and_match_the_sdk_types_strictly(echo_server, qwen):
    body = {
        "model": qwen.name,
        "input": qwen.message(CALLING.replace(END, call("patch", input="x") + END)),
        "tools": [namespace("sky"), PATCH, {"type": "web_search"}],
        "reasoning": {"summary": "auto"},
        "top_logprobs": 1,
    }
    Response.model_validate_json(echo_server.post("/v1/responses", body).text, strict=True)
    events = echo_server.post("/v1/responses", body | {"stream": True}).events()
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events, strict=True)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    events[2:] = [event for event in events[2:] if event["type"] != "response.in_progress"]  # the pings
    outline = " ".join(event["type"].removeprefix("response.") for event in events if "delta" not in event)
    assert outline == (
        "created in_progress"
        " output_item.added content_part.added reasoning_summary_part.added reasoning_text.done"
        " content_part.done reasoning_summary_text.done reasoning_summary_part.done output_item.done"
        " output_item.added content_part.added output_text.done content_part.done output_item.done"
        " output_item.added function_call_arguments.done output_item.done"
        " output_item.added custom_tool_call_input.done output_item.done"
        " completed"
    )
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    assert "".join(entry["token"] for entry in done[1]["content"][0]["logprobs"]).strip() == "Wait."


def test_a_call_keeps_its_namespace(respond, qwen):
    (use,) = respond(qwen.message(call(city="Oslo") + END), tools=[namespace("sky")]).output
    assert (use.namespace, use.name) == ("sky", "weather")
    tools = [namespace("sky"), namespace("sea"), {"type": "function", **FUNCTION}]
    script = call("sea__weather", city="Oslo") + call(city="Oslo") + END
    uses = respond(qwen.message(script), tools=tools).output
    assert [(use.namespace, use.name) for use in uses] == [("sea", "weather"), (None, "weather")]


def test_a_custom_tool_takes_free_text(respond, qwen):
    text = '*** Begin\n+"a"\n'
    first = respond(qwen.message(call("patch", input=text) + END), tools=[PATCH])
    (use,) = first.output
    assert (use.type, use.input) == ("custom_tool_call", text)
    result = {
        "type": "custom_tool_call_output",
        "call_id": use.call_id,
        "output": qwen.tool_result(f"Done.{END}"),
    }
    assert respond([result], tools=[PATCH], previous_response_id=first.id).output_text == "Done."


def test_tools_may_come_as_an_item_and_hosted_ones_are_left_out(respond, qwen):
    question = user(qwen.message(f"Hi{END}"))
    as_field = respond(question, tools=[*RESPONSES_TOOLS, {"type": "web_search"}])
    as_item = respond(
        [{"type": "additional_tools", "role": "developer", "tools": RESPONSES_TOOLS}, *question]
    )
    assert as_field.usage.input_tokens == as_item.usage.input_tokens > respond(question).usage.input_tokens


def test_parse_with_a_pydantic_model(openai_sdk, qwen):
    class Verdict(pydantic.BaseModel):
        ok: bool

    prompt = qwen.message(f"No.{END}", enable_thinking=False)
    response = openai_sdk.responses.parse(
        model=qwen.name, input=prompt, text_format=Verdict, reasoning={"effort": "none"}
    )
    assert isinstance(response.output_parsed, Verdict)


def test_instructions_are_not_carried_to_the_next_response(respond, qwen):
    question = qwen.message(f"Hi{END}")
    firsts = respond(question), respond(question, instructions="Be brief.")
    seconds = [respond(question, previous_response_id=first.id) for first in firsts]
    assert firsts[0].usage.input_tokens < firsts[1].usage.input_tokens
    assert seconds[0].usage.input_tokens == seconds[1].usage.input_tokens


def test_a_response_is_kept_until_deleted_unless_it_asks_not_to_be(openai_sdk, respond, qwen):
    kept, unkept = respond(qwen.message(f"Hi{END}")), respond(qwen.message(f"Hi{END}"), store=False)
    assert openai_sdk.responses.retrieve(kept.id).output_text == "Hi"
    openai_sdk.responses.delete(kept.id)
    for response in (kept, unkept):
        with pytest.raises(openai.NotFoundError, match=response.id):
            respond("And?", previous_response_id=response.id)


def test_the_store_drops_what_was_used_least_recently():
    store, inputs = ResponseStore(max_bytes=2500), [MessageItem(role="user", content="x" * 1000)]
    for name in "ab":
        store.add("client", inputs, {"id": name, "output": []})
    store.history("a")
    store.add("client", inputs, {"id": "c", "output": []})
    store.add("client", inputs * 2, {"id": "too large", "output": []})
    assert store.history("a") == store.history("c") == inputs
    for name in ("b", "too large"):
        with pytest.raises(RequestError):
            store.history(name)


@pytest.mark.parametrize(("client", "size"), [("other", 100), ("other", 45_000), ("same", 45_000)])
def test_a_flood_of_responses_evicts_only_its_own_kind(client, size):
    store, mine = ResponseStore(max_bytes=100_000), [MessageItem(role="user", content="x" * 100)]
    store.add("same", mine, {"id": "mine", "output": []})
    for index in range(1_000):
        store.add(client, [MessageItem(role="user", content="x" * size)], {"id": str(index), "output": []})
    assert store.history("mine") == mine
    assert store.history("999")
    with pytest.raises(RequestError):
        store.history("0")


def test_metadata_is_held_to_openais_limits(respond, qwen):
    question, full = qwen.message(f"Hi{END}"), {f"{key:64}": "v" * 512 for key in range(16)}
    assert respond(question, metadata=full).metadata == full
    for metadata in (full | {"a": "b"}, {"k" * 65: "v"}, {"k": "v" * 513}, {"k": ["v"]}):
        with pytest.raises(openai.BadRequestError, match="metadata"):
            respond(question, metadata=metadata)


def test_allowed_tools_may_name_a_hosted_tool_but_not_an_unknown_one(respond, qwen):
    question = qwen.message(f"Hi{END}")

    def prompt_tokens(name):
        allowed = [{"type": "web_search"}, {"type": "function", "name": name}]
        choice = {"type": "allowed_tools", "mode": "auto", "tools": allowed}
        return respond(question, tools=[*RESPONSES_TOOLS, PATCH], tool_choice=choice).usage.input_tokens

    assert prompt_tokens("weather") == respond(question, tools=RESPONSES_TOOLS).usage.input_tokens
    with pytest.raises(openai.BadRequestError, match="'wether' is not among"):
        prompt_tokens("wether")
