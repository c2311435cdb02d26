"""`/api/chat` and `/api/generate`."""

import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import count
from typing import Any

from aiohttp import web

from ....protocol.errors import RequestError
from ....protocol.events import Channel, Finished
from ...pool import POOL
from ..errors import ollama_error
from ..logprobs import describe_logprobs
from ..output import Output, arguments_object
from ..relay import relay
from ..wire import JSON_LINES, json_line, json_response, new_id
from .request import OllamaChatRequest, OllamaGenerateRequest

_NOTHING = Output(0, [], [])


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


class LineWriter:
    content_type = JSON_LINES

    def __init__(self, body: OllamaChatRequest | OllamaGenerateRequest) -> None:
        self._body = body
        self._received_at = time.monotonic_ns()
        self._content: list[str] = []  # of every line so far
        self._call: list[str] = []  # the latest call's name, and then the parts of its arguments
        self._call_indexes = count()

    def start(self, request_id: str, prompt_tokens: int) -> bytes:
        return b""

    def write(self, output: Output) -> bytes:
        calls = list(self._ended_calls(output))
        has_news = calls or output.logprobs or output.text(Channel.CONTENT) or output.text(Channel.REASONING)
        data = json_line(self.line(output, calls)) if has_news else b""
        if output.finished:
            data += json_line(self.line() | self._summary(output.finished))
        return data

    def ping(self) -> bytes:
        return json_line(self.line())

    def end(self) -> bytes:
        return b""

    def fail(self, error: RequestError) -> bytes:
        return json_line(ollama_error(error))

    def whole(self, outputs: list[Output]) -> dict[str, Any]:
        (output,) = outputs
        assert output.finished
        return self.line(output, list(self._ended_calls(output))) | self._summary(output.finished)

    def line(self, output: Output = _NOTHING, calls: Sequence[dict[str, Any]] = ()) -> dict[str, Any]:
        content, thinking = output.text(Channel.CONTENT), output.text(Channel.REASONING)
        self._content.append(content)
        said: dict[str, Any] = {"thinking": thinking} if thinking else {}
        if isinstance(self._body, OllamaChatRequest):
            said |= {"tool_calls": calls} if calls else {}
            said = {"message": {"role": "assistant", "content": content} | said}
        else:
            said["response"] = content
        line = {"model": self._body.model, "created_at": datetime.now(UTC), **said, "done": False}
        if logprobs := describe_logprobs(output.logprobs, Channel.REASONING, Channel.CONTENT):
            line["logprobs"] = logprobs
        return line

    def _ended_calls(self, output: Output) -> Iterator[dict[str, Any]]:
        """This dialect cannot mark a call as unfinished, so a call waits until it is whole.

        If it never is, `length` or the call's own text shows what happened.
        """
        for piece in output.pieces:
            match piece.channel:
                case Channel.CALL_NAME:
                    self._call = [piece.text]
                case Channel.CALL_ARGUMENTS:
                    self._call.append(piece.text)
                case Channel.CALL_END:
                    name, arguments = self._call[0], arguments_object("".join(self._call[1:]))
                    function = {"index": next(self._call_indexes), "name": name, "arguments": arguments}
                    yield {"id": new_id("call"), "function": function}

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


def _nanoseconds(seconds: float) -> int:
    return max(1, round(seconds * 1e9))  # apps divide by it
