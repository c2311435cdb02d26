"""What stands in for a layer during a pass that has an adapter.

A layer's adapters lie side by side along the rank. A row's part of the hidden result is picked by a mask, so
any mix of adapters costs the same two small products, and none is padded or copied.
"""

from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from ..hooks.experts import sort_order
from .fit import Fitted, Use

_Columns = tuple[tuple[int, int], ...]  # each adapter's number and rank, in order


@dataclass
class Rows:
    """Each row's adapter in a pass, or 0 for none. One number stands for all rows."""

    adapters: tuple[int, ...]
    of_sorted_tokens: mx.array | None = None  # while experts run: the row that each sorted input came from
    _masks: dict[_Columns, mx.array] = field(default_factory=dict)

    def mask(self, columns: _Columns) -> mx.array | None:
        """`[rows, 1, columns]`, shared by all layers of the same ranks."""
        if len(self.adapters) > 1 and columns not in self._masks:
            owners = mx.array([adapter for adapter, rank in columns for _ in range(rank)])
            self._masks[columns] = (mx.array(self.adapters)[:, None, None] == owners).astype(mx.float32)
        return self._masks.get(columns)


class Bank:
    """All adapters' updates to one use of one layer."""

    def __init__(self, updates: dict[int, Fitted]) -> None:
        self.columns = tuple((adapter, each.down.shape[-2]) for adapter, each in updates.items())
        self.down = mx.contiguous(mx.concatenate([each.down for each in updates.values()], axis=-2))
        self.up = mx.contiguous(mx.concatenate([each.up for each in updates.values()], axis=-2))
        gains = {adapter: each.gain for adapter, each in updates.items() if each.gain is not None}
        self.gain_rows = {adapter: row for row, adapter in enumerate(gains, 1)}
        self.gains = mx.stack([mx.zeros(self.up.shape[-1]), *gains.values()]) if gains else mx.zeros(0)
        mx.eval(self.down, self.up, self.gains)

    @property
    def nbytes(self) -> int:
        return self.down.nbytes + self.up.nbytes + self.gains.nbytes

    def select(self, rows: Rows) -> "LowRankPair | None":
        """Only the columns from the first adapter in use to the last are read."""
        used = [at for at, (adapter, _) in enumerate(self.columns) if adapter in rows.adapters]
        if not used:
            return None
        columns = self.columns[used[0] : used[-1] + 1]
        start = sum(rank for _, rank in self.columns[: used[0]])
        part = slice(start, start + sum(rank for _, rank in columns))
        down, up = self.down[..., part, :].swapaxes(-1, -2), self.up[..., part, :]
        gain_rows = [self.gain_rows.get(adapter, 0) for adapter in rows.adapters]
        gains = (self.gains, mx.array(gain_rows)) if any(gain_rows) else None
        return LowRankPair(down, up, rows.mask(columns), gains)


@dataclass(frozen=True)
class LowRankPair:
    down: mx.array  # [inputs, columns], with the experts first if there are any
    up: mx.array  # [columns, outputs]
    mask: mx.array | None
    gains: tuple[mx.array, mx.array] | None  # DoRA's table, and each row's place in it

    def own_columns(self, hidden: mx.array) -> mx.array:
        return hidden if self.mask is None else _by_row(hidden, self.mask)


def _by_row(values: mx.array, factors: mx.array) -> mx.array:
    """Models flatten tokens and add axes for heads, but rows always come first."""
    if values.ndim == 3 and values.shape[0] == factors.shape[0]:
        return values * factors
    return (values.reshape(factors.shape[0], -1, values.shape[-1]) * factors).reshape(values.shape)


def _linear(delta: LowRankPair | None, x: mx.array, y: mx.array, bias: mx.array | None = None) -> mx.array:
    if delta is None:
        return y
    change = delta.own_columns(x @ delta.down) @ delta.up
    if delta.gains:
        table, places = delta.gains
        change = change + _by_row((y if bias is None else y - bias) + change, table[places][:, None])
    return y + change.astype(y.dtype)


@dataclass(frozen=True)
class AdaptedLayer:
    """A linear layer, an embedding or a projection of experts.

    It is no `Proxy`: a model that reads the layer's weight, and so would skip the adapter, must fail.
    """

    base: Any
    rows: Rows
    deltas: dict[Use, LowRankPair]

    def __call__(self, x: mx.array, *args: Any, **kwargs: Any) -> mx.array:
        y = self.base(x, *args, **kwargs)
        if delta := self.deltas.get(Use.EXPERTS):
            return y + self._experts(delta, x, *args, **kwargs).astype(y.dtype)
        if delta := self.deltas.get(Use.LOOKUP):
            return y + (delta.own_columns(delta.down[x]) @ delta.up).astype(y.dtype)
        return _linear(self.deltas.get(Use.LINEAR), x, y, self.base.get("bias"))

    def as_linear(self, x: mx.array) -> mx.array:
        return _linear(self.deltas.get(Use.OUTPUT), x, self.base.as_linear(x))

    def _experts(self, delta: LowRankPair, x: mx.array, indices: mx.array, sorted_indices: bool) -> mx.array:
        hidden = mx.gather_mm(x, delta.down, rhs_indices=indices, sorted_indices=sorted_indices)
        if sorted_indices and delta.mask is not None:
            hidden = hidden * delta.mask[self.rows.of_sorted_tokens]
        else:
            hidden = delta.own_columns(hidden)
        return mx.gather_mm(hidden, delta.up, rhs_indices=indices, sorted_indices=sorted_indices)


def track_rows(rows: Rows, block: Any, x: mx.array, indices: mx.array) -> mx.array:
    """Runs a block of experts, which sorts its inputs by expert, and notes which row each input came from."""
    rows.of_sorted_tokens = sort_order(indices) // (indices.size // len(rows.adapters))
    y = block(x, indices)
    rows.of_sorted_tokens = None
    return y
