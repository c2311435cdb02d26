"""Keeps results that the next turn of a conversation would otherwise compute again."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class LruCache(Generic[K, V]):
    """A cache that drops its least recently used values to stay within a size. Safe on many threads."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._size = capacity, 0
        self._entries: OrderedDict[K, tuple[V, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: K) -> V | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def pop(self, key: K) -> V | None:
        with self._lock:
            value, size = self._entries.pop(key, (None, 0))
            self._size -= size
            return value

    def put(self, key: K, value: V, size: int = 1) -> None:
        with self._lock:
            if size <= self._capacity and key not in self._entries:
                self._entries[key] = value, size
                self._size += size
            while self._size > self._capacity:
                self._size -= self._entries.popitem(last=False)[1][1]
