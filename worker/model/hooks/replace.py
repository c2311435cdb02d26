"""The one way to alter a model: put something else in the place of one of its parts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


def replace(owner: Any, key: str | int, value: Any) -> Any:
    """Set an item of a list or a module, or else an attribute such as `__class__`. Returns what was there."""
    if isinstance(key, int) or (isinstance(owner, dict) and key in owner):  # MLX's modules are dicts
        original, owner[key] = owner[key], value
    else:
        original = getattr(owner, key)  # a name that mlx-lm has changed raises here, and is not set in vain
        object.__setattr__(owner, key, value)
    return original


@contextmanager
def replaced(owner: Any, key: str | int, value: Any) -> Iterator[None]:
    original = replace(owner, key, value)
    try:
        yield
    finally:
        replace(owner, key, original)


class Proxy:
    """Stands in for a module. A call goes to `call(original, ...)`, and all else to the original."""

    def __init__(self, original: Any, call: Callable[..., Any]) -> None:
        self._original, self._call = original, call

    def __call__(self, *positional: Any, **named: Any) -> Any:
        return self._call(self._original, *positional, **named)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __contains__(self, name: str) -> bool:
        return name in self._original
