"""`/v1/chat/completions`."""

from collections import Counter
from typing import Any

from aiohttp import web

from ....protocol.events import Channel, Piece
from ...config.schema import ReasoningFormat
from ...pool import POOL
from ..logprobs import describe_logprobs
from ..output import Output
from ..relay import relay
from ..wire import new_id
from .chat_request import ChatRequest
from .chunks import ChunkWriter


async def chat_completions(request: web.Request, body: ChatRequest) -> web.StreamResponse:
    card = request.app[POOL].card(body.model)
    writer = ChatWriter(body, body.chosen_reasoning_format() or card.reasoning_format)
    return await relay(request, body.model, [body.generation()], writer, streamed=body.stream)


class ChatWriter(ChunkWriter):
    id_prefix = "chatcmpl"
    chunk_object = "chat.completion.chunk"
    whole_object = "chat.completion"

    def __init__(self, body: ChatRequest, reasoning_format: ReasoningFormat) -> None:
        super().__init__(body)
        self._wants_logprobs = body.logprobs
        self._reasoning_format = reasoning_format
        self._calls: Counter[int] = Counter()  # by choice
        self._in_raw_thought: set[int] = set()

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
                "message": _message(self._deltas(output)),
                "logprobs": self._logprobs(output) if self._wants_logprobs else None,
                "finish_reason": output.finished.reason,
            }
            for output in outputs
            if output.finished
        ]
        return self.completion(choices, outputs)

    def _deltas(self, output: Output) -> list[dict[str, Any]]:
        deltas = []
        for piece in self._inline_thought(output) if self._reasoning_format == "raw" else output.pieces:
            match piece.channel:
                case Channel.CONTENT:
                    deltas.append({"content": piece.text})
                case Channel.REASONING if self._reasoning_format == "parsed":
                    deltas.append({"reasoning_content": piece.text})
                case Channel.CALL_NAME:
                    function = {"name": piece.text, "arguments": ""}
                    call = {"id": new_id("call"), "type": "function", "function": function}
                    deltas.append({"tool_calls": [{"index": self._calls[output.choice], **call}]})
                    self._calls[output.choice] += 1
                case Channel.CALL_ARGUMENTS:
                    call = {"index": self._calls[output.choice] - 1, "function": {"arguments": piece.text}}
                    deltas.append({"tool_calls": [call]})
        return deltas

    def _inline_thought(self, output: Output) -> list[Piece]:
        """Reasoning as content between think tags, whatever markers the model itself uses."""
        pieces, was_thinking = [], output.choice in self._in_raw_thought
        for piece in output.pieces:
            thinking = piece.channel is Channel.REASONING
            if thinking != was_thinking:
                pieces.append(Piece(Channel.CONTENT, "<think>" if thinking else "</think>"))
            pieces.append(Piece(Channel.CONTENT, piece.text) if thinking else piece)
            was_thinking = thinking
        if was_thinking and output.finished:
            pieces.append(Piece(Channel.CONTENT, "</think>"))
        (self._in_raw_thought.add if was_thinking else self._in_raw_thought.discard)(output.choice)
        return pieces

    def _logprobs(self, output: Output) -> dict[str, Any]:
        if self._reasoning_format == "raw":
            return {"content": describe_logprobs(output.logprobs, Channel.REASONING, Channel.CONTENT)}
        logprobs = {"content": describe_logprobs(output.logprobs, Channel.CONTENT)}
        if self._reasoning_format == "parsed" and (
            thought := describe_logprobs(output.logprobs, Channel.REASONING)
        ):
            logprobs["reasoning_content"] = thought
        return logprobs


def _choice(index: int, delta: dict[str, Any], finish_reason: str | None = None) -> dict[str, Any]:
    return {"index": index, "delta": delta, "finish_reason": finish_reason}


def _message(deltas: list[dict[str, Any]]) -> dict[str, Any]:
    """Adds deltas up, as a streaming client does."""
    calls: list[dict[str, Any]] = []
    for call in (call for delta in deltas for call in delta.get("tool_calls", ())):
        if call.pop("index") == len(calls):
            calls.append(call)
        else:
            calls[-1]["function"]["arguments"] += call["function"]["arguments"]
    content = "".join(delta.get("content", "") for delta in deltas)
    message: dict[str, Any] = {"role": "assistant", "content": None if calls and not content else content}
    if reasoning := "".join(delta.get("reasoning_content", "") for delta in deltas):
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = calls
    return message
