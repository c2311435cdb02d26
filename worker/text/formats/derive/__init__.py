"""Reads a format from a chat template, by rendering conversations that differ in one thing."""

from dataclasses import replace

from ..format import Format
from ..harmony import ChannelFormat
from .calls import find_calls, reads_back
from .declared import declared_calls, with_optional_opener
from .samples import Render, Samples
from .thoughts import find_message_format
from .turns import find_turn_tokens

__all__ = ["Render", "Samples", "derive"]


def derive(samples: Samples) -> Format:
    format = find_message_format(samples)
    calls, call_ends = find_calls(samples, format)
    format = replace(
        format, calls=calls, bridge=format.bridge or samples.bridge_in(calls.separator if calls else "")
    )
    if calls and not reads_back(samples, format, call_ends):
        format = replace(
            format, calls=None, no_calls="the calls that its chat template writes cannot be read back"
        )
    elif not calls and not samples.shows_calls:
        format = replace(format, calls=declared_calls(samples))
    elif not calls:
        format = replace(format, no_calls="its chat template writes calls in an unknown layout")
    format = with_optional_opener(samples, ChannelFormat.of(format))
    return find_turn_tokens(samples, format, call_ends)
