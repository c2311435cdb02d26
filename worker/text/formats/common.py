"""Tool use for a model whose template has none that can be read.

The tools are described in the system prompt. If the model has no way of its own to write calls, they are
plain text in its turns, between the tags of Hermes and Qwen. Most open training sets use those, so many such
models have seen them.
"""

import json
from collections.abc import Iterable
from typing import Any

from .calls import Calls
from .json_calls import JsonEnvelope

COMMON_CALLS = Calls(
    JsonEnvelope(),
    head="<tool_call>\n",
    tail="\n</tool_call>",
    separator="\n",
    opener="<tool_call>",
    lead="\n",
)


def describe_tools(tools: Iterable[dict[str, Any]], calls: Calls) -> str:
    """`tools` are as a template takes them."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = calls.write([("TOOL_NAME", {"PARAMETER": "VALUE"})])
    return (
        f"You have these tools:\n{listed}\n\n"
        f"To use a tool, write this and wait for its result:\n{example}\n\n"
        "Use a tool only when the request needs one. Otherwise, answer in plain words."
    )
