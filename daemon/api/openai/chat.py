"""`/v1/chat/completions`."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from aiohttp import web

from ....protocol.events import Channel
from ...config.schema import ReasoningFormat
from ...pool import POOL
from ..output import Block, Output
from ..relay import relay
from ..wire import new_id
from .chat_request import ChatRequest
from .chunks import ChunkWriter


async def chat_completions(request: web.Request, body: ChatRequest) -> web.StreamResponse:
    card = request.app[POOL].card(body.model)
    writer = ChatWriter(body, body.chosen_reasoning_format() or card.reasoning_format)
    return await relay(request, body, [body.generation()], writer)


class ChatWriter(ChunkWriter):
    id_prefix = "chatcmpl"
    chunk_object = "chat.completion.chunk"
    whole_object = "chat.completion"

    def __init__(self, body: ChatRequest, reasoning_format: ReasoningFormat) -> None:
        super().__init__(body)
        self._wants_logprobs = body.logprobs
        self._reasoning_format = reasoning_format
        self._calls: Counter[int] = Counter()  # by choice

    def start(self, request_id: str, prompt_tokens: int) -> bytes:
        super().start(request_id, prompt_tokens)
        role = {"role": "assistant", "content": ""}
        return b"".join(self.chunk(_choice(index, role)) for index in range(self._options.n))

    def write(self, output: Output) -> bytes:
        choices = [_choice(output.choice, delta) for delta in self._deltas(output)]
        if output.logprobs:
            choices = choices or [_choice(output.choice, {})]
            choices[-1]["logprobs"] = self._logprobs(output)
        data = b"".join(map(self.chunk, choices))
        if output.finished:
            data += self.last_chunk(_choice(output.choice, {}, output.finished.reason), output.finished)
        return data

    def ping(self) -> bytes:
        return self.chunk(_choice(0, {}))

    def whole(self, outputs: list[Output]) -> dict[str, Any]:
        choices = [
            {
                "index": output.choice,
                "message": self._message(output),
                "logprobs": self._logprobs(output) if self._wants_logprobs else None,
                "finish_reason": output.finished.reason,
            }
            for output in outputs
            if output.finished
        ]
        return self.completion(choices, outputs)

    def _deltas(self, output: Output) -> Iterator[dict[str, Any]]:
        for block in output.blocks:
            if not block.is_call:
                yield from self._text_deltas(block)
                continue
            self._calls[output.choice] += block.is_new
            index = self._calls[output.choice] - 1
            if block.is_new:
                yield {"tool_calls": [{"index": index} | _call(block.name, "")]}
            if arguments := block.new_text:
                yield {"tool_calls": [{"index": index, "function": {"arguments": arguments}}]}

    def _message(self, output: Output) -> dict[str, Any]:
        deltas = [delta for block in output.blocks for delta in self._text_deltas(block)]
        content = "".join(delta.get("content", "") for delta in deltas)
        calls = [_call(block.name, block.text) for block in output.blocks if block.is_call]
        message: dict[str, Any] = {"role": "assistant", "content": None if calls and not content else content}
        if reasoning := "".join(delta.get("reasoning_content", "") for delta in deltas):
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = calls
        return message

    def _text_deltas(self, block: Block) -> list[dict[str, str]]:
        """A raw thought is content between think tags, whatever markers the model itself uses."""
        if block.channel is Channel.CONTENT:
            key, texts = "content", [block.new_text]
        elif block.is_call or self._reasoning_format == "hidden":
            return []
        elif self._reasoning_format == "raw":
            key, texts = "content", ["<think>" * block.is_new, block.new_text, "</think>" * block.ended]
        else:
            key, texts = "reasoning_content", [block.new_text]
        return [{key: text} for text in texts if text]

    def _logprobs(self, output: Output) -> dict[str, Any]:
        if self._reasoning_format == "raw":
            return {"content": output.encoded_logprobs(Channel.REASONING, Channel.CONTENT)}
        logprobs = {"content": output.encoded_logprobs(Channel.CONTENT)}
        if self._reasoning_format == "parsed" and (thought := output.encoded_logprobs(Channel.REASONING)):
            logprobs["reasoning_content"] = thought
        return logprobs


def _choice(index: int, delta: dict[str, Any], finish_reason: str | None = None) -> dict[str, Any]:
    return {"index": index, "delta": delta, "finish_reason": finish_reason}


def _call(name: str, arguments: str) -> dict[str, Any]:
    return {"id": new_id("call"), "type": "function", "function": {"name": name, "arguments": arguments}}
