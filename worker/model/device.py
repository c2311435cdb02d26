"""Everything that differs between a GPU and the CPU build."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import psutil
from mlx.utils import tree_flatten

from ..plan.spec import Pressure
from ..runtime.blas import load_fast_blas

ON_GPU = mx.default_device() == mx.gpu
ON_METAL = mx.metal.is_available()
# Freed buffers that MLX may keep for reuse. On the CPU, malloc reuses memory at any size, so they add little.
_BUFFER_CACHE = 1 << 30 if ON_GPU else 32 << 20
_BUFFER_CACHE_SHARE = 0.1  # of the room beside the weights
_POLL_SECONDS = 0.5
_MAC_LEVELS = {2: Pressure.WARNING, 4: Pressure.CRITICAL}  # of kern.memorystatus_vm_pressure_level
_WARNING_SHARE, _CRITICAL_SHARE = 0.04, 0.02  # elsewhere: of the memory, still available

if not ON_GPU:
    # The CPU build fuses kernels by running a C++ compiler, which stops every stream for seconds.
    mx.disable_compile()


def set_limits(budget: int, room: int, wire: bool) -> None:
    mx.synchronize()  # the wired limit must not change under a running pass
    mx.set_cache_limit(min(_BUFFER_CACHE, int(_BUFFER_CACHE_SHARE * room)))
    mx.set_memory_limit(budget)  # not a cap, but near it MLX frees spare buffers and queues less work
    if wire and ON_METAL:
        mx.set_wired_limit(min(budget, int(mx.device_info()["max_recommended_working_set_size"])))


@contextmanager
def reusing_buffers() -> Iterator[None]:
    """Lift the limit on spare buffers for a chunk, whose layers all want the same sizes.

    One layer's attention scores can exceed the limit. MLX would then release every spare buffer, and the next
    layer would allocate and wire them again. Only Metal's allocator keeps spare buffers within the budget.
    """
    if not ON_METAL:
        yield
        return
    usual = mx.set_cache_limit(mx.get_memory_limit())
    try:
        yield
    finally:
        mx.set_cache_limit(usual)
        if mx.get_cache_memory() > usual:  # Metal applies a limit only when it next allocates
            mx.clear_cache()


class PressureGauge:
    def __init__(self) -> None:
        self._level, self._due = Pressure.NORMAL, 0.0

    def read(self, now: float) -> Pressure:
        if now >= self._due:
            self._level, self._due = _system_pressure(), now + _POLL_SECONDS
            if self._level:
                mx.clear_cache()
        return self._level


def _system_pressure() -> Pressure:
    if sys.platform == "darwin":
        # macOS's count of available pages omits much that it can free at once, so the kernel's level is used.
        level = ctypes.c_int()
        size = ctypes.c_size_t(ctypes.sizeof(level))
        name = b"kern.memorystatus_vm_pressure_level"
        ctypes.CDLL(None).sysctlbyname(
            name, ctypes.byref(level), ctypes.byref(size), None, ctypes.c_size_t(0)
        )
        return _MAC_LEVELS.get(level.value, Pressure.NORMAL)
    memory = psutil.virtual_memory()
    share = memory.available / memory.total
    return Pressure((share < _WARNING_SHARE) + (share < _CRITICAL_SHARE))


def weight_dtypes(model: nn.Module) -> set[mx.Dtype]:
    weights: Any = tree_flatten(model.parameters())
    return {weight.dtype for _, weight in weights}


def use_fastest_dtype(model: nn.Module, asked: str = "auto") -> None:
    """Cast the weights, lazily. `asked` is the `dtype` setting. Activations take the weights' type."""
    # Gemma 3 always overflows float16, and mlx-lm then clips its activations, so no check would see it.
    if asked == "float16" and not any("gemma3" in type(module).__module__ for module in model.modules()):
        # A 16-bit checkpoint has float32 only where its family needs the precision, as in a router's bias.
        usual = mx.bfloat16 if weight_dtypes(model) & {mx.bfloat16, mx.float16} else mx.float32
        model.set_dtype(mx.float16, lambda dtype: dtype == usual)
    # OpenBLAS has no 16-bit kernels, so with it unquantized weights are widened.
    elif not ON_GPU and load_fast_blas() and not any("scales" in module for module in model.modules()):
        model.set_dtype(mx.float32)
