"""`/v1/messages` and `/v1/messages/count_tokens`."""

from typing import Any

from aiohttp import web

from ....protocol.errors import Fault, RequestError
from ....protocol.events import Channel, Finished, Usage
from ..errors import anthropic_error
from ..output import Block, Output
from ..relay import Writer, relay
from ..sealed import seal
from ..tokens import encode_prompt
from ..wire import json_response, named_event, new_id
from .request import CountTokensRequest, MessagesRequest, ThinkingConfig

_DELTAS = {
    Channel.REASONING: ("thinking_delta", "thinking"),
    Channel.CONTENT: ("text_delta", "text"),
    Channel.CALL_ARGUMENTS: ("input_json_delta", "partial_json"),
}


async def messages(request: web.Request, body: MessagesRequest) -> web.StreamResponse:
    _read_thinking_switch(request, body)
    return await relay(request, body, [body.generation()], MessageWriter(body))


async def count_tokens(request: web.Request, body: CountTokensRequest) -> web.Response:
    _read_thinking_switch(request, body)
    tokens = await encode_prompt(request, body.model, body.chat(), body.thinking_settings())
    return json_response({"input_tokens": len(tokens)})


def _read_thinking_switch(request: web.Request, body: CountTokensRequest) -> None:
    """Claude Code switches thinking off by leaving the field out, and sends an effort all the same."""
    if body.thinking is None and "X-Claude-Code-Session-Id" in request.headers:
        body.thinking = ThinkingConfig(type="disabled")


class MessageWriter(Writer):
    def __init__(self, body: MessagesRequest) -> None:
        self._max_tokens = body.max_tokens
        self._omits_thought = body.thinking is not None and body.thinking.display == "omitted"
        self._has_broken_call = self._is_thinking = False
        self._index = -1  # of the latest block
        self._content: list[dict[str, Any]] = []
        self._message: dict[str, Any] = {
            "type": "message",
            "role": "assistant",
            "model": body.model,
            "content": self._content,
            "stop_reason": None,
            "stop_sequence": None,
        }

    def start(self, request_id: str, prompt_tokens: int) -> bytes:
        # The cached share is not known yet. Clients overwrite these counts with those of `message_delta`.
        self._message |= {"id": f"msg_{request_id}", "usage": _usage(Usage(prompt_tokens))}
        return named_event("message_start", message=self._message)

    def write(self, output: Output) -> bytes:
        data = b"".join(map(self._write_block, output.blocks))
        if output.finished is None:
            return data
        if self._has_broken_call and output.finished.reason != "length":
            # The SDKs make an object of any start of the arguments, so only an error disowns the call.
            raise RequestError("the model broke off a tool call that was already being sent", Fault.INTERNAL)
        stop = {
            "stop_reason": self._stop_reason(output.finished),
            "stop_sequence": output.finished.stop_string,
        }
        usage = _usage(output.finished.usage)
        self._message |= stop | {"usage": usage}
        return data + named_event("message_delta", delta=stop, usage=usage)

    def ping(self) -> bytes:
        # The SDKs swallow pings, so an agent that times the gaps in an omitted thought needs a delta too.
        return named_event("ping") + (
            self._delta("thinking_delta", thinking="") if self._is_thinking else b""
        )

    def end(self) -> bytes:
        return named_event("message_stop")

    def fail(self, error: RequestError) -> bytes:
        return named_event("error", **anthropic_error(error))

    def whole(self, outputs: list[Output]) -> dict[str, Any]:
        self.write(outputs[0])
        return self._message

    def _write_block(self, block: Block) -> bytes:
        if block.is_call and block.is_new and block.ended and not block.whole:
            return b""  # the token limit cut it off, and this dialect cannot mark a call as unfinished
        is_thought = block.channel is Channel.REASONING
        self._is_thinking = is_thought and not block.ended
        data = self._start_block(block) if block.is_new else b""
        if (text := block.new_text) and not (is_thought and self._omits_thought):
            kind, key = _DELTAS[block.channel]
            data += self._delta(kind, **{key: text})
        return data + self._end_block(block) if block.ended else data

    def _start_block(self, block: Block) -> bytes:
        match block.channel:
            case Channel.REASONING:
                content = {"type": "thinking", "thinking": "", "signature": ""}
            case Channel.CONTENT:
                content = {"type": "text", "text": ""}
            case _:
                content = {"type": "tool_use", "id": new_id("toolu"), "name": block.name, "input": {}}
        self._content.append(content)
        self._index += 1
        return named_event("content_block_start", index=self._index, content_block=content)

    def _end_block(self, block: Block) -> bytes:
        content, stop = self._content[-1], named_event("content_block_stop", index=self._index)
        match block.channel:
            case Channel.REASONING:
                shown, hidden = ("", block.text) if self._omits_thought else (block.text, "")
                content |= {"thinking": shown, "signature": seal(hidden)}
                return self._delta("signature_delta", signature=content["signature"]) + stop
            case Channel.CONTENT:
                content["text"] = block.text
            case _ if block.whole:
                content["input"] = block.arguments()
            case _:
                self._content.pop()
                self._has_broken_call = True
                return b""  # agents run a call as soon as its block stops
        return stop

    def _delta(self, kind: str, **fields: str) -> bytes:
        return named_event("content_block_delta", index=self._index, delta={"type": kind, **fields})

    def _stop_reason(self, finished: Finished) -> str:
        match finished.reason:
            case "tool_calls":
                return "tool_use"
            case "stop":
                return "end_turn" if finished.stop_string is None else "stop_sequence"
            case "length":
                had_room = self._max_tokens is None or finished.usage.completion_tokens >= self._max_tokens
                return "max_tokens" if had_room else "model_context_window_exceeded"


def _usage(usage: Usage) -> dict[str, Any]:
    """Clients add the three input counts up to get the prompt's length."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
