"""`/api/chat` and `/api/generate`."""

import time
from datetime import UTC, datetime
from itertools import count
from typing import Any

from aiohttp import web

from ....protocol.errors import RequestError
from ....protocol.events import Channel, Finished
from ...pool import POOL
from ..errors import ollama_error_line
from ..output import Block, Output
from ..relay import Writer, relay
from ..wire import JSON_LINES, json_line, json_response, new_id
from .request import OllamaChatRequest, OllamaFields, OllamaGenerateRequest

_NOTHING = Output(0)


async def chat(request: web.Request, body: OllamaChatRequest) -> web.StreamResponse:
    return await _answer(request, body)


async def generate(request: web.Request, body: OllamaGenerateRequest) -> web.StreamResponse:
    return await _answer(request, body)


async def _answer(request: web.Request, body: OllamaFields) -> web.StreamResponse:
    pool, writer = request.app[POOL], LineWriter(body)
    if (prompt := body.prompt()) is not None:
        return await relay(request, body, [body.generation(prompt)], writer, body.keep_alive)
    unload = body.keep_alive == 0
    await (pool.unload(body.model) if unload else pool.load(body.model, keep_alive=body.keep_alive))
    return json_response(writer.line() | {"done": True, "done_reason": "unload" if unload else "load"})


class LineWriter(Writer):
    content_type = JSON_LINES

    def __init__(self, body: OllamaFields) -> None:
        self._body = body
        self._received_at = time.monotonic_ns()
        self._content: list[str] = []  # of every line so far
        self._call_indexes = count()

    def write(self, output: Output) -> bytes:
        has_news = output.logprobs or output.text(Channel.CONTENT) or output.text(Channel.REASONING)
        data = json_line(self.line(output)) if has_news or _whole_calls(output) else b""
        if output.finished:
            data += json_line(self.line() | self._summary(output.finished))
        return data

    def ping(self) -> bytes:
        return json_line(self.line())

    def fail(self, error: RequestError) -> bytes:
        return ollama_error_line(error)

    def whole(self, outputs: list[Output]) -> dict[str, Any]:
        (output,) = outputs
        assert output.finished
        return self.line(output) | self._summary(output.finished)

    def line(self, output: Output = _NOTHING) -> dict[str, Any]:
        content, thinking = output.text(Channel.CONTENT), output.text(Channel.REASONING)
        self._content.append(content)
        said: dict[str, Any] = {"thinking": thinking} if thinking else {}
        if isinstance(self._body, OllamaChatRequest):
            if calls := _whole_calls(output):
                said["tool_calls"] = list(map(self._call, calls))
            said = {"message": {"role": "assistant", "content": content} | said}
        else:
            said["response"] = content
        line = {"model": self._body.model, "created_at": datetime.now(UTC), **said, "done": False}
        if logprobs := output.encoded_logprobs(Channel.REASONING, Channel.CONTENT):
            line["logprobs"] = logprobs
        return line

    def _call(self, block: Block) -> dict[str, Any]:
        function = {"index": next(self._call_indexes), "name": block.name, "arguments": block.arguments()}
        return {"id": new_id("call"), "function": function}

    def _summary(self, finished: Finished) -> dict[str, Any]:
        usage, body = finished.usage, self._body
        total = time.monotonic_ns() - self._received_at
        prefill, decode = _nanoseconds(usage.prompt_seconds), _nanoseconds(usage.decode_seconds)
        context = {}
        if isinstance(body, OllamaGenerateRequest) and not (body.raw or body.suffix):
            context["context"] = body.context_after("".join(self._content))
        return context | {
            "done": True,
            "done_reason": "length" if finished.reason == "length" else "stop",
            "total_duration": total,
            "load_duration": max(1, total - prefill - decode),
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_duration": prefill,
            "eval_count": usage.completion_tokens,
            "eval_duration": decode,
        }


def _whole_calls(output: Output) -> list[Block]:
    """This dialect cannot mark a call as unfinished, so a call waits until it is whole."""
    return [block for block in output.blocks if block.is_call and block.whole]


def _nanoseconds(seconds: float) -> int:
    return max(1, round(seconds * 1e9))  # apps divide by it
