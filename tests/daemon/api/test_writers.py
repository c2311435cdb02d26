"""However a reply's events fall into batches, each dialect's stream adds up to its unstreamed reply."""

import json
import re
from itertools import pairwise

import pytest
from anthropic.lib.streaming._messages import accumulate_event
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from mlxd.daemon.api.anthropic.messages import MessageWriter
from mlxd.daemon.api.anthropic.request import MessagesRequest
from mlxd.daemon.api.ollama.generate import LineWriter
from mlxd.daemon.api.ollama.request import OllamaChatRequest
from mlxd.daemon.api.openai.chat import ChatWriter
from mlxd.daemon.api.openai.chat_request import ChatRequest
from mlxd.daemon.api.output import Joiner
from mlxd.daemon.api.responses.request import ResponsesRequest
from mlxd.daemon.api.responses.writer import ResponseWriter
from mlxd.daemon.api.wire import encode
from mlxd.protocol.events import Channel, Delta, Finished, Piece, Usage
from support.dialects import user

BODY = {"model": "m", "messages": user("Hi"), "input": "Hi"}
TEXT = st.text(min_size=1, max_size=4)


@st.composite
def replies(draw):
    """Batches of events."""
    steps = []  # the pieces of each event
    kinds = st.sampled_from([Channel.REASONING, Channel.CONTENT, "call", "broken call"])
    for kind in draw(st.lists(kinds, max_size=6)):
        text = draw(TEXT)
        name, arguments = Piece(Channel.CALL_NAME, "f"), json.dumps({"a": text}, ensure_ascii=False)
        halves = [Piece(Channel.CALL_ARGUMENTS, half) for half in (arguments[:7], arguments[7:])]
        if kind == "call":
            steps += [[piece] for piece in (name, *halves, Piece(Channel.CALL_END, ""))]
        elif kind == "broken call":  # within one event, so that none of it is sent
            steps.append([name, halves[0], Piece(Channel.CONTENT, text)])
        else:
            steps.append([Piece(kind, text)])
    events = [*(Delta(1, 0, [0], pieces) for pieces in steps), Finished(1, 0, "stop", None, Usage(5, 2, 9))]
    cuts = sorted(draw(st.sets(st.integers(0, len(events)))) | {0, len(events)})
    return [events[start:end] for start, end in pairwise(cuts)]


def both_ways(make_writer, batches):
    """The stream's JSON objects, with a ping after every batch but the last, and the whole reply."""
    streaming, whole = make_writer(), make_writer()
    data = streaming.start("id", 5)
    joiner = Joiner()
    for batch in batches:
        data += streaming.ping() + b"".join(map(streaming.write, joiner.join(batch)))
    lines = [line.removeprefix(b"data: ") for line in (data + streaming.end()).split(b"\n")]
    whole.start("id", 5)
    reply = whole.whole(Joiner().join(event for batch in batches for event in batch))
    return [json.loads(_same_ids(line)) for line in lines if line.startswith(b"{")], json.loads(
        _same_ids(encode(reply))
    )


def _same_ids(data):
    return re.sub(rb"_[0-9a-f]{24}", b"", data)


@pytest.mark.parametrize("reasoning_format", ["parsed", "raw", "hidden"])
@settings(max_examples=25)
@given(batches=replies())
def test_chat(reasoning_format, batches):
    chunks, whole = both_ways(lambda: ChatWriter(ChatRequest(**BODY), reasoning_format), batches)
    state = ChatCompletionStreamState()
    for chunk in chunks:
        state.handle_chunk(ChatCompletionChunk(**chunk))
    joined, message = state.current_completion_snapshot.choices[0].message, whole["choices"][0]["message"]
    assert joined.content == (message["content"] or "")
    assert getattr(joined, "reasoning_content", None) == message.get("reasoning_content")
    arguments = [use["function"]["arguments"] for use in message.get("tool_calls", ())]
    assert [use.function.arguments for use in joined.tool_calls or ()] == arguments


@settings(max_examples=25)
@given(replies())
def test_anthropic(batches):
    events, whole = both_ways(lambda: MessageWriter(MessagesRequest(**BODY)), batches)
    joined, buffers = None, {}
    for event in events:
        if event["type"] != "ping":
            joined = accumulate_event(event=event, current_snapshot=joined, json_bufs=buffers)
    assert [block.model_dump(exclude_none=True) for block in joined.content] == whole["content"]
    assert joined.usage.model_dump(exclude_none=True) == whole["usage"]


@settings(max_examples=25)
@given(replies())
def test_responses(batches):
    body = ResponsesRequest(**BODY)
    events, whole = both_ways(lambda: ResponseWriter(body, body.toolbox([])), batches)
    assert events[-1]["response"]["output"] == whole["output"]
    for item in whole["output"]:
        deltas = "".join(event.get("delta", "") for event in events if event.get("item_id") == item["id"])
        assert deltas == (item.get("arguments") or item["content"][0]["text"])


@settings(max_examples=25)
@given(replies())
def test_ollama(batches):
    lines, whole = both_ways(lambda: LineWriter(OllamaChatRequest(**BODY)), batches)
    parts = [line["message"] for line in lines]
    for key in ("content", "thinking"):
        assert "".join(part.get(key, "") for part in parts) == whole["message"].get(key, "")
    assert [use for part in parts for use in part.get("tool_calls", ())] == whole["message"].get(
        "tool_calls", []
    )


@pytest.mark.parametrize("is_sent", [False, True])
def test_a_call_that_breaks_off_is_left_out_of_a_stream_unless_it_was_sent(is_sent):
    call = [Piece(Channel.CALL_NAME, "broken"), Piece(Channel.CALL_ARGUMENTS, "{")]
    start = Delta(1, 0, [0], [Piece(Channel.CONTENT, "a"), *call])
    end = [Delta(1, 0, [0], [Piece(Channel.CONTENT, "b")]), Finished(1, 0, "stop", None, Usage(5, 2, 9))]
    body = ResponsesRequest(**BODY)
    batches = [[start], end] if is_sent else [[start, *end]]
    events, whole = both_ways(lambda: ResponseWriter(body, body.toolbox([])), batches)
    streamed = events[-1]["response"]["output"]
    assert [item["content"][0]["text"] for item in whole["output"]] == ["ab"]
    if is_sent:
        assert [item["status"] for item in streamed] == ["completed", "incomplete", "completed"]
    else:
        assert streamed == whole["output"]
