"""One load of one model over its nodes: the checks, the start of each part, and its end."""

import asyncio
import secrets
from collections.abc import Awaitable, Iterable
from contextlib import suppress
from itertools import product
from typing import Self, TypeVar

from msgspec.structs import replace

from ...protocol.split import LayerSizes, Part, Peer
from ..catalog.catalog import ServedModel
from ..config.schema import Config
from . import NodeLost, SplitError, rdma
from .client import NodeClient
from .division import Division, divide, usable_modes
from .key import shared_secret
from .messages import Describe, End, Offer, PartState, Poll, Start
from .sameness import check_files, digest_files

T = TypeVar("T")

LEADER = "the leader"
_DISK_SECONDS = 120  # for a node to look for a model, and to sample its files


class Session:
    """Leaving its `async with` block ends the parts that it started."""

    division: Division  # once they are started

    def __init__(self, model: ServedModel, config: Config) -> None:
        assert model.load.split
        self._model, self._split, secret = model, model.load.split, shared_secret(config)
        self.nodes = [NodeClient(node, secret) for node in self._split.nodes]
        self.states: dict[NodeClient, PartState] = {}  # of the parts that were started
        self.devices: list[tuple[str | None, ...]] | None = None  # under JACCL
        self.ended = False
        self._offers: list[Offer] = []

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.ended = True
        await _all(map(self._end_part, self.states))
        for node in self.nodes:
            node.close()

    @property
    def lost(self) -> NodeLost | None:
        return next((node.lost for node in self.nodes if node.lost), None)

    @property
    def shortage(self) -> str | None:
        """Why some part still waits for its node's memory, if one does."""
        waiting = (node for node, part in self.states.items() if part.state == "waiting")
        return next((f"{node.name}: {self.states[node].cause}" for node in waiting), None)

    @property
    def link(self) -> str:
        return "jaccl" if self.devices else "ring"

    @classmethod
    async def nodes_answer(cls, model: ServedModel, config: Config) -> bool:
        """Whether no node is lost. Anything else that is wrong is for the next load to report."""
        try:
            async with cls(model, config) as session:
                await _all(node.connect() for node in session.nodes)
        except SplitError as error:
            return not isinstance(error, NodeLost)
        return True

    async def check_nodes(self) -> None:
        """Checks that each node answers, and has the same versions and weights as this Mac."""
        await _all(node.connect() for node in self.nodes)
        describe = Describe(list(self._model.shared_names))
        self._offers = await _all(node.ask(describe, Offer, _DISK_SECONDS) for node in self.nodes)
        files = await asyncio.to_thread(digest_files, self._model.checkpoint.folder)
        for node, offer in zip(self.nodes, self._offers, strict=True):
            check_files(node.name, offer.name, files, offer.files)
        if self._split.rdma:
            own = await asyncio.to_thread(rdma.own_ports)
            self.devices = rdma.mesh([own, *(offer.rdma for offer in self._offers)])

    def divide(self, layer_sizes: LayerSizes, own_free: int) -> Division:
        """A division that fits now comes before one that must wait for a node's busy models."""
        modes = usable_modes(layer_sizes, self._split.mode)
        if self.devices:  # a tensor split exchanges data twice in every layer, which only RDMA makes cheap
            modes.reverse()
        names = [LEADER, *(node.name for node in self.nodes)]
        now = [own_free, *(offer.free for offer in self._offers)]
        later = [own_free, *(offer.ceiling for offer in self._offers)]
        *preferred, (_, last) = product((now, later), modes)
        for free, mode in preferred:
            with suppress(SplitError):  # a Mac that is too small for an equal share may fit a few layers
                return divide(layer_sizes, mode, names, free, self._model.weight_bytes)
        return divide(layer_sizes, last, names, later, self._model.weight_bytes)

    async def start(self, division: Division) -> Part:
        """Have each node load its part. Returns the leader's."""
        # In a ring, it is the last node that connects to the leader.
        places = [(LEADER, self.nodes[-1].own_address), *((node.name, node.address) for node in self.nodes)]
        devices = self.devices or [()] * len(places)
        peers = [Peer(*place, devices=own) for place, own in zip(places, devices, strict=True)]
        part = Part(division.mode, 0, tuple(peers), division.layers, secrets.token_bytes(32))
        self.division, load = division, self._model.load
        for rank, (node, offer) in enumerate(zip(self.nodes, self._offers, strict=True), 1):
            sizes = division.weights[rank], int(self._model.token_bytes * division.cache_shares[rank])
            settings = load.kv_bits, bool(load.disk_cache), load.dtype
            start = Start(offer.name, replace(part, rank=rank), *sizes, *settings)
            self.states[node] = await node.ask(start, PartState)
            peers[rank] = replace(peers[rank], port=self.states[node].port)
        return replace(part, peers=tuple(peers))

    async def poll(self, node: NodeClient, poll: Poll) -> PartState:
        self.states[node] = await node.ask(poll, PartState)
        return self.states[node]

    async def poll_all(self, poll: Poll) -> None:
        await _all(self.poll(node, poll) for node in self.nodes)

    async def _end_part(self, node: NodeClient) -> None:
        with suppress(SplitError):  # a node that cannot be told ends its part when it hears no more
            self.states[node] = await node.ask(End(), PartState)


async def _all(work: Iterable[Awaitable[T]]) -> list[T]:
    """Like `gather`, but nothing is left running when one fails."""
    results = []
    for result in await asyncio.gather(*work, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results
