"""Recent responses, kept in memory for `previous_response_id` and item references."""

from collections import OrderedDict
from typing import Any

import msgspec
from aiohttp import web
from pydantic import ConfigDict, TypeAdapter

from ....protocol.errors import Fault, RequestError
from ..wire import encode
from .items import Item, ItemReference

MAX_BYTES = 32 * 2**20

_ITEMS = TypeAdapter(list[Item], config=ConfigDict(defer_build=True))


def item_id(prefix: str, response_id: str, index: int) -> str:
    """Names the item's response, so the store needs no index of items."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


class ResponseStore:
    """Each entry holds its whole conversation, as JSON, so that it outlives the responses before it."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._max_bytes = max_bytes
        self._bytes = 0
        self._entries: OrderedDict[str, tuple[bytes, bytes]] = OrderedDict()  # least recently used first

    def add(self, inputs: list[Item], response: dict[str, Any]) -> None:
        entry = _ITEMS.dump_json(inputs, by_alias=True, exclude_none=True), encode(response)
        size = sum(map(len, entry))
        if size > self._max_bytes:
            return
        self._entries[response["id"]] = entry
        self._bytes += size
        while self._bytes > self._max_bytes:
            self.delete(next(iter(self._entries)))

    def delete(self, response_id: str) -> None:
        self._bytes -= sum(map(len, self._entry(response_id)))
        del self._entries[response_id]

    def response(self, response_id: str) -> dict[str, Any]:
        return msgspec.json.decode(self._entry(response_id)[1])

    def history(self, response_id: str) -> list[Item]:
        """A response's inputs, then its outputs."""
        inputs = msgspec.json.decode(self._entry(response_id)[0])
        return _ITEMS.validate_python(inputs + self.response(response_id)["output"])

    def resolve(self, items: list[Item]) -> list[Item]:
        """Replaces references with the output items that they name."""
        references = [item.id for item in items if isinstance(item, ItemReference)]
        if len(set(references)) < len(references):
            raise RequestError("input: an item is referred to more than once")
        response_ids = {"resp_" + reference.partition("_")[2].rpartition("_")[0] for reference in references}
        known = {
            item["id"]: item
            for id in response_ids & self._entries.keys()
            for item in self.response(id)["output"]
        }
        for reference in references:
            if reference not in known:
                raise RequestError(f"no stored item has the id {reference[:100]!r}", Fault.NOT_FOUND)
        named = iter(_ITEMS.validate_python([known[reference] for reference in references]))
        return [next(named) if isinstance(item, ItemReference) else item for item in items]

    def _entry(self, response_id: str) -> tuple[bytes, bytes]:
        if response_id not in self._entries:
            raise RequestError(
                f"no stored response has the id {response_id[:100]!r}: only recent ones are kept, in memory",
                Fault.NOT_FOUND,
            )
        self._entries.move_to_end(response_id)
        return self._entries[response_id]


STORE = web.AppKey("responses", ResponseStore)
