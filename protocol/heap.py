"""Gives the memory that a large request has left behind back to the system.

An error's traceback keeps the request's text alive until the next full garbage collection, which can be
hours away. The C allocator then keeps freed pages for reuse. Neither is counted in the memory budget.
"""

import ctypes
import gc
import sys
import threading

_DELAY_SECONDS = 0.5  # for the caller to let go of its copies. A burst of requests also costs one release
_LARGE_BYTES = 1_000_000  # parsed, an input can take twenty times its size
_KEPT_BYTES = 16 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8

_libc = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_libc, "malloc_trim")
_due = threading.Lock()  # held from a request for a release until that starts


def limit_thread_heaps() -> None:
    """Call before threads start. glibc would give each its own heap, whose top no release reaches."""
    if _IS_GLIBC:
        _libc.mallopt(_M_ARENA_MAX, 1)
        _libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
        _libc.mallopt(_M_MMAP_THRESHOLD, _KEPT_BYTES)  # a larger block goes back to the system when freed


def release_if_large(input_bytes: int) -> None:
    if input_bytes > _LARGE_BYTES:
        release_soon()


def release_soon() -> None:
    """Safe from any thread."""
    if _due.acquire(blocking=False):
        timer = threading.Timer(_DELAY_SECONDS, _release)
        timer.daemon = True
        timer.start()


def _release() -> None:
    _due.release()
    gc.collect()
    if sys.platform == "darwin":
        _libc.malloc_zone_pressure_relief(None, ctypes.c_size_t(0))
    elif _IS_GLIBC:
        _libc.malloc_trim(0)
