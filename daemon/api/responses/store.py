"""Recent responses, kept in memory for `previous_response_id` and item references."""

from collections import Counter, OrderedDict
from collections.abc import Hashable
from typing import Any, NamedTuple

import msgspec
from aiohttp import web
from pydantic import ConfigDict, TypeAdapter

from ....protocol.errors import Fault, RequestError
from ..content import Unknown
from ..wire import encode
from .items import Item, ItemReference

MAX_BYTES = 64 * 2**20

_ITEMS = TypeAdapter(list[Item], config=ConfigDict(defer_build=True))


def item_id(prefix: str, response_id: str, index: int) -> str:
    """Names the item's response, so the store needs no index of items."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def client_of(request: web.Request) -> Hashable:
    """Programs on one machine share an address, and often a key."""
    names = ("Authorization", "x-api-key", "User-Agent")
    return hash((request.remote, *map(request.headers.get, names)))


class _Entry(NamedTuple):
    inputs: bytes
    response: bytes
    group: Hashable


class ResponseStore:
    """Each entry holds its whole conversation, as JSON, so that it outlives the responses before it.

    Entries are grouped by client and by order of size, and room comes from the group that holds the most
    bytes. So a busy client evicts its own responses, and large ones do not evict small ones.
    """

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._max_bytes = max_bytes
        self._entries: dict[str, _Entry] = {}
        self._groups: dict[Hashable, OrderedDict[str, None]] = {}  # ids, least recently used first
        self._bytes: Counter[Hashable] = Counter()  # of each group

    def add(self, client: Hashable, inputs: list[Item], response: dict[str, Any]) -> None:
        parts = _ITEMS.dump_json(inputs, by_alias=True, exclude_none=True), encode(response)
        size = sum(map(len, parts))
        if size > self._max_bytes // 2:
            return
        group = client, size.bit_length() // 2
        self._bytes[group] += size
        while self._bytes.total() > self._max_bytes:
            self.delete(next(iter(self._groups[max(self._groups, key=self._bytes.__getitem__)])))
        self._entries[response["id"]] = _Entry(*parts, group)
        self._groups.setdefault(group, OrderedDict())[response["id"]] = None

    def delete(self, response_id: str) -> None:
        inputs, response, group = self._entry(response_id)
        del self._entries[response_id], self._groups[group][response_id]
        self._bytes[group] -= len(inputs) + len(response)
        if not self._groups[group]:
            del self._groups[group]
        if not self._bytes[group]:
            del self._bytes[group]

    def response(self, response_id: str) -> dict[str, Any]:
        return msgspec.json.decode(self._entry(response_id).response)

    def history(self, response_id: str) -> list[Item]:
        """A response's inputs, then its outputs."""
        inputs = msgspec.json.decode(self._entry(response_id).inputs)
        return _ITEMS.validate_python(inputs + self.response(response_id)["output"])

    def resolve(self, items: list[Item]) -> list[Item]:
        """Replaces references with the output items that they name, or in the history with a note."""
        references = [item.id for item in items if isinstance(item, ItemReference)]
        if len(set(references)) < len(references):
            raise RequestError("input: an item is referred to more than once")
        response_ids = {"resp_" + reference.partition("_")[2].rpartition("_")[0] for reference in references}
        known = {
            item["id"]: item
            for id in response_ids & self._entries.keys()
            for item in self.response(id)["output"]
        }
        if items and isinstance(last := items[-1], ItemReference) and last.id not in known:
            raise RequestError(f"no stored item has the id {last.id[:100]!r}", Fault.NOT_FOUND)
        forgotten = Unknown(kind="earlier reply")
        named = iter(_ITEMS.validate_python([known.get(reference, forgotten) for reference in references]))
        return [next(named) if isinstance(item, ItemReference) else item for item in items]

    def _entry(self, response_id: str) -> _Entry:
        if response_id not in self._entries:
            raise RequestError(
                f"no stored response has the id {response_id[:100]!r}: only recent ones are kept, in memory",
                Fault.NOT_FOUND,
            )
        entry = self._entries[response_id]
        self._groups[entry.group].move_to_end(response_id)
        return entry


STORE = web.AppKey("responses", ResponseStore)
