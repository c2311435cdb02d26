"""Whether a checkpoint can load at all, judged from its `config.json` with no MLX imported."""

import ast
import functools
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ...protocol.drafters import drafter_kind
from ...protocol.extras import command_for_missing
from ...protocol.model_config import ENCODER_TYPES, needs_mlx_vlm
from ...protocol.speech import speech_family
from ...protocol.vision import FAMILIES


def why_unsupported(config: dict[str, Any]) -> str | None:
    model_type = str(config.get("model_type") or "")
    if speech_family(config):
        return why_no_speech()
    if drafter_kind(config) != "draft_model":
        return "it is a drafter for another model, and cannot answer by itself"
    if config.get("model_file") or model_type in ENCODER_TYPES or model_type in {*FAMILIES, *_mlx_lm_types()}:
        return None
    if needs_mlx_vlm(config):
        command = command_for_missing("vlm")
        return command and f"its architecture needs mlx-vlm. Run `{command}`, and restart any running server"
    if not model_type:
        return "its config.json names no model_type"
    return f"the installed mlx-lm does not know its architecture, {model_type!r}"


def why_no_speech() -> str | None:
    command = command_for_missing("audio")
    return command and f"transcribing needs the audio extra. Run `{command}`"


@functools.cache
def _mlx_lm_types() -> frozenset[str]:
    """A module for each type, and tables of other spellings. Read as text, since importing them loads MLX."""
    spec = find_spec("mlx_lm")
    assert spec and spec.origin
    package = Path(spec.origin).parent
    types = {module.stem for module in (package / "models").iterdir()}
    for table in re.findall(
        r"^MODEL_\w*REMAPPING = (\{.*?^\})", (package / "utils.py").read_text(encoding="utf-8"), re.M | re.S
    ):
        types.update(key if isinstance(key, str) else key[0] for key in ast.literal_eval(table))
    return frozenset(types)
