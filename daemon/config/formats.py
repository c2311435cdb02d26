"""What the chat templates of models show, whether or not the models are loaded."""

import os
import subprocess
import sys
from collections.abc import Sequence

import msgspec

from ...protocol.commands import Load
from ...protocol.events import ModelInfo

_SECONDS_PER_MODEL = 60


def describe_models(loads: Sequence[Load]) -> list[ModelInfo]:
    """Blocks. It takes a tokenizer, so a process of its own does the work."""
    if not loads:
        return []
    environment = {key: value for key, value in os.environ.items() if key != "MLXD_API_KEY"}
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", "mlxd.worker.describe"],
            input=msgspec.json.encode(loads),
            capture_output=True,
            env=environment | {"HF_HUB_OFFLINE": "1"},
            timeout=_SECONDS_PER_MODEL * len(loads),
            check=True,
        )
    except subprocess.SubprocessError as error:
        failure = {"no_tools": f"its chat template could not be examined: {error}"}
        return [ModelInfo(load.kind, 0, 0, format=failure) for load in loads]
    return msgspec.json.decode(done.stdout.splitlines()[-1], type=list[ModelInfo])
