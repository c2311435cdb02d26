"""Log probabilities in the shape that chat completions, Responses and Ollama share."""

from collections.abc import Iterable
from typing import Any

from ...protocol.events import Channel, Logprob

_IMPOSSIBLE = -9999.0  # JSON has no infinity, and this is what OpenAI sends


def finite(logprob: float) -> float:
    return max(_IMPOSSIBLE, logprob)


def describe_logprobs(logprobs: Iterable[Logprob], *channels: Channel) -> list[dict[str, Any]]:
    return [
        _token(entry.token, entry.logprob) | {"top_logprobs": [_token(*top) for top in entry.top]}
        for entry in logprobs
        if entry.channel in channels
    ]


def _token(token: bytes, logprob: float) -> dict[str, Any]:
    return {"token": token.decode(errors="replace"), "logprob": finite(logprob), "bytes": list(token)}
