"""A program that reads a JSON list of `Load`s, and prints a `ModelInfo` for each.

It loads no weights, so the daemon and `mlxd doctor` can ask about a model that is not running.
Only the fields that the chat template and the vocabulary decide are filled in.
"""

import sys
from pathlib import Path

import msgspec

from ...protocol.commands import Load
from ...protocol.events import ModelInfo
from ..text.frontend import Frontend


def describe(load: Load) -> ModelInfo:
    try:
        frontend = Frontend(
            Path(load.folder), 0, trust_remote_code=load.trust_remote_code, chat_template=load.chat_template
        )
    except Exception as error:  # a broken checkpoint must not hide the others
        return ModelInfo(
            load.kind, 0, 0, format={"no_tools": f"its tokenizer or template does not load: {error}"}
        )
    tools, thinking = frontend.supports_tools, frontend.supports_thinking
    return ModelInfo(
        load.kind,
        0,
        0,
        tools,
        thinking,
        frontend.template,
        format=frontend.format,
        infill=frontend.supports_infill,
    )


if __name__ == "__main__":
    loads = msgspec.json.decode(sys.stdin.buffer.read(), type=list[Load])
    sys.stdout.buffer.write(b"\n" + msgspec.json.encode([describe(load) for load in loads]))
