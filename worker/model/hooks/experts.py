"""Blocks of experts: joining their gate and up projections saves a kernel, and adapters follow their sort."""

import copy
from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map

from .guard import internal, require_same, required
from .parts import ModelParts, is_expert_projection, weight_shape
from .replace import intercept, proxied, replaced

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


def sort_order(indices: mx.array) -> mx.array:
    """The order in which a wide pass gives its pairs of a token and an expert to the projections."""
    return mx.argsort(mx.stop_gradient(indices).flatten())


def check_sort_order(block: Any) -> None:
    """In any other order, a row would get another row's adapter. The block's own work is never computed."""
    tokens = mx.arange(_SORTED_FROM)
    indices = (tokens % 2).reshape(1, -1, 1)

    def compare(projection: Any, x: mx.array, experts: mx.array, sorted_indices: bool) -> mx.array:
        if not mx.array_equal(x[..., 0].flatten(), sort_order(indices) if sorted_indices else tokens):
            raise ValueError("its experts take their tokens in another order")
        return projection(x, experts, sorted_indices=sorted_indices)

    with required("an adapter on experts"):
        name = next(name for name in ("gate_up_proj", "up_proj", "fc1") if name in block)
        with replaced(proxied(block, name, compare)):
            block(tokens[None, :, None] + mx.zeros(weight_shape(block[name])[2]), indices)
