"""Saves time and memory where an opaque cache is made of the libraries' usual buffers for keys and values."""

import copy
from collections.abc import Sequence
from typing import Any

from ...plan.footprint import WINDOW_SLACK
from ..kv.layer import copied
from ..kv.opaque import OpaqueCache


class LibraryCache(OpaqueCache):
    def bookmark(self) -> Any:
        """Leaves out buffers that are only appended to, as MLX would copy a shared one to write to it."""
        bookmark = super().bookmark()
        for part in _parts(bookmark, "KVCache"):
            part.keys = part.values = None
        return bookmark

    def rewind(self, bookmark: Any) -> None:
        for old, new in zip(_parts(bookmark, "KVCache"), _parts(self._native, "KVCache"), strict=True):
            old.keys, old.values = new.keys, new.values
        super().rewind(bookmark)

    def commit(self, keep: Sequence[int]) -> None:
        super().commit(keep)
        if self._step.width > WINDOW_SLACK:  # give back what a wide prefill chunk borrowed
            for part in _trim_windows(self._native):
                part.keys, part.values = copied(part.keys), copied(part.values)

    def _trimmed(self) -> Any:
        _trim_windows(native := copy.deepcopy(self._native))
        for part in _parts(native, "KVCache", "RotatingKVCache"):
            _keep(part, slice(part.offset))  # buffers grow in steps
        return native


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
