"""Gives the memory that a large request has left behind back to the system.

An error's traceback keeps the request's text alive until the next full garbage collection, which can be
hours away. The C allocator then keeps freed pages for reuse. Neither is counted in the memory budget.
"""

import ctypes
import gc
import sys
import threading

_DELAY_SECONDS = 1  # by then the reply has left, and a burst of requests costs one release

_due = threading.Lock()  # held from a request for a release until that starts


def release_soon() -> None:
    """Safe from any thread."""
    if _due.acquire(blocking=False):
        timer = threading.Timer(_DELAY_SECONDS, _release)
        timer.daemon = True
        timer.start()


def _release() -> None:
    _due.release()
    gc.collect()
    libc = ctypes.CDLL(None)
    if sys.platform == "darwin":
        libc.malloc_zone_pressure_relief(None, ctypes.c_size_t(0))
    elif hasattr(libc, "malloc_trim"):  # only glibc has it
        libc.malloc_trim(0)
