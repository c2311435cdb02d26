"""Checks finished values against the schemas that a grammar enforced only in part."""

import json

from ...protocol.errors import RequestError
from ...protocol.events import Channel
from ...protocol.validation import check
from ..pool import Stream
from .output import Output


async def checked(stream: Stream, outputs: list[Output]) -> list[Output]:
    """Runs the checks among the pieces and takes them out. One that fails raises a `RequestError`."""
    for output in outputs:
        if due := [piece for piece in output.pieces if piece.channel is Channel.CHECK]:
            for piece in due:
                try:
                    await check(*json.loads(piece.text))
                except RequestError as error:
                    stream.reject(error)
                    raise
            output.pieces = [piece for piece in output.pieces if piece.channel is not Channel.CHECK]
    return outputs
