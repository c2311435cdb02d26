"""JSON on its way in: bounded, cleaned, and checked against a request model."""

import asyncio
import json
import math
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from itertools import chain
from typing import Annotated, Any, ClassVar, TypeVar

from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from ...protocol.errors import Fault, RequestError
from .problems import describe

MAX_DEPTH = 100
MAX_VALUES = 2_200_000  # a full batch of inputs, with 1,024 token ids in each
MAX_ARRAYS = 100_000
MAX_OBJECTS = 100_000
MAX_KEYS, MAX_ALL_KEYS = 10_000, 500_000  # in one object, and in all of them
MAX_DIGITS = 100  # an integer takes time in the square of its digits, to read and to write

_INLINE_BYTES = 64_000  # a larger body could hold up other streams, so a thread checks it
# Parsing can take nine times a body's size, so bodies of megabytes take turns on one thread. The semaphore
# below cannot do that alone, since its wait ends: eight full bodies then took 760 MB in place of 400.
_HUGE_BYTES, _HUGE_THREAD = 4_000_000, ThreadPoolExecutor(1, "body")
# Only a few such bodies are received at a time, and the others wait in their sockets. The wait has an end, so
# that clients whose uploads stall cannot shut the rest out.
_HUGE_TURNS, _TURN_WAIT_SECONDS = asyncio.Semaphore(3), 5
_SURROGATE = re.compile("[\ud800-\udfff]")

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]  # a long list of bad items costs one error


class Body(BaseModel):
    """A JSON object of a request. `null` means absent, and unknown keys are ignored."""

    model_config = ConfigDict(defer_build=True)

    # Keys that would change the reply and are not implemented, each with the values that change nothing.
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        given = {key: value for key, value in data.items() if value is not None}
        for key in cls.unsupported.keys() & given.keys():
            if given[key] not in cls.unsupported[key]:
                raise ValueError(f"`{key}` is not supported")
        return given


B = TypeVar("B", bound=Body)


async def read_body(request: web.Request, model: type[B]) -> B:
    async with AsyncExitStack() as turn:
        raw = await _read(request, turn)
        if len(raw) <= _INLINE_BYTES:
            return validate(_parse(raw), model)
        model.model_rebuild()  # models are built on first use, which two threads must not do at once
        threads = _HUGE_THREAD if len(raw) > _HUGE_BYTES else None
        return await asyncio.get_running_loop().run_in_executor(threads, lambda: validate(_parse(raw), model))


def validate(data: dict[str, Any], model: type[B]) -> B:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise RequestError(describe(data, error)) from None


async def _read(request: web.Request, turn: AsyncExitStack) -> bytearray:
    """A body that turns out to be huge waits for a turn, which lasts until `turn` is closed."""
    limit = request.client_max_size
    too_large = RequestError(f"the request body is over the limit of {limit} bytes", Fault.TOO_LARGE)
    if (request.content_length or 0) > limit:
        raise too_large
    raw = bytearray()  # `request.read` would keep a copy for as long as the reply lasts
    try:
        async for chunk in request.content.iter_any():
            if len(raw) <= _HUGE_BYTES < len(raw) + len(chunk):
                with suppress(TimeoutError):
                    async with asyncio.timeout(_TURN_WAIT_SECONDS):
                        await turn.enter_async_context(_HUGE_TURNS)
            raw += chunk
            if len(raw) > limit:
                raise too_large
    except (web.RequestPayloadError, ConnectionError):
        raise RequestError("the request body is cut off or wrongly encoded") from None
    return raw


def _parse(raw: bytearray) -> dict[str, Any]:
    def bounded(value: dict[str, Any]) -> dict[str, Any]:
        if len(value) > MAX_KEYS:
            raise RequestError(f"an object in the request body has over {MAX_KEYS} keys", Fault.TOO_LARGE)
        return value

    try:
        text = raw.decode(json.detect_encoding(raw), "surrogatepass")
        raw.clear()
        count_values("the request body", [text])
        # The parser holds the GIL except in its hooks, so these also let the streams run.
        data = json.loads(
            text, object_hook=bounded, parse_int=_integer, parse_float=_finite, parse_constant=_finite
        )
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise RequestError(f"the request body is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise RequestError("the request body must be a JSON object")
    _clean(data, MAX_DEPTH)
    return data


def count_values(subject: str, texts: Sequence[str], max_values: int = MAX_VALUES) -> None:
    """Bounds the values in JSON texts before any is allocated: "[]," is 3 bytes here and 64 as an object."""
    if sum(map(len, texts)) <= 2 * MAX_OBJECTS:  # too short to pass any of the limits
        return
    limits = {
        "{": (MAX_OBJECTS, "objects"),
        ",": (max_values, "values"),
        "[": (MAX_ARRAYS, "arrays"),
        ":": (MAX_ALL_KEYS, "keys"),
    }
    counts = dict.fromkeys(limits, 0)
    for piece in chain.from_iterable(map(_outside_strings, texts)):
        for mark, (limit, name) in limits.items():
            counts[mark] += piece.count(mark)
            if counts[mark] > limit:
                raise RequestError(f"{subject} has over {limit} {name}", Fault.TOO_LARGE)


def _outside_strings(text: str) -> Iterator[str]:
    quotes, escape = 0, ""
    for at in range(0, len(text), _INLINE_BYTES):  # each of these calls holds the GIL
        piece = escape + text[at : at + _INLINE_BYTES]
        if quotes % 2 and '"' not in piece and "\\" not in piece:
            continue  # the inside of a long string, such as an image
        piece = piece.replace("\\\\", "").replace('\\"', "")
        escape = "\\" if piece.endswith("\\") else ""
        parts = piece.split('"')
        yield "".join(parts[quotes % 2 :: 2])
        quotes += len(parts) - 1


def _integer(digits: str) -> int:
    if len(digits) > MAX_DIGITS:
        raise RequestError(f"the request body holds an integer of over {MAX_DIGITS} digits")
    return int(digits)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise RequestError("the request body holds NaN or an infinite number")
    return number


def _clean(container: Any, depth_left: int) -> None:
    """In place, as almost nothing ever needs to change."""
    if not depth_left:
        raise _too_deep()
    is_object = type(container) is dict
    if is_object and not "".join(container).isascii():
        members = [(_well_formed(key), item) for key, item in container.items()]
        container.clear()
        container.update(members)
    for key, item in container.items() if is_object else enumerate(container):
        kind = type(item)
        if kind is str:
            if not item.isascii():
                container[key] = _well_formed(item)
        elif kind is dict or kind is list:
            _clean(item, depth_left - 1)


def _well_formed(text: str) -> str:
    """Replaces lone surrogates, which JavaScript clients send when they cut a string inside an emoji."""
    step = _INLINE_BYTES  # a search holds the GIL
    starts = range(0, len(text), step)
    if not any(_SURROGATE.search(text, at, at + step) for at in starts):
        return text  # with an emoji in it, each copy takes four bytes a character
    return "".join([_SURROGATE.sub("\ufffd", text[at : at + step]) for at in starts])


def _too_deep() -> RequestError:
    return RequestError(f"the request body is nested more than {MAX_DEPTH} levels deep")
