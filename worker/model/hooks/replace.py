"""The one way to alter a model: put something else in the place of one of its parts."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

Replacement = tuple[Any, str | int, Any]  # the arguments of `replace`


def replace(owner: Any, key: str | int, value: Any) -> Any:
    """Set an item of a list or a module, or else an attribute such as `__class__`. Returns what was there."""
    if isinstance(key, int) or (isinstance(owner, dict) and key in owner):  # MLX's modules are dicts
        original, owner[key] = owner[key], value
    else:
        original = getattr(owner, key)  # a name that mlx-lm has changed raises here, and is not set in vain
        object.__setattr__(owner, key, value)
    return original


@contextmanager
def replaced(*replacements: Replacement) -> Iterator[None]:
    with ExitStack() as undo:
        for owner, key, value in replacements:
            undo.callback(replace, owner, key, replace(owner, key, value))
        yield


class Proxy:
    """Stands in for a module for a while. A call goes to `call(original, ...)`, all else to the original."""

    def __init__(self, original: Any, call: Callable[..., Any]) -> None:
        self._original, self._call = original, call

    def __call__(self, *positional: Any, **named: Any) -> Any:
        return self._call(self._original, *positional, **named)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __contains__(self, name: str) -> bool:
        return name in self._original


def proxied(owner: Any, key: str | int, call: Callable[..., Any]) -> Replacement:
    return owner, key, Proxy(owner[key], call)


def intercept(module: Any, call: Callable[..., Any]) -> Any:
    """From now on, `module(...)` runs `call(forward, module, ...)`, where `forward` is its old `__call__`.

    MLX does not see the weights behind a `Proxy`, so a lasting change replaces the module's class instead.
    """
    replace(module, "__class__", _intercepting(type(module), call))
    return module


@cache
def _intercepting(kind: type, call: Callable[..., Any]) -> type:
    return type(
        kind.__name__, (kind,), {"__call__": lambda *each, **named: call(kind.__call__, *each, **named)}
    )
