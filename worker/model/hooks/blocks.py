"""MiniMax M3's choice of key blocks, for rows of unlike length.

It takes a pass's queries to lie in the last slots, which is so only for the longest row. So each row chooses
alone, from its own keys.
"""

from functools import partial
from types import SimpleNamespace
from typing import Any

import mlx.core as mx

from .parts import ModelParts
from .replace import replace


def choose_by_row(parts: ModelParts) -> None:
    for module in parts.module.modules():
        if hasattr(module, "_block_mask"):
            replace(module, "_block_mask", partial(_block_mask, module._block_mask))


def _block_mask(stock: Any, x: mx.array, mask: Any, offset: Any, cache: Any) -> Any:
    # This call writes every row's keys. Its choice is lazy, so it costs nothing where it goes unused.
    chosen = stock(x, mask, offset, cache)
    lengths = [offset] if isinstance(offset, int) else offset.tolist()
    if chosen is mask or min(lengths) == max(lengths):
        return chosen
    keys, rows = cache.keys_and_values()[0], []
    for row, length in enumerate(lengths):
        own, end = slice(row, row + 1), length + x.shape[1]
        written = SimpleNamespace(update_and_fetch=lambda *_, seen=keys[own, :, :end]: (seen, None))
        visible = stock(x[own], mask[own, ..., :end], length, written)
        visible = mx.pad(visible, [(0, 0)] * 3 + [(0, keys.shape[2] - end)])
        rows.append(mx.broadcast_to(visible, (1, *chosen.shape[1:])))
    return mx.concatenate(rows)
