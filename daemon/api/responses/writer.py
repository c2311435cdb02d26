"""A reply as a response object, and the events that build it."""

import json
import time
from itertools import count
from typing import Any, NamedTuple

from msgspec import Raw

from ....protocol.errors import RequestError
from ....protocol.events import Channel, Finished
from ..output import Block, Output
from ..relay import Writer
from ..sealed import seal
from ..wire import named_event, new_id
from .request import ResponsesRequest
from .store import item_id
from .tools import Toolbox


class _PartKind(NamedTuple):
    """A part holds an item's text. Every kind of part has the same events, under names of its own."""

    type: str
    key: str  # under which the item lists it
    part_events: str
    text_events: str


_TEXT = _PartKind("output_text", "content", "content_part", "output_text")
_THOUGHT = _PartKind("reasoning_text", "content", "content_part", "reasoning_text")
_SUMMARY = _PartKind("summary_text", "summary", "reasoning_summary_part", "reasoning_summary_text")


class ResponseWriter(Writer):
    def __init__(self, body: ResponsesRequest, toolbox: Toolbox) -> None:
        self._body = body
        self._toolbox = toolbox
        thought = [_THOUGHT, _SUMMARY] if body.summary else [_THOUGHT]
        self._part_kinds = {Channel.CONTENT: [_TEXT], Channel.REASONING: thought, Channel.CALL_ARGUMENTS: []}
        self._sequence = count()
        self._items: list[dict[str, Any]] = []  # those that have ended
        self._item: dict[str, Any] = {}
        self._logprobs: list[Raw] = []  # of the open text, or else of the next
        self._logprobs_sent = 0
        self.response: dict[str, Any] = body.echo() | {
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "output": self._items,
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    def start(self, request_id: str, prompt_tokens: int) -> bytes:
        self.response["id"] = f"resp_{request_id}"
        return self._event("created", response=self.response) + self.ping()

    def write(self, output: Output) -> bytes:
        if output.logprobs:
            self._logprobs += output.encoded_logprobs(Channel.CONTENT)
        data = b"".join(map(self._write_block, output.blocks))
        if output.finished:
            self._finish(output.finished)
        return data

    def ping(self) -> bytes:
        return self._event("in_progress", response=self.response)

    def end(self) -> bytes:
        return self._event(self.response["status"], response=self.response)

    def fail(self, error: RequestError) -> bytes:
        self.response |= {"status": "failed", "error": {"code": "server_error", "message": error.message}}
        return self.end()

    def whole(self, outputs: list[Output]) -> dict[str, Any]:
        self.write(outputs[0])
        return self.response

    def _write_block(self, block: Block) -> bytes:
        data = self._start_item(block) if block.is_new else b""
        if text := block.new_text:
            data += self._delta(block, text)
        return data + self._end_item(block) if block.ended else data

    def _start_item(self, block: Block) -> bytes:
        self._item = self._new_item(block)
        data = self._event("output_item.added", output_index=len(self._items), item=self._item)
        for kind in self._part_kinds[block.channel]:
            data += self._part_event(kind, f"{kind.part_events}.added", part=_part(kind, "", []))
        return data

    def _delta(self, block: Block, text: str) -> bytes:
        if self._item["type"] == "function_call":  # other calls are sent once their JSON can be parsed
            return self._item_event("function_call_arguments.delta", delta=text)
        fields: dict[str, Any] = {"delta": text}
        if block.channel is Channel.CONTENT:
            fields["logprobs"] = self._logprobs[self._logprobs_sent :]
            self._logprobs_sent = len(self._logprobs)
        kinds = self._part_kinds[block.channel]
        return b"".join([self._part_event(kind, f"{kind.text_events}.delta", **fields) for kind in kinds])

    def _end_item(self, block: Block) -> bytes:
        data = self._end_call(block) if block.is_call else b""
        for kind in self._part_kinds[block.channel]:
            part = _part(kind, block.text, self._logprobs)
            self._item[kind.key] = [part]
            fields = {key: part[key] for key in ("text", "logprobs") if key in part}
            data += self._part_event(kind, f"{kind.text_events}.done", **fields)
            data += self._part_event(kind, f"{kind.part_events}.done", part=part)
        if block.channel is Channel.CONTENT:
            self._logprobs, self._logprobs_sent = [], 0
        elif block.channel is Channel.REASONING and "reasoning.encrypted_content" in self._body.include:
            self._item["encrypted_content"] = seal(block.text)
        self._item["status"] = "completed" if block.whole else "incomplete"
        data += self._event("output_item.done", output_index=len(self._items), item=self._item)
        self._items.append(self._item)
        return data

    def _new_item(self, block: Block) -> dict[str, Any]:
        item: dict[str, Any]
        if block.channel is Channel.REASONING:
            prefix, item = "rs", {"type": "reasoning", "summary": [], "content": []}
        elif block.channel is Channel.CONTENT:
            prefix, item = "msg", {"type": "message", "role": "assistant", "content": []}
        else:
            callee = self._toolbox.callee(block.name)
            if callee.type == "tool_search":
                prefix, item = "tsc", {"type": "tool_search_call", "execution": "client", "arguments": {}}
            elif callee.type == "custom":
                prefix, item = "ctc", {"type": "custom_tool_call", "name": callee.name, "input": ""}
            else:
                prefix, item = "fc", {"type": "function_call", "name": callee.name, "arguments": ""}
            item["call_id"] = new_id("call")
            if callee.namespace:
                item["namespace"] = callee.namespace
        return item | {"id": item_id(prefix, self.response["id"], len(self._items)), "status": "in_progress"}

    def _end_call(self, block: Block) -> bytes:
        text = block.text
        if self._item["type"] == "function_call":
            self._item["arguments"] = text
            return self._item_event("function_call_arguments.done", name=self._item["name"], arguments=text)
        if not block.whole:
            return b""  # a client would take the start of the input for all of it
        if self._item["type"] == "tool_search_call":
            self._item["arguments"] = json.loads(text)
            return b""
        given = json.loads(text).get("input")
        self._item["input"] = text = given if isinstance(given, str) else text
        data = self._item_event("custom_tool_call_input.delta", delta=text)
        return data + self._item_event("custom_tool_call_input.done", input=text)

    def _finish(self, finished: Finished) -> None:
        usage = finished.usage
        if finished.reason == "length":
            self.response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        else:
            self.response |= {"status": "completed", "completed_at": int(time.time())}
        self.response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }

    def _part_event(self, kind: _PartKind, name: str, **fields: Any) -> bytes:
        return self._item_event(name, **{f"{kind.key}_index": 0}, **fields)

    def _item_event(self, kind: str, **fields: Any) -> bytes:
        """An event of the open item, which comes after all that have ended."""
        return self._event(kind, item_id=self._item["id"], output_index=len(self._items), **fields)

    def _event(self, kind: str, **fields: Any) -> bytes:
        return named_event(f"response.{kind}", sequence_number=next(self._sequence), **fields)


def _part(kind: _PartKind, text: str, logprobs: list[Raw]) -> dict[str, Any]:
    part = {"type": kind.type, "text": text}
    return part | {"annotations": [], "logprobs": logprobs} if kind is _TEXT else part
