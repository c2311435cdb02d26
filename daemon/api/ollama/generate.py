"""`/api/chat` and `/api/generate`."""

import time
from datetime import UTC, datetime
from typing import Any

from aiohttp import web

from ....protocol.errors import RequestError
from ....protocol.events import Channel, Finished
from ...pool import POOL
from ..blocks import Block, BlockWriter
from ..errors import ollama_error
from ..logprobs import describe_logprobs
from ..output import Output, arguments_object
from ..relay import relay
from ..wire import JSON_LINES, json_line, json_response, new_id
from .request import OllamaChatRequest, OllamaGenerateRequest


async def chat(request: web.Request, body: OllamaChatRequest) -> web.StreamResponse:
    return await _answer(request, body)


async def generate(request: web.Request, body: OllamaGenerateRequest) -> web.StreamResponse:
    return await _answer(request, body)


async def _answer(
    request: web.Request, body: OllamaChatRequest | OllamaGenerateRequest
) -> web.StreamResponse:
    pool = request.app[POOL]
    model, prompt, writer = body.model, body.prompt(), LineWriter(body)
    if prompt is not None:
        generations = [body.generation(prompt)]
        return await relay(
            request, model, generations, writer, streamed=body.stream, keep_alive=body.keep_alive
        )
    unload = body.keep_alive == 0
    await (pool.unload(model) if unload else pool.load(model, keep_alive=body.keep_alive))
    return json_response(writer.line() | {"done": True, "done_reason": "unload" if unload else "load"})


class LineWriter(BlockWriter):
    """Blocks have no events here. Their text gathers in the next line, and a call waits until it is whole."""

    content_type = JSON_LINES

    def __init__(self, body: OllamaChatRequest | OllamaGenerateRequest) -> None:
        super().__init__()
        self._body = body
        self._received_at = self._accepted_at = time.monotonic_ns()
        self._call_count = 0
        self._content = self._thinking = ""
        self._calls: list[dict[str, Any]] = []
        self._texts: list[str] = []  # of the content blocks that have ended

    def start(self, request_id: str, prompt_tokens: int) -> bytes:
        self._accepted_at = time.monotonic_ns()
        return b""

    def write(self, output: Output) -> bytes:
        self._take(output)
        has_news = self._content or self._thinking or self._calls or output.logprobs
        data = json_line(self.line() | self._logprobs(output)) if has_news else b""
        return data + json_line(self.line() | self._summary(output.finished)) if output.finished else data

    def ping(self) -> bytes:
        return json_line(self.line())

    def end(self) -> bytes:
        return b""

    def fail(self, error: RequestError) -> bytes:
        return json_line(ollama_error(error))

    def whole(self, outputs: list[Output]) -> dict[str, Any]:
        (output,) = outputs
        assert output.finished
        self._take(output)
        return self.line() | self._logprobs(output) | self._summary(output.finished)

    def line(self) -> dict[str, Any]:
        """All that has gathered since the last line."""
        said: dict[str, Any] = {"thinking": self._thinking} if self._thinking else {}
        if isinstance(self._body, OllamaChatRequest):
            calls = {"tool_calls": self._calls} if self._calls else {}
            said = {"message": {"role": "assistant", "content": self._content} | said | calls}
        else:
            said["response"] = self._content
        self._content, self._thinking, self._calls = "", "", []
        return {"model": self._body.model, "created_at": datetime.now(UTC), **said, "done": False}

    def block_started(self, block: Block) -> bytes:
        return b""

    def block_grew(self, block: Block, text: str) -> bytes:
        if block.channel is Channel.CONTENT:
            self._content += text
        elif block.channel is Channel.REASONING:
            self._thinking += text
        return b""

    def block_ended(self, block: Block) -> bytes:
        if block.channel is Channel.CONTENT:
            self._texts.append(block.text)
        # This dialect cannot mark a call as unfinished. `length` or the call's own text shows what happened.
        if block.channel is Channel.CALL_ARGUMENTS and block.whole:
            function = {
                "index": self._call_count,
                "name": block.name,
                "arguments": arguments_object(block.text),
            }
            self._calls.append({"id": new_id("call"), "function": function})
            self._call_count += 1
        return b""

    def _take(self, output: Output) -> None:
        self.write_pieces(output.pieces)
        if output.finished:
            self.end_block()

    def _logprobs(self, output: Output) -> dict[str, Any]:
        logprobs = describe_logprobs(output.logprobs, Channel.REASONING, Channel.CONTENT)
        return {"logprobs": logprobs} if logprobs else {}

    def _summary(self, finished: Finished) -> dict[str, Any]:
        usage, body = finished.usage, self._body
        context = {}
        if isinstance(body, OllamaGenerateRequest) and not (body.raw or body.suffix):
            context["context"] = body.context_after("".join(self._texts))
        return context | {
            "done": True,
            "done_reason": "length" if finished.reason == "length" else "stop",
            "total_duration": time.monotonic_ns() - self._received_at,
            "load_duration": self._accepted_at - self._received_at,
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_duration": _nanoseconds(usage.prompt_seconds),
            "eval_count": usage.completion_tokens,
            "eval_duration": _nanoseconds(usage.decode_seconds),
        }


def _nanoseconds(seconds: float) -> int:
    return max(1, round(seconds * 1e9))  # apps divide by it
