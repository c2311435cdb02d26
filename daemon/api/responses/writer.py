"""A reply as a response object, and the events that build it."""

import json
import time
from collections.abc import Callable
from itertools import count
from typing import Any

from msgspec import Raw

from ....protocol.errors import RequestError
from ....protocol.events import Channel, Finished
from ..logprobs import describe_logprobs
from ..output import Block, Output
from ..relay import Writer
from ..sealed import seal
from ..wire import named_event, new_id
from .request import ResponsesRequest
from .store import item_id
from .tools import Toolbox


class ResponseWriter(Writer):
    def __init__(
        self, body: ResponsesRequest, toolbox: Toolbox, keep: Callable[[dict[str, Any]], None]
    ) -> None:
        self._body = body
        self._toolbox = toolbox
        self._keep = keep
        self._sequence = count()
        self._items: list[dict[str, Any]] = []  # those that have ended
        self._item: dict[str, Any] = {}
        self._unsent_logprobs: list[Raw] = []
        self._item_logprobs: list[Raw] = []
        self._response: dict[str, Any] = body.echo() | {
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "output": self._items,
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    def start(self, request_id: str, prompt_tokens: int) -> bytes:
        self._response["id"] = f"resp_{request_id}"
        return self._event("created", response=self._response) + self.ping()

    def write(self, output: Output) -> bytes:
        if output.logprobs:
            self._unsent_logprobs += describe_logprobs(output.logprobs, Channel.CONTENT)
        data = b"".join(map(self._write_block, output.blocks))
        if output.finished:
            self._finish(output.finished)
        return data

    def ping(self) -> bytes:
        return self._event("in_progress", response=self._response)

    def end(self) -> bytes:
        return self._event(self._response["status"], response=self._response)

    def fail(self, error: RequestError) -> bytes:
        self._response |= {"status": "failed", "error": {"code": "server_error", "message": error.message}}
        return self.end()

    def whole(self, outputs: list[Output]) -> dict[str, Any]:
        self.write(outputs[0])
        return self._response

    def _write_block(self, block: Block) -> bytes:
        data = self._start_item(block) if block.is_new else b""
        if text := block.new_text:
            data += self._delta(text)
        return data + self._end_item(block) if block.ended else data

    def _start_item(self, block: Block) -> bytes:
        self._item = self._new_item(block)
        data = self._event("output_item.added", output_index=len(self._items), item=self._item)
        if not block.is_call:
            data += self._item_event("content_part.added", content_index=0, part=self._part(block, ""))
        if block.channel is Channel.REASONING and self._body.summary:
            data += self._item_event("reasoning_summary_part.added", summary_index=0, part=_summary(""))
        return data

    def _delta(self, text: str) -> bytes:
        match self._item["type"]:
            case "message":
                logprobs, self._unsent_logprobs = self._unsent_logprobs, []
                self._item_logprobs += logprobs
                return self._item_event("output_text.delta", content_index=0, delta=text, logprobs=logprobs)
            case "reasoning":
                data = self._item_event("reasoning_text.delta", content_index=0, delta=text)
                if self._body.summary:
                    data += self._item_event("reasoning_summary_text.delta", summary_index=0, delta=text)
                return data
            case "function_call":
                return self._item_event("function_call_arguments.delta", delta=text)
            case _:
                return b""  # a custom tool's input is sent once it is out of its JSON string

    def _end_item(self, block: Block) -> bytes:
        ends = {Channel.CONTENT: self._end_text, Channel.REASONING: self._end_thought}
        data = ends.get(block.channel, self._end_call)(block)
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
        return item | {"id": item_id(prefix, self._response["id"], len(self._items)), "status": "in_progress"}

    def _part(self, block: Block, text: str) -> dict[str, Any]:
        if block.channel is Channel.REASONING:
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self._item_logprobs}

    def _end_text(self, block: Block) -> bytes:
        self._item_logprobs += self._unsent_logprobs
        data = self._item_event(
            "output_text.done", content_index=0, text=block.text, logprobs=self._item_logprobs
        )
        data += self._end_part(block)
        self._item_logprobs, self._unsent_logprobs = [], []
        return data

    def _end_thought(self, block: Block) -> bytes:
        text = block.text
        data = self._item_event("reasoning_text.done", content_index=0, text=text) + self._end_part(block)
        if self._body.summary:
            self._item["summary"] = [_summary(text)]
            data += self._item_event("reasoning_summary_text.done", summary_index=0, text=text)
            data += self._item_event("reasoning_summary_part.done", summary_index=0, part=_summary(text))
        if "reasoning.encrypted_content" in self._body.include:
            self._item["encrypted_content"] = seal(text)
        return data

    def _end_part(self, block: Block) -> bytes:
        part = self._part(block, block.text)
        self._item["content"] = [part]
        return self._item_event("content_part.done", content_index=0, part=part)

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
            self._response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        else:
            self._response |= {"status": "completed", "completed_at": int(time.time())}
        self._response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        if self._body.store:
            self._keep(self._response)

    def _item_event(self, kind: str, **fields: Any) -> bytes:
        """An event of the open item, which comes after all that have ended."""
        return self._event(kind, item_id=self._item["id"], output_index=len(self._items), **fields)

    def _event(self, kind: str, **fields: Any) -> bytes:
        return named_event(f"response.{kind}", sequence_number=next(self._sequence), **fields)


def _summary(text: str) -> dict[str, str]:
    return {"type": "summary_text", "text": text}
