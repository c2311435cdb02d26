"""The hooks that change a model for good, in their order."""

from typing import Any

import mlx.core as mx

from ....protocol.split import Part
from . import blocks, experts, latent, mixers, split
from .guard import optional, required
from .parts import ModelParts
from .replace import replace


def apply_hooks(module: Any, part: Part | None) -> ModelParts:
    """Takes a model whose weights are not read yet, and reads them."""
    parts = ModelParts(module)
    if parts.from_mlx_vlm:  # the hooks below are written for mlx-lm's layers
        mx.eval(module.parameters())
        return parts
    if getattr(module, "model_type", None) == "plamo3":
        with required("the fix to PLaMo 3's window"):
            # Its mask shows a token `window_size` earlier ones, and mlx-lm's cache would keep one fewer.
            replace(module.config, "window_size", module.config.window_size + 1)
    if part:
        with required("a split"):
            parts = split.cut(module, part)
    with optional("joined experts"):
        experts.join(parts)
    mx.eval(parts.module.parameters())
    with optional("absorbed attention"):
        latent.absorb(parts)
    with optional("a choice of key blocks for each row"):
        blocks.choose_by_row(parts)
    with optional("replays of its recurrent layers"):
        mixers.make_replayable(parts)
    return parts
