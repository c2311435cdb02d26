"""A cache that only its architecture understands. It holds one row, and is saved and undone as a whole.

A snapshot is every array that can be reached from the cache object's fields, and one more that holds the rest
as JSON. The object's own `state` would not do, as some leave fields out of it and some cannot set it.
Where the cache is made of the libraries' usual buffers, what no later pass reads is left out.
"""

import copy
import json
from collections.abc import Sequence
from typing import Any, Self

import mlx.core as mx

from ...plan.footprint import WINDOW_SLACK
from ..kv.layer import Arrays, LayerCache, Pass, Source, copied


class OpaqueCache(LayerCache):
    def __init__(self, empty: Any) -> None:
        self._empty = empty
        self._native = copy.deepcopy(empty)
        self._step, self._before = Pass([0], 0), None

    def blank(self) -> Self:
        return type(self)(self._empty)

    def arrays(self) -> Arrays:
        _describe(self._native, arrays := [])
        return arrays

    def open(self, step: Pass) -> Any:
        self._step, self._before = step, self.bookmark() if step.tentative else None
        return self._native

    def commit(self, keep: Sequence[int]) -> None:
        if not any(keep):
            self.rewind(self._before)
        self._before = None
        if self._step.width > WINDOW_SLACK:  # give back what a wide prefill chunk borrowed
            for part in _trim_windows(self._native):
                part.keys, part.values = copied(part.keys), copied(part.values)

    def bookmark(self) -> Any:
        """Leaves out buffers that are only appended to, as MLX would copy a shared one to write to it."""
        bookmark = copy.deepcopy(self._native)  # which shares each array until it is written
        for part in _parts(bookmark, "KVCache"):
            part.keys = part.values = None
        return bookmark

    def rewind(self, bookmark: Any) -> None:
        for old, new in zip(_parts(bookmark, "KVCache"), _parts(self._native, "KVCache"), strict=True):
            old.keys, old.values = new.keys, new.values
        self._native = bookmark

    def take(self, sources: Sequence[Source], slots: int, capacity: int) -> None:
        (source,) = sources
        self._native = source.layer._native

    def snapshot(self, row: int, length: int) -> Arrays:
        _trim_windows(native := copy.deepcopy(self._native))
        for part in _parts(native, "KVCache", "RotatingKVCache"):
            _keep(part, slice(part.offset))  # buffers grow in steps
        description = json.dumps(_describe(native, arrays := [])).encode()
        return [*map(copied, arrays), mx.array(list(description), mx.uint8)]

    def restore(self, spans: list[Arrays], snapshot: Arrays, length: int, capacity: int) -> None:
        if snapshot:
            self._native = _rebuild(json.loads(bytes(snapshot[-1])), snapshot, self._empty)


def _describe(value: Any, arrays: Arrays) -> tuple[str, Any]:
    """A value as plain data, in which each of its arrays is an index into `arrays`."""
    if isinstance(value, mx.array):
        arrays.append(value)
        return "array", len(arrays) - 1
    if isinstance(value, list | tuple):
        return type(value).__name__, [_describe(each, arrays) for each in value]
    if hasattr(value, "__dict__"):
        return "object", {name: _describe(each, arrays) for name, each in vars(value).items()}
    return "plain", value


def _rebuild(description: Any, arrays: Arrays, empty: Any) -> Any:
    """Classes come from the same place in the model's `empty` cache, so a file names no code."""
    kind, content = description
    if kind == "array":
        return mx.array(arrays[content])  # a handle of its own, so that a write leaves the snapshot as it is
    if kind in ("list", "tuple"):
        items = [_rebuild(each, arrays, empty[at] if empty else None) for at, each in enumerate(content)]
        return items if kind == "list" else tuple(items)
    if kind == "object":
        filled = copy.copy(empty)
        for name, each in content.items():
            vars(filled)[name] = _rebuild(each, arrays, vars(empty).get(name))
        return filled
    return content


def _trim_windows(native: Any) -> list[Any]:
    """After a pass of several tokens, a window holds all of them beside what the first one saw."""
    windows = _parts(native, "RotatingKVCache")
    wide = [part for part in windows if not part.keep and part.keys.shape[2] > part.max_size]
    for part in wide:
        _keep(part, slice(-part.max_size, None))
        part._idx = part.max_size
    for part in (with_sink := _parts(native, "AttentionSinkKVCache")):
        part.state, part.meta_state = part.state, part.meta_state  # its state is only what can be seen
    return wide + with_sink


def _keep(part: Any, slots: slice) -> None:
    if part.keys is not None:
        part.keys, part.values = part.keys[:, :, slots], part.values[:, :, slots]


def _parts(native: Any, *writers: str) -> list[Any]:
    """Those whose keys are written by the code of one of these classes, which a family's own may inherit."""
    return [
        part
        for part in getattr(native, "caches", [native])
        if getattr(part, "update_and_fetch", type).__qualname__.partition(".")[0] in writers
    ]
