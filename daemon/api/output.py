"""A worker's events, joined by choice into blocks of thought, text and calls: what every dialect writes.

A stream joins each batch of events as it arrives. An unstreamed reply joins them all as one batch.
"""

from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Raw, Struct

from ...protocol.events import Channel, Delta, Finished, Logprob, Piece, Progress
from .wire import encode

_IMPOSSIBLE = -9999.0  # JSON has no infinity, and this is what OpenAI sends


class Block(Struct, gc=False):
    channel: Channel  # REASONING, CONTENT, or CALL_ARGUMENTS for a call
    name: str = ""  # of the tool
    parts: list[str] = []  # of its text, from its start
    written: int = 0  # how many of the parts came in earlier batches
    is_new: bool = True  # it starts in this batch
    ended: bool = False
    whole: bool = True  # False for a call until the model closes it, and for what the token limit cut off

    @property
    def is_call(self) -> bool:
        return self.channel is Channel.CALL_ARGUMENTS

    @property
    def text(self) -> str:
        return "".join(self.parts)

    @property
    def new_text(self) -> str:
        return "".join(self.parts[self.written :])

    def arguments(self) -> Raw:
        """A whole call's, for a dialect that sends an object. Parsing them could alter a number."""
        return Raw(msgspec.json.format(self.text.encode(), indent=-1))


class Output(Struct, gc=False):
    """What one batch adds to one choice. Its first block may have started in an earlier batch."""

    choice: int
    blocks: list[Block] = []
    logprobs: list[Logprob] = []
    checks: list[str] = []  # the texts of `Channel.CHECK`, which must pass before any of this is sent
    finished: Finished | None = None

    def text(self, channel: Channel) -> str:
        return "".join([block.new_text for block in self.blocks if block.channel is channel])

    def encoded_logprobs(self, *channels: Channel) -> list[Raw]:
        """In the shape that chat completions, Responses and Ollama share.

        Each is encoded at once. A long reply's would be millions of objects, to collect and then to encode.
        """
        return [_encode_logprob(entry) for entry in self.logprobs if entry.channel in channels]

    def add(self, piece: Piece) -> None:
        channel, blocks = piece.channel, self.blocks
        if blocks and blocks[-1].channel is channel:
            blocks[-1].parts.append(piece.text)
        elif channel is Channel.CHECK:
            self.checks.append(piece.text)
        elif channel is Channel.CALL_END:
            blocks[-1].whole = blocks[-1].ended = True
        elif channel is Channel.CALL_NAME:
            self._drop_broken_call()
            blocks.append(Block(Channel.CALL_ARGUMENTS, piece.text, whole=False))
        elif piece.text:
            self._drop_broken_call()  # the text before that call then goes on
            if not blocks or blocks[-1].channel is not channel:
                blocks.append(Block(channel))
            blocks[-1].parts.append(piece.text)

    def finish(self, finished: Finished) -> None:
        self.finished = finished
        if finished.reason != "length":
            self._drop_broken_call()
        elif self.blocks and not self.blocks[-1].ended:
            self.blocks[-1].whole = False

    def _drop_broken_call(self) -> None:
        """The reply is moving on. A call that it leaves open is left out, if none of it has been sent."""
        if self.blocks and self.blocks[-1].is_new and not self.blocks[-1].whole:
            self.blocks.pop()


class Joiner:
    """Joins the batches of one generation, whose choices are numbered from `first_choice`."""

    def __init__(self, first_choice: int = 0) -> None:
        self._first_choice = first_choice
        self._latest: dict[int, Output] = {}

    def join(self, events: Iterable[Progress | Delta | Finished]) -> list[Output]:
        outputs: dict[int, Output] = {}
        for event in events:
            if isinstance(event, Progress):
                continue
            if (output := outputs.get(event.choice)) is None:
                output = outputs[event.choice] = self._next_output(event.choice)
            if isinstance(event, Finished):
                output.finish(event)
                continue
            output.logprobs += event.logprobs or ()
            for piece in event.pieces:
                output.add(piece)
        for output in outputs.values():
            for block in output.blocks if output.finished else output.blocks[:-1]:
                block.ended = True
        return list(outputs.values())

    def _next_output(self, choice: int) -> Output:
        """It starts with the block that the choice's last output left open."""
        output, latest = Output(self._first_choice + choice), self._latest.get(choice)
        if latest and latest.blocks and not (block := latest.blocks[-1]).ended:
            block.is_new, block.written = False, len(block.parts)
            output.blocks.append(block)
        self._latest[choice] = output
        return output


def finite(logprob: float) -> float:
    return max(_IMPOSSIBLE, logprob)


def _encode_logprob(entry: Logprob) -> Raw:
    alternatives = [_token(*top) for top in entry.top]
    return Raw(encode(_token(entry.token, entry.logprob) | {"top_logprobs": alternatives}))


def _token(token: bytes, logprob: float) -> dict[str, Any]:
    return {"token": token.decode(errors="replace"), "logprob": finite(logprob), "bytes": list(token)}
