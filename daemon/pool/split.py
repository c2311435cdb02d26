"""The launch strategy of a model that is split over several Macs. The worker's own process is the leader.

MLX's collectives have no timeout, so the daemons watch each other. When any rank is lost, all are ended, and
the replies resume as after any crash.
"""

import asyncio
import logging
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import msgspec

from ...protocol.split import LayerSizes, Part
from ..catalog.catalog import ServedModel
from ..catalog.live import LiveConfig
from ..split import NodeLost, SplitError
from ..split.client import NodeClient
from ..split.division import Division, survey
from ..split.local_network import with_permission_hint
from ..split.messages import POLL_SECONDS, PartState
from ..split.session import Session
from .memory.sizes import Sizes
from .processes.run import Exit
from .records import PartCard, State
from .strategy import LaunchStrategy
from .worker import Worker

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1  # between tries at a lost node. Each is one small message, and wakes no disk
_JACCL_RESTARTS = 2  # in a row: users report that after many, RDMA works again only after a reboot
# How a rank fails to open the group: its alarm ends a wait for its neighbour, or MLX gives up on connecting.
_GAVE_UP_WAITING, _GAVE_UP_CONNECTING = f"signal {signal.SIGALRM:d} ", "Couldn't connect"


class SplitLaunch(LaunchStrategy):
    resume_seconds = 0  # by the time of a refusal, replies have already waited for `node_timeout`

    def __init__(self, live: LiveConfig, is_pinned: Callable[[Worker], bool]) -> None:
        self._live, self._is_pinned = live, is_pinned
        self._layer_sizes: LayerSizes | None = None
        self._session: Session | None = None
        self._division: Division | None = None
        self._lost_at: float | None = None  # since when a node has been missed
        self._watching: asyncio.Task[None] | None = None  # for a lost node, after a refusal
        self._node_failure: str | None = None  # why a node's part did not load in this run
        self._parts_at_loss: list[PartCard] = []  # shown until the ranks are together again

    def first_sizes(self, model: ServedModel) -> Sizes:
        """Until the nodes have been asked, nothing is known of this Mac's part."""
        return Sizes.of_part(model, 0, 0)

    def after_refusal(self, worker: Worker, changed: Callable[[], None]) -> None:
        """What is wrong may be mended on another Mac, so the next try divides the model afresh."""
        if self._lost_at:
            self._watching = asyncio.create_task(self._clear_when_nodes_return(worker, changed))
        self._division = self._lost_at = None
        worker.sizes = self.first_sizes(worker.model)

    def stop_watching(self) -> None:
        if self._watching:
            self._watching.cancel()

    async def run(self, worker: Worker) -> Exit:
        self._node_failure = None
        try:
            part = await worker.unless_stopped(self._assemble(worker))
            exit = await self._run_leader(worker, part) if part else Exit("it was stopped")
        except SplitError as error:
            self._lost_at = self._lost_at if isinstance(error, NodeLost) else None
            return Exit(str(error), fatal=True)
        finally:
            session = await self._close_session()
        return self._blame(worker, session, exit) if session and worker.state is not State.STOPPING else exit

    async def _assemble(self, worker: Worker) -> Part | None:
        """Replies that a lost node has interrupted wait for it. A new request is refused at once."""
        waited_for = worker.jobs.interrupted or (self._lost_at and worker.jobs)
        patience = self._live.config.node_timeout if waited_for else 0
        while True:
            try:
                return await self._start_parts(worker)
            except NodeLost as error:
                self._lost_at = self._lost_at or time.monotonic()
                worker.error = str(error)
                if time.monotonic() + _RETRY_SECONDS >= self._lost_at + patience or not worker.jobs:
                    waited = f". It has been gone for node_timeout, {patience:.0f} s" if patience else ""
                    raise NodeLost(f"{error}{waited}") from None
            await self._close_session()
            await asyncio.sleep(_RETRY_SECONDS)

    async def _start_parts(self, worker: Worker) -> Part | None:
        """Returns the leader's part, or None if the worker was stopped because that needs more memory."""
        model = worker.model
        session = self._session = Session(model, self._live.config)
        await session.check_nodes()
        if not (self._layer_sizes and self._layer_sizes.layers):
            self._layer_sizes = await asyncio.to_thread(survey, model.load)
        division = session.divide(self._layer_sizes, worker.ceiling)
        if division != self._division:
            self._division = division
            token_bytes = int(model.token_bytes * division.cache_shares[0])
            worker.sizes = Sizes.of_part(model, division.weights[0], token_bytes)
        if worker.budget < worker.sizes.floor(worker.ceiling):
            worker.stop(
                "its part must wait for memory"
            )  # the pool starts it again, now that it knows the size
            return None
        log.info(
            "%s: a %s split over %s, layers %s", model.name, division.mode, session.link, division.layers
        )
        return await session.start(division)

    async def _run_leader(self, worker: Worker, part: Part) -> Exit:
        session, over = self._session, asyncio.Event()
        assert session
        self._parts_at_loss = []
        watchers = [asyncio.create_task(self._watch(worker, session, node, over)) for node in session.nodes]
        try:
            worker.load = msgspec.structs.replace(worker.load, part=part)
            return await worker.run_process()
        finally:
            over.set()
            await asyncio.wait(watchers)  # each ends between two requests, so its node can still be told

    async def _watch(self, worker: Worker, session: Session, node: NodeClient, over: asyncio.Event) -> None:
        deadline, verdict = time.monotonic() + self._live.config.node_timeout, None
        while not over.is_set():
            verdict = verdict or await self._poll(worker, session, node, time.monotonic() > deadline)
            if verdict and worker.process:
                worker.process.kill(verdict)
            elif worker.state is State.READY:
                self._lost_at = None
            with suppress(TimeoutError):
                await asyncio.wait_for(over.wait(), POLL_SECONDS)

    async def _poll(self, worker: Worker, session: Session, node: NodeClient, overdue: bool) -> str | None:
        """Why the leader's process must end, if it must."""
        try:
            part = await session.poll(node, bool(worker.jobs), self._is_pinned(worker))
        except SplitError as error:
            return str(error)
        if part.state == "failed" or (part.state == "waiting" and overdue):
            self._node_failure = f"{node.name}: {part.cause}"
            return self._node_failure
        if part.wanted_by and not worker.jobs:
            worker.stop(f"{part.wanted_by} needs the memory of {node.name}")
        return f"the part on {node.name} is gone: {part.cause}" if part.state == "ended" else None

    def _blame(self, worker: Worker, session: Session, exit: Exit) -> Exit:
        """A broken ring may end the leader before any node has been asked, so the nodes' last words count."""
        if lost := next((node.lost for node in session.nodes if node.lost), None):
            self._lost_at = self._lost_at or time.monotonic()
            self._parts_at_loss = [
                msgspec.structs.replace(
                    part, state="lost" if part.state == "lost" else "ended", pid=None, memory_used=0
                )
                for part in self._cards(worker, session)
            ]
            worker.jobs.pause()  # no request is to blame
            exit = Exit(str(lost))
        elif self._node_failure or exit.fatal or _GAVE_UP_WAITING in exit.cause:
            self._lost_at = None
            exit = Exit(explain_load_failure(self._node_failure or exit.cause, session.link), fatal=True)
        else:
            for node, part in session.states.items():
                if part.state == "ended" and part.cause not in exit.cause:
                    cause = f"the part on {node.name} is gone: {part.cause}. On the leader, {exit.cause}"
                    exit = replace(exit, cause=cause)
        crashes = worker.backoff.crashes
        if session.devices and crashes >= _JACCL_RESTARTS and not exit.fatal:
            cause = f"it was lost {crashes + 1} times in a row under JACCL. The last time, {exit.cause}"
            return replace(exit, cause=cause, fatal=True)
        return exit

    async def _clear_when_nodes_return(self, worker: Worker, changed: Callable[[], None]) -> None:
        while True:
            await asyncio.sleep(_RETRY_SECONDS)
            if await Session.nodes_answer(worker.model, self._live.config):
                break
        worker.clear_failure()
        changed()

    async def _close_session(self) -> Session | None:
        session, self._session = self._session, None
        if session:
            await session.end_parts()
        return session

    def parts(self, worker: Worker) -> list[PartCard]:
        return self._cards(worker, self._session) or (self._parts_at_loss if worker.error else [])

    def _cards(self, worker: Worker, session: Session | None) -> list[PartCard]:
        division = self._division
        if not (session and division and len(session.states) == len(session.nodes)):
            return []
        own = PartState(
            "ready" if worker.state is State.READY else "loading",
            pid=worker.pid,
            weight_bytes=worker.sizes.weights,
            memory_used=worker.stats.memory_used if worker.stats else 0,
            memory_budget=worker.budget,
        )
        return [
            PartCard(
                rank=rank,
                node=node.node if node else None,
                split=division.mode,
                link=session.link,
                layers=division.layer_range(rank),
                state="lost" if node and node.lost else state.state,
                pid=state.pid,
                weight_bytes=state.weight_bytes,
                memory_used=state.memory_used,
                memory_budget=state.memory_budget,
                round_trip=node.round_trip if node else None,
            )
            for rank, (node, state) in enumerate([(None, own), *session.states.items()])
        ]


def explain_load_failure(cause: str, link: str) -> str:
    """Says why MLX's group may not have opened. The daemons have reached each other, so the cable works."""
    if _GAVE_UP_WAITING not in cause and _GAVE_UP_CONNECTING not in cause:
        return cause
    return with_permission_hint(f"MLX could not join the Macs by {link}, and a firewall may be why ({cause})")
