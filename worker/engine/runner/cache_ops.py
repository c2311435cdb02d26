"""Carries out a plan's operations on live caches and cached prefixes.

A burst of requests restores and saves many rows in one plan. Copies that follow one another are waited for
together, before anything frees or reuses the memory that they read. A row that is restored only to join a
batch is evaluated with that join, so it never takes its full size.
"""

from collections.abc import Iterable

import mlx.core as mx

from ...model.kv.batch import BatchCache, Stored
from ...model.kv.layer import Arrays, LayerCache
from ...plan import ops
from ...plan.ops import EntryKey, EntryKind
from .images import ImageRunner
from .store import Store


class CacheOps:
    def __init__(
        self,
        caches: dict[int, BatchCache],
        store: Store,
        cache_templates: list[list[LayerCache]],
        images: ImageRunner | None,
    ) -> None:
        self._caches, self._cache_templates = caches, cache_templates
        self._store, self._images = store, images
        self._restored: dict[int, Arrays] = {}  # by batch, the arrays of restores that are not evaluated yet
        self._saved: list[Stored] = []  # the arrays of saves that are not evaluated yet
        self._writes: list[list[EntryKey]] = []  # disk writes, which start once the saves are evaluated

    def execute(self, operations: Iterable[ops.Op]) -> None:
        for op in operations:
            if isinstance(op, ops.Regroup) and not op.by_layer:
                for batch in op.batches:
                    self._restored.pop(batch, None)
            only_copies = isinstance(op, ops.Restore | ops.Save) and not op.move
            if not only_copies and not isinstance(op, ops.Write):
                self._finish_copies()
            self._apply(op)
        self._finish_copies()

    def _finish_copies(self) -> None:
        if self._restored or self._saved:
            mx.eval(self._restored, self._saved)
        for keys in self._writes:
            self._store.write(keys)
        self._restored, self._saved, self._writes = {}, [], []

    def _apply(self, op: ops.Op) -> None:
        caches, store, entries = self._caches, self._store, self._store.entries
        match op:
            case ops.Restore(batch, length, capacity, keys, snapshot, move, shift):
                # Moved spans get lists of their own, which can be emptied while the disk reads the old ones.
                spans = [list(map(list, entries.pop(key))) if move else entries[key] for key in keys]
                state = entries[snapshot] if snapshot else None
                caches[batch] = BatchCache.restore(
                    self._cache_templates, length, capacity, spans, state, move
                )
                caches[batch].stacks[0].shifts = [shift]
                self._restored[batch] = caches[batch].arrays()
            case ops.Save(batch, row, spans, snapshot, move):
                ranges = [(start, start + key.num_tokens) for start, key in spans]
                keys = [key for _, key in spans] + ([snapshot] if snapshot else [])
                cache = caches.pop(batch) if move else caches[batch]
                self._saved += (saved := cache.export(row, ranges, bool(snapshot), move))
                entries.update(zip(keys, saved, strict=True))
            case ops.Regroup(batch, groups, by_layer):
                caches[batch].regroup(caches, groups, by_layer)
                for other in op.batches - {batch}:
                    del caches[other]
            case ops.Free(batch):
                del caches[batch]
            case ops.Evict(keys):
                for key in keys:
                    if self._images and key.kind in (EntryKind.FEATURES, EntryKind.TOWER):
                        self._images.evict(key)
                store.drop(keys)
            case ops.Write(keys):
                self._writes.append(keys)
            case ops.Read(keys):
                store.read(keys)
            case ops.Delete(key):
                store.delete(key)
