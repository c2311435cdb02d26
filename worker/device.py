"""Everything that differs between Metal and the CPU build."""

import mlx.core as mx
import mlx.nn as nn

from .blas import load_fast_blas

ON_METAL = mx.metal.is_available()
_CPU_BUFFER_CACHE = 32 << 20

if not ON_METAL:
    # The CPU build fuses kernels by running a C++ compiler, which stops every stream for seconds.
    mx.disable_compile()


def set_limits(budget: int, buffer_cache: int, wire: bool) -> None:
    mx.synchronize()  # the wired limit must not change under a running pass
    # On the CPU, malloc reuses freed memory at any size, so keeping buffers only adds page faults.
    mx.set_cache_limit(buffer_cache if ON_METAL else min(buffer_cache, _CPU_BUFFER_CACHE))
    mx.set_memory_limit(budget)
    if wire and ON_METAL:
        mx.set_wired_limit(min(budget, int(mx.device_info()["max_recommended_working_set_size"])))


def use_fastest_dtype(model: nn.Module) -> None:
    """OpenBLAS has no 16-bit kernels, so with it unquantized weights are widened."""
    if load_fast_blas() and not any("scales" in module for module in model.modules()):
        model.set_dtype(mx.float32)
