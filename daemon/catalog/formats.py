"""What the chat templates of models show, whether or not the models are loaded."""

import subprocess
from collections.abc import Sequence

from ...protocol.commands import Load
from ...protocol.events import ModelInfo
from ..worker_process import run_module

_SECONDS_PER_MODEL = 60


def describe_models(loads: Sequence[Load]) -> list[ModelInfo]:
    """Blocks. It needs a tokenizer, so a process of its own does the work."""
    if not loads:
        return []
    try:
        return run_module(
            "mlxd.worker.services.describe", loads, list[ModelInfo], _SECONDS_PER_MODEL * len(loads)
        )
    except (OSError, subprocess.SubprocessError) as error:
        failure = {"no_tools": f"its chat template could not be examined: {error}"}
        return [ModelInfo(load.kind, 0, 0, format=failure) for load in loads]
