"""A worker's events, joined by choice. A stream joins each batch; an unstreamed reply joins them all."""

from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter
from typing import Any

from msgspec import Struct
from pydantic_core import from_json

from ...protocol.events import Channel, Delta, Finished, Logprob, Piece, Progress


class Output(Struct, gc=False):
    choice: int
    pieces: list[Piece]  # neighbouring text of one channel is merged
    logprobs: list[Logprob]
    finished: Finished | None = None

    def text(self, channel: Channel) -> str:
        return "".join(piece.text for piece in self.pieces if piece.channel is channel)


def join(events: Iterable[Progress | Delta | Finished], first_choice: int = 0) -> list[Output]:
    outputs: dict[int, Output] = {}
    for event in events:
        if isinstance(event, Progress):
            continue
        output = outputs.get(event.choice)
        if output is None:
            output = outputs[event.choice] = Output(first_choice + event.choice, [], [])
        if isinstance(event, Delta):
            output.pieces += event.pieces
            if event.logprobs:
                output.logprobs += event.logprobs
        else:
            output.finished = event
    for output in outputs.values():
        if len(output.pieces) > 1:
            output.pieces = _merge(output.pieces)
    return list(outputs.values())


def _merge(pieces: list[Piece]) -> list[Piece]:
    merged = []
    for channel, run in groupby(pieces, attrgetter("channel")):
        if channel is Channel.CALL_NAME:
            merged += run  # each one opens a call
        else:
            merged.append(Piece(channel, "".join([piece.text for piece in run])))
    return merged


def parse_arguments(text: str) -> dict[str, Any]:
    """A call's arguments as an object. Of a call that was cut off, the values that are whole."""
    try:
        arguments = from_json(text, allow_partial=True, allow_inf_nan=False)
    except ValueError:
        return {}
    return arguments if isinstance(arguments, dict) else {}
