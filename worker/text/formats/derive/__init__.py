"""Reads a format from a chat template, by rendering conversations that differ in one thing."""

from dataclasses import replace

from ..common import COMMON_CALLS
from ..format import Format
from ..harmony import ChannelFormat
from .calls import find_calls, reads_back
from .declared import declared_calls, with_optional_opener
from .samples import ARGUMENTS, NAMES, TOOLS, VALUES, Samples
from .thoughts import find_message_format
from .turns import find_turn_tokens

__all__ = ["Samples", "derive"]


def derive(samples: Samples) -> Format:
    format = find_message_format(samples)
    calls, call_ends = find_calls(samples, format)
    format = replace(
        format, calls=calls, bridge=format.bridge or samples.bridge_in(calls.separator if calls else "")
    )
    cause = ""  # why the template cannot offer tools
    if calls and not reads_back(samples, format, call_ends):
        calls, cause = None, "the calls that its chat template writes cannot be read back"
    elif not calls and VALUES[0] in samples.calls(ARGUMENTS):
        cause = "its chat template writes calls in an unknown layout"
    elif not (calls := calls or declared_calls(samples)):
        cause = "its chat template shows no way to write a call"
    if NAMES[0] not in samples.whole_prompt(tools=TOOLS):
        cause = "its chat template ignores them"
        # A distilled model inherits its teacher's template. Only a token shows that it learnt the format.
        calls = calls if calls and calls.opener in samples.tokens else None
    format = replace(format, calls=calls or COMMON_CALLS, tools_in_system=cause)
    format = with_optional_opener(samples, ChannelFormat.of(format))
    return find_turn_tokens(samples, format, call_ends)
