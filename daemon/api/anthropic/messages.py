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
from ..wire import named_event, new_id
from .request import CountTokensRequest, MessagesRequest, ThinkingConfig

_DELTAS = {
    Channel.REASONING: ("thinking_delta", "thinking"),
    Channel.CONTENT: ("text_delta", "text"),
    Channel.CALL_ARGUMENTS: ("input_json_delta", "partial_json"),
}


async def messages(request: web.Request, body: MessagesRequest) -> web.StreamResponse:
    _read_thinking_switch(request, body)
    return await relay(request, body, [body.generation()], MessageWriter(body))


async def count_tokens(request: web.Request, body: CountTokensRequest) -> dict[str, Any]:
    _read_thinking_switch(request, body)
    tokens = await encode_prompt(request, body.model, body.chat(), body.thinking_settings())
    return {"input_tokens": len(tokens)}


def _read_thinking_switch(request: web.Request, body: CountTokensRequest) -> None:
    """Claude Code switches thinking off by leaving the field out, and sends an effort all the same."""
    if body.thinking is None and "X-Claude-Code-Session-Id" in request.headers:
        body.thinking = ThinkingConfig(type="disabled")


class MessageWriter(Writer):
    def __init__(self, body: MessagesRequest) -> None:
        self._body = body
        self._omits_thought = body.thinking is not None and body.thinking.display == "omitted"
        self._has_broken_call = self._is_thinking = False
        self._index = -1  # of the latest block
        self._id = ""

    def start(self, request_id: str, prompt_tokens: int) -> bytes:
        self._id = f"msg_{request_id}"
        # The cached share is not known yet. Clients overwrite these counts with those of `message_delta`.
        return named_event("message_start", message=self._message([], Usage(prompt_tokens)))

    def write(self, output: Output) -> bytes:
        data = b"".join(map(self._write_block, output.blocks))
        if output.finished is None:
            return data
        if self._has_broken_call and output.finished.reason != "length":
            # The SDKs make an object of any start of the arguments, so only an error disowns the call.
            raise RequestError("the model broke off a tool call that was already being sent", Fault.INTERNAL)
        usage = _usage(output.finished.usage)
        return data + named_event("message_delta", delta=self._stop(output.finished), usage=usage)

    def ping(self) -> bytes:
        # The SDKs swallow pings, so an agent that times the gaps in an omitted thought needs a delta too.
        delta = self._delta("thinking_delta", thinking="") if self._is_thinking else b""
        return named_event("ping") + delta

    def end(self) -> bytes:
        return named_event("message_stop")

    def fail(self, error: RequestError) -> bytes:
        return named_event("error", **anthropic_error(error))

    def whole(self, outputs: list[Output]) -> dict[str, Any]:
        (output,) = outputs
        assert output.finished
        content = [self._content(block) for block in output.blocks if not _is_unfinished_call(block)]
        return self._message(content, output.finished.usage) | self._stop(output.finished)

    def _write_block(self, block: Block) -> bytes:
        if block.is_new and _is_unfinished_call(block):
            return b""
        data, is_thought = b"", block.channel is Channel.REASONING
        self._is_thinking = is_thought and not block.ended
        if block.is_new:
            self._index += 1
            empty = self._content(Block(block.channel, block.name))
            data += named_event("content_block_start", index=self._index, content_block=empty)
        if (text := block.new_text) and not (is_thought and self._omits_thought):
            kind, key = _DELTAS[block.channel]
            data += self._delta(kind, **{key: text})
        if block.ended and is_thought:
            data += self._delta("signature_delta", signature=self._content(block)["signature"])
        if _is_unfinished_call(block):  # it never stops, as agents run a call as soon as its block does
            self._has_broken_call = True
        elif block.ended:
            data += named_event("content_block_stop", index=self._index)
        return data

    def _delta(self, kind: str, **fields: str) -> bytes:
        return named_event("content_block_delta", index=self._index, delta={"type": kind, **fields})

    def _message(self, content: list[dict[str, Any]], usage: Usage) -> dict[str, Any]:
        message = {"id": self._id, "type": "message", "role": "assistant", "model": self._body.model}
        no_stop = {"stop_reason": None, "stop_sequence": None}
        return message | no_stop | {"content": content, "usage": _usage(usage)}

    def _content(self, block: Block) -> dict[str, Any]:
        if block.channel is Channel.CONTENT:
            return {"type": "text", "text": block.text}
        if block.channel is Channel.REASONING:
            shown, hidden = ("", block.text) if self._omits_thought else (block.text, "")
            return {"type": "thinking", "thinking": shown, "signature": seal(hidden) if block.ended else ""}
        arguments = block.arguments() if block.ended else {}
        return {"type": "tool_use", "id": new_id("toolu"), "name": block.name, "input": arguments}

    def _stop(self, finished: Finished) -> dict[str, str | None]:
        match finished.reason:
            case "tool_calls":
                reason = "tool_use"
            case "stop":
                reason = "end_turn" if finished.stop_string is None else "stop_sequence"
            case "length":
                had_room = finished.usage.completion_tokens >= (self._body.max_tokens or 0)
                reason = "max_tokens" if had_room else "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": finished.stop_string}


def _is_unfinished_call(block: Block) -> bool:
    """This dialect cannot mark a call as unfinished, so one is left out where it can be."""
    return block.is_call and block.ended and not block.whole


def _usage(usage: Usage) -> dict[str, Any]:
    """Clients add the three input counts up to get the prompt's length."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
