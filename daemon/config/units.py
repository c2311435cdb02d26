"""Sizes and durations as people write them."""

import math
import re

_QUANTITY = re.compile(r"\s*(\d+(?:\.\d+)?)\s*+([a-z]*)\s*")
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
}
_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_SMALLEST_SIZE = 100_000  # a smaller number has lost its unit


def _quantity(value: object, units: dict[str, float] | dict[str, int]) -> float | None:
    match = _QUANTITY.fullmatch(str(value).lower())
    return float(match[1]) * units[match[2]] if match and match[2] in units else None


def parse_size(value: object) -> int:
    size = _quantity(value, _BYTES)
    if size is None or not _SMALLEST_SIZE <= size < 2**63:
        raise ValueError(f'expected a size of 100 kB or more, such as "24GB" or "512MiB", not {value!r}')
    return int(size)


def parse_duration(value: object) -> float:
    seconds = math.inf if value in ("never", math.inf) else _quantity(value, _SECONDS)
    if seconds is None:
        raise ValueError(f'expected a time such as "90s", "15m", "2h" or "never", not {value!r}')
    return seconds


def format_size(size: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size / 1e3:.0f} kB"
