"""Checks finished values against the schemas that a grammar enforced only in part."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

from ...protocol.errors import RequestError
from ...protocol.events import Channel
from ...protocol.validation import check
from ..pool import Stream
from .output import Output

# Each waits for a process. They are apart from the loop's own threads, which slow checks would use up.
_THREADS = ThreadPoolExecutor(4, "check")


async def checked(stream: Stream, outputs: list[Output]) -> list[Output]:
    """Runs the checks among the pieces and takes them out. One that fails raises a `RequestError`."""
    for output in outputs:
        if due := [piece for piece in output.pieces if piece.channel is Channel.CHECK]:
            for piece in due:
                try:
                    await asyncio.get_running_loop().run_in_executor(_THREADS, check, *json.loads(piece.text))
                except RequestError as error:
                    stream.reject(error)
                    raise
            output.pieces = [piece for piece in output.pieces if piece.channel is not Channel.CHECK]
    return outputs
