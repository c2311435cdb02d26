"""A worker's events, joined by choice. A stream joins each batch; an unstreamed reply joins them all."""

from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter

import msgspec
from msgspec import Raw, Struct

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
        if channel in (Channel.CALL_NAME, Channel.CHECK):
            merged += run  # each one stands alone
        else:
            merged.append(Piece(channel, "".join([piece.text for piece in run])))
    return merged


def without_broken_calls(output: Output, keep_cut_off: bool = True) -> Output:
    """Leaves out the calls that start in a finished output and never end."""
    kept: list[Piece] = []
    call: list[Piece] = []
    for piece in output.pieces:
        if piece.channel is Channel.CALL_NAME:
            call = [piece]
        elif call and piece.channel is Channel.CALL_ARGUMENTS:
            call.append(piece)
        else:
            kept += [*call, piece] if piece.channel is Channel.CALL_END else [piece]
            call = []
    cut_off = output.finished is not None and output.finished.reason == "length"
    output.pieces = kept + call if cut_off and keep_cut_off else kept
    return output


def arguments_object(text: str) -> Raw:
    """A whole call's arguments, for a dialect that sends an object. Parsing them could alter a number."""
    return Raw(msgspec.json.format(text.encode(), indent=-1))
