"""Fills in the calls of templates that offer tools and never write a call."""

import re
from dataclasses import replace

from ..calls import Calls
from ..format import Format
from ..json_calls import JsonEnvelope
from ..literal_calls import LiteralArguments
from ..markers import NAME, TAG
from .samples import TOOLS, Samples

_EXAMPLE = re.compile(
    rf"""(?P<opener>{TAG.pattern})(?P<gap>\s*)(?P<list>\[\s*)?\{{\s*["']name["']\s*:[^\n]*?"""
    rf"""["'](?P<key>arguments|parameters)["']\s*:[^\n]*\}}[,. \]]*"""
    rf"""(?P<last_gap>\s*)(?P<closer>{TAG.pattern})"""
)
_JSON_LIST = re.compile(rf"(?P<opener>{TAG.pattern})[^.<\n]{{0,40}}JSON (list|array)")
# Families whose template says nothing at all, by the tokens that only they have.
_BY_TOKENS = (
    Calls(
        LiteralArguments(),
        open="<|tool_call_start|>[",
        head=NAME,
        separator=", ",
        close="]<|tool_call_end|>",
        opener="<|tool_call_start|>",
    ),
    Calls(
        JsonEnvelope(), open="<|tool_call|>[", separator=", ", close="]<|/tool_call|>", opener="<|tool_call|>"
    ),
)
_OPTIONAL_OPENER = "<|python_tag|>"


def declared_calls(samples: Samples) -> Calls | None:
    """From the example or the words in the template's instructions, or else from the vocabulary."""
    prompt = samples.whole_prompt(tools=TOOLS)
    for example in _EXAMPLE.finditer(prompt):
        if TOOLS[0].name in example[0]:
            continue
        layout = JsonEnvelope(("name", example["key"]), arguments_key=example["key"])
        opener, start, end = example["opener"], example["opener"] + example["gap"], example["last_gap"]
        if example["list"]:
            close = "]" + end + example["closer"]
            return Calls(layout, open=start + "[", separator=", ", close=close, opener=opener, lead=end)
        return Calls(layout, head=start, tail=end + example["closer"], separator=end, opener=opener, lead=end)
    if words := _JSON_LIST.search(prompt):
        opener = words["opener"]
        return Calls(JsonEnvelope(), open=opener + "[", separator=", ", close="]", opener=opener)
    return next((calls for calls in _BY_TOKENS if calls.last_tag in samples.tokens), None)


def with_optional_opener(samples: Samples, format: Format) -> Format:
    """Llama writes a token before some of its bare calls. Its template does so only for built-in tools."""
    calls = format.calls
    if calls and calls.bare and not calls.open and not format.bridge and _OPTIONAL_OPENER in samples.tokens:
        return replace(format, calls=replace(calls, open=_OPTIONAL_OPENER, opener=_OPTIONAL_OPENER))
    return format
