"""mlx-lm keeps each projection of a block's experts in one layer. This brings PEFT's updates into that form.

transformers 4 has a layer for each expert. transformers 5 has two parameters for them all, one of which holds
the gate projection and then the up projection.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import mlx.core as mx

from ..hooks.parts import is_expert_projection, weight_shape
from .layouts import AdapterWeights, LayerUpdate

_ONE_EXPERT = re.compile(r"(.+)\.experts\.(\d+)\.(\w+)")
_ALL_EXPERTS = re.compile(r"(.+)\.experts(?:\.base_layer)*")
_NAMES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


def scaled_updates(adapter: AdapterWeights, layer_at: Callable[[str], Any]) -> dict[str, LayerUpdate]:
    """By the paths of mlx-lm's layers, where the model has them."""

    def down_shape(block: str) -> tuple[int, ...] | None:
        layer = layer_at(f"{block}.switch_mlp.down_proj")
        return weight_shape(layer) if is_expert_projection(layer) else None

    updates: dict[str, LayerUpdate] = {}
    groups: dict[tuple[str, int], dict[int, LayerUpdate]] = defaultdict(dict)  # by path and number of experts
    for path, update in adapter.updates.items():
        scaled = replace(update, up=adapter.scale(path, update.down.shape[-2]) * update.up)
        one, whole = _ONE_EXPERT.fullmatch(path), _ALL_EXPERTS.fullmatch(path)
        if one and (shape := down_shape(one[1])):
            groups[f"{one[1]}.switch_mlp.{_NAMES.get(one[3], one[3])}", shape[0]][int(one[2])] = scaled
        elif whole and (shape := down_shape(whole[1])):
            updates |= _split(whole[1], update, shape, adapter.scale)
        else:
            updates[path] = scaled
    updates |= {path: _stack(path, group, count) for (path, count), group in groups.items()}
    for block in sorted({path.rpartition(".")[0] for path in updates}):
        halves = [f"{block}.gate_proj", f"{block}.up_proj"]
        if is_expert_projection(layer_at(f"{block}.gate_up_proj")) and updates.keys() & halves:
            updates[f"{block}.gate_up_proj"] = _join([updates.pop(half, None) for half in halves])
    return updates


def _join(halves: list[LayerUpdate | None]) -> LayerUpdate:
    """For a layer that the engine has made of the gate and up projections. Each half keeps its own ranks."""
    downs, ups = [], []
    for at, half in enumerate(halves):
        if half:
            downs.append(half.down)
            ups.append(mx.concatenate([half.up * (at == 0), half.up * (at == 1)], axis=-1))
    return LayerUpdate(mx.concatenate(downs, axis=-2), mx.concatenate(ups, axis=-2))


def _stack(path: str, group: dict[int, LayerUpdate], count: int) -> LayerUpdate:
    shapes = {(each.down.shape, each.up.shape) for each in group.values()}
    if len(shapes) > 1 or max(group) >= count or any(each.magnitude is not None for each in group.values()):
        raise ValueError(f"its updates to {path} are not plain LoRA of one size, for up to {count} experts")
    like = next(iter(group.values()))
    experts = [group.get(index) or LayerUpdate(like.down, mx.zeros_like(like.up)) for index in range(count)]
    return LayerUpdate(mx.stack([each.down for each in experts]), mx.stack([each.up for each in experts]))


def _split(
    block: str, update: LayerUpdate, down_shape: tuple[int, ...], scale: Callable[[str, int], float]
) -> dict[str, LayerUpdate]:
    """The file does not say which parameter an update is for, but its shape does."""
    count, hidden, inner = down_shape
    (ranks, inputs), outputs = update.down.shape, update.up.shape[1]
    name = {(hidden, 2 * inner): "gate_up_proj", (inner, hidden): "down_proj"}.get((inputs, outputs))
    if not name or ranks % count:
        raise ValueError(f"it was made for another model: no projection of {block} is {(outputs, inputs)}")
    down, up = update.down.reshape(count, -1, inputs), update.up.reshape(-1, count, outputs).swapaxes(0, 1)
    up = scale(f"{block}.experts.{name}", ranks // count) * up
    parts = {name: up} if name == "down_proj" else {"gate_proj": up[..., :inner], "up_proj": up[..., inner:]}
    return {f"{block}.switch_mlp.{name}": LayerUpdate(down, part) for name, part in parts.items()}
