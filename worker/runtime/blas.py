"""On Linux, put the system's OpenBLAS ahead of the reference BLAS that MLX bundles."""

import ctypes
import ctypes.util
import functools
import os
import sys


@functools.cache
def load_fast_blas() -> bool:
    """Whether OpenBLAS is loaded. It takes effect only if the first call comes before MLX is imported."""
    library = ctypes.util.find_library("openblas") if sys.platform == "linux" else None
    if library:
        # Its threads spin between calls, so they must leave a core for the gateway.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", str(max(1, (os.cpu_count() or 2) // 2)))
        ctypes.CDLL(library, mode=ctypes.RTLD_GLOBAL)
    return bool(library)
