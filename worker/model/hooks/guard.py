"""What happens where a hook does not fit, as after a release of mlx-lm that renames something.

mlx-lm's internals are looked up at use and never at import, so a missing one stops only its own hook.
"""

import logging
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import mlx.core as mx

log = logging.getLogger(__name__)
_losses: ContextVar[dict[str, str]] = ContextVar("losses")

# Relative errors that rounding explains, once it has added up over all of a model's layers.
_FULL_PRECISION, _HALF_PRECISION = 1e-3, 0.2
_ROUNDINGS = 50  # the tolerance where float32 is rounded, as a multiple of one matrix product's error


def internal(name: str) -> Any:
    """One of mlx-lm's modules, such as `models.qwen3`, or a name in one, such as `models.ssm:ssm_update`."""
    return pkgutil.resolve_name(f"mlx_lm.{name}")


@contextmanager
def optional(speed_up: str) -> Iterator[None]:
    """For what only makes a model faster: a failure inside ends the block, and is logged."""
    try:
        yield
    except Exception as error:
        log.warning("this model runs without %s: %s", speed_up, cause := cause_of(error))
        _losses.get({})[speed_up] = cause


@contextmanager
def recording_losses() -> Iterator[dict[str, str]]:
    """Collects the speed-ups that `optional` leaves off, each with its cause."""
    token = _losses.set(losses := {})
    try:
        yield losses
    finally:
        _losses.reset(token)


@contextmanager
def required(feature: str) -> Iterator[None]:
    """For what a right answer needs: a failure inside refuses the feature, with the cause."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{feature} does not fit mlx-lm's code for this model: {cause_of(error)}") from error


def cause_of(error: Exception) -> str:
    """On one line, and short: a mismatch of weights lists every tensor."""
    return f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())[:300]


def require_same(result: mx.array, expected: mx.array, otherwise: str, half_precision: bool = False) -> None:
    """Raises `otherwise` unless the two differ only by rounding."""
    tolerance = _HALF_PRECISION if half_precision else _float32_tolerance()
    if result.shape != expected.shape or not _error(result, expected.astype(mx.float32)) <= tolerance:
        raise ValueError(otherwise)


@cache
def _float32_tolerance() -> float:
    """The matrix units of some GPUs, such as the M5's and NVIDIA's, round float32 inputs to 10 bits."""
    matrix = mx.random.normal((64, 64), key=mx.random.key(0))
    return max(
        _FULL_PRECISION, _ROUNDINGS * _error(matrix @ matrix, (matrix[..., None] * matrix).sum(axis=1))
    )


def _error(result: mx.array, expected: mx.array) -> float:
    return float(mx.linalg.norm(result - expected) / mx.maximum(mx.linalg.norm(expected), 1e-30))
