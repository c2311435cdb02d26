"""Joins the gate and up projections of a block of experts into one, which saves a kernel in every layer."""

import copy
from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map

from .guard import internal, require_same
from .parts import ModelParts, is_expert_projection, weight_shape
from .replace import intercept

_SORTED_FROM = 64  # pairs of a token and an expert, as in mlx-lm
_CHECKED_EXPERTS = 2  # the check widens their weights to float32, so it takes few


def join(parts: ModelParts) -> None:
    """Call this before the weights are read.

    A block's two projections then exist twice only while the down projections are still on disk, so the peak
    stays under the size of the whole model.
    """
    if not parts.has_experts:
        return
    kind = internal("models.switch_layers:SwitchGLU")
    checked: set[str] = set()  # blocks of one layout run the same kernels
    # A list of all modules would keep the old projections alive.
    for block in [each for each in parts.module.modules() if type(each) is kind]:
        if (layout := _layout(block.gate_proj)) and layout == _layout(block.up_proj):
            if layout not in checked:
                _check(block)
                checked.add(layout)
            mx.eval(_join(block).gate_up_proj.parameters())


def _layout(projection: Any) -> str | None:
    """Equal for projections that can be joined. One scale for a whole expert cannot serve two."""
    if not is_expert_projection(projection) or "global_scale" in projection:
        return None
    arrays = sorted((name, array.shape, str(array.dtype)) for name, array in projection.items())
    return repr([arrays, *(getattr(projection, name, None) for name in ("bits", "group_size", "mode"))])


def _join(block: Any) -> Any:
    gate, up = block.pop("gate_proj"), block.pop("up_proj")
    block.gate_up_proj = copy.copy(gate)
    for name in gate:
        block.gate_up_proj[name] = mx.concatenate([gate[name], up[name]], axis=1)
    return intercept(block, _run_joined)


def _run_joined(forward: Callable[..., Any], block: Any, x: mx.array, indices: mx.array) -> mx.array:
    x, experts, order = mx.expand_dims(x, (-2, -3)), indices, None
    if sort := indices.size >= _SORTED_FROM:
        x, experts, order = internal("models.switch_layers:_gather_sort")(x, indices)
    gate, up = mx.split(block.gate_up_proj(x, experts, sorted_indices=sort), 2, axis=-1)
    x = block.down_proj(block.activation(up, gate), experts, sorted_indices=sort)
    if sort:
        x = internal("models.switch_layers:_scatter_unsort")(x, order, indices.shape)
    return x.squeeze(-2)


def _check(block: Any) -> None:
    """Compare a joined copy with mlx-lm's block, both with and without sorting by expert."""
    plain = copy.copy(block)
    for name in ("gate_proj", "up_proj", "down_proj"):
        plain[name] = copy.copy(block[name])
        plain[name].update(tree_map(lambda array: array[:_CHECKED_EXPERTS], block[name].parameters()))
    joined, (count, _, width) = _join(copy.copy(plain)), weight_shape(plain.gate_proj)
    for tokens in (3, _SORTED_FROM // 2):
        x = mx.random.normal((1, tokens, width), key=mx.random.key(0))
        indices = mx.random.randint(0, count, (1, tokens, 2), key=mx.random.key(0))
        require_same(joined(x, indices), plain(x, indices), "their results differ from mlx-lm's")
