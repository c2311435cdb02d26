"""The language models that only mlx-vlm has, made to be called as mlx-lm's are.

mlx-vlm is pinned to one version, so these changes fit. Its processors are never loaded: they would run a
checkpoint's code without being asked to.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx

from ..weights import read_weights
from .loader import reading_only
from .replace import intercept, replace, replaced


def load_model(folder: Path) -> tuple[Any, dict[str, Any]]:
    """A language model whose weights are not read yet, and its checkpoint's config."""
    from mlx_vlm import utils  # pyright: ignore[reportMissingImports]

    # Its own reader rewrites the header of a file that MLX cannot read, and mlxd never writes to a model.
    with (
        reading_only(utils, folder),
        replaced((utils, "_load_safetensors", lambda file: read_weights([file]))),
    ):
        module = utils.load_model(folder, lazy=True, trust_remote_code=False).language_model
        config = utils.load_config(folder)
    family = sys.modules[type(module).__module__]
    if config["model_type"] == "deepseek_v4":
        replace(family, "PoolingCache", _overlapping_pool())
    elif config["model_type"] == "glm5_next":
        # It would keep every head's keys for the first 32,768 tokens, at 64 times the size of its cache.
        replace(family, "_MAX_PROJECTED_PREFILL_TOKENS", 0)
    return intercept(module, _logits), config


def _logits(forward: Callable[..., Any], module: Any, tokens: mx.array, cache: list[Any]) -> mx.array:
    return forward(module, tokens, cache=cache).logits


def _overlapping_pool() -> type:
    """DeepSeek V4 pools each group of 4 tokens with the group before, which mlx-vlm forgets between passes.

    So this cache hands that group to the pass again, and drops the pass's repeated result for it.
    """
    from mlx_vlm.models.cache import PoolingCache  # pyright: ignore[reportMissingImports]

    class OverlappingPool(PoolingCache):
        previous: list[mx.array] | None = None  # the last whole group's keys and gates
        repeated = 0  # groups, in the open pass

        def accumulate_windows(self, kv: mx.array, gate: mx.array, offset: int) -> Any:
            ready: Any = super().accumulate_windows(kv, gate, offset)
            *groups, start = ready
            self.repeated = 0
            if self.ratio == 4 and groups[0].size:
                previous, self.previous = self.previous, [part[:, -self.ratio :] + 0 for part in groups]
                if previous:
                    groups = [mx.concatenate([a, b], axis=1) for a, b in zip(previous, groups, strict=True)]
                    self.repeated = 1
            return *groups, start - self.repeated * self.ratio

        def update_and_fetch(self, px: mx.array) -> mx.array:
            return super().update_and_fetch(px[:, self.repeated :])

    return OverlappingPool
