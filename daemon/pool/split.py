"""Runs a model that is split over several Macs. The worker's own process is the leader.

MLX's collectives have no timeout, so the daemons watch each other. When any rank is lost, all are ended, and
the replies resume as after any crash.
"""

import asyncio
import logging
import signal
import time
from dataclasses import replace
from typing import TYPE_CHECKING

import msgspec

from ...protocol.split import LayerSizes, Part
from ..catalog.live import LiveConfig
from ..split import NodeLost, SplitError
from ..split.client import NodeClient, with_permission_hint
from ..split.division import Division, survey
from ..split.messages import POLL_SECONDS, PartState, Poll
from ..split.session import Session
from .memory.sizes import Sizes
from .processes.process import START_ERRORS, Exit
from .records import PartCard, State

if TYPE_CHECKING:
    from .worker import Worker

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1  # between tries at a lost node. Each is one small message, and wakes no disk
_JACCL_RESTARTS = 2  # in a row: users report that after many, RDMA works again only after a reboot
# How a rank fails to open the group: its alarm ends a wait for its neighbour, or MLX gives up on connecting.
_GAVE_UP_WAITING, _GAVE_UP_CONNECTING = f"signal {signal.SIGALRM:d} ", "Couldn't connect"
_STOPPED = Exit("it was stopped")


class SplitLaunch:
    """Of its worker's state, it sets only the part in `load`, the guessed `sizes` and `error`."""

    def __init__(self, worker: "Worker", live: LiveConfig) -> None:
        self._worker, self._live = worker, live
        self._layer_sizes: LayerSizes | None = None
        self._session: Session | None = None  # the last whose parts were started
        self._lost_at: float | None = None  # since when a node has been missed
        self._watching: asyncio.Task[None] | None = None  # for a lost node, after a refusal
        self._node_failure: str | None = None  # why a node's part did not load in this run
        self._forget_division()

    async def run(self) -> Exit:
        """Replies that a lost node has interrupted wait for it. A new request is refused at once."""
        worker = self._worker
        waited_for = worker.jobs.interrupted or (self._lost_at and worker.jobs)
        patience = self._live.config.node_timeout if waited_for else 0
        while worker.running:
            try:
                return await self._run_ranks()
            except NodeLost as error:
                self._lost_at, worker.error = self._lost_at or time.monotonic(), str(error)
                if time.monotonic() + _RETRY_SECONDS >= self._lost_at + patience or not worker.jobs:
                    waited = f". It has been gone for node_timeout, {patience:.0f} s" if patience else ""
                    return Exit(f"{error}{waited}", fatal=True)
            except SplitError as error:
                self._lost_at = None
                return Exit(str(error), fatal=True)
            except START_ERRORS as error:  # such as having no file descriptor left for a node's socket
                return Exit(f"it could not be started: {error}")
            await worker.unless_stopped(asyncio.sleep(_RETRY_SECONDS))
        return _STOPPED

    def after_refusal(self) -> None:
        """What is wrong may be mended on another Mac, so the next try divides the model afresh."""
        if self._watching:
            self._watching.cancel()
        if self._lost_at:
            self._watching = asyncio.create_task(self._clear_when_nodes_return())
        self._lost_at = None
        self._forget_division()

    def parts(self) -> list[PartCard]:
        """While they run. After the loss of a node, they show until the ranks are together again."""
        worker, session = self._worker, self._session
        if not session or (session.ended and not (session.lost and worker.error)):
            return []
        own = PartState(
            "ready" if worker.state is State.READY else "loading" if worker.process else "waiting",
            pid=worker.pid,
            weight_bytes=worker.sizes.weights,
            memory_used=worker.stats.memory_used if worker.stats else 0,
            memory_budget=worker.budget,
        )
        return [
            PartCard(
                rank=rank,
                node=node.node if node else None,
                split=session.division.mode,
                link=session.link,
                layers=session.division.layer_range(rank),
                state="lost" if node and node.lost else "ended" if session.ended else part.state,
                pid=None if session.ended else part.pid,
                weight_bytes=part.weight_bytes,
                memory_used=0 if session.ended else part.memory_used,
                memory_budget=part.memory_budget,
                round_trip=node.round_trip if node else None,
            )
            for rank, (node, part) in enumerate([(None, own), *session.states.items()])
        ]

    def _forget_division(self) -> None:
        """Until the nodes have been asked, nothing is known of this Mac's part."""
        self._division: Division | None = None
        self._worker.sizes = Sizes.of_part(self._worker.model, 0, 0)

    async def _run_ranks(self) -> Exit:
        worker = self._worker
        async with Session(worker.model, self._live.config) as session:
            part = await worker.unless_stopped(self._start_parts(session))
            if worker.running:
                self._session, self._node_failure = session, None
                await self._wait_for_nodes_memory(session)
            if not worker.running:
                return _STOPPED
            worker.load = msgspec.structs.replace(worker.load, part=part)
            # Each watcher ends between two requests, so its node can still be told to end its part.
            async with asyncio.TaskGroup() as watchers:
                for node in session.nodes:
                    watchers.create_task(self._watch(session, node))
                exit = await worker.run_process()
        return self._blame(session, exit) if worker.running else exit

    async def _start_parts(self, session: Session) -> Part | None:
        """Returns the leader's part, or stops the worker if that needs more memory."""
        worker, model = self._worker, self._worker.model
        await session.check_nodes()
        if not (self._layer_sizes and self._layer_sizes.layers):
            self._layer_sizes = await asyncio.to_thread(survey, model.load)
        division = session.divide(self._layer_sizes, worker.ceiling)
        if division != self._division:
            self._division = division
            token_bytes = int(model.token_bytes * division.cache_shares[0])
            worker.sizes = Sizes.of_part(model, division.weights[0], token_bytes)
        if worker.budget < worker.sizes.floor(worker.ceiling):
            worker.stop("its part must wait for memory")  # the pool now knows the size, and starts it again
            return None
        log.info(
            "%s: a %s split over %s, layers %s", model.name, division.mode, session.link, division.layers
        )
        return await session.start(division)

    async def _wait_for_nodes_memory(self, session: Session) -> None:
        """The leader's process starts only after this, or each try would read its weights in vain."""
        worker, deadline = self._worker, time.monotonic() + self._live.config.node_timeout
        while worker.running and session.shortage:
            await asyncio.sleep(POLL_SECONDS)
            await session.poll_all(self._standing())
            if time.monotonic() > deadline and (cause := session.shortage):
                if not worker.jobs.interrupted:
                    raise SplitError(cause)
                # No reply is cut for memory. It joins this Mac's line, as the other model may need room here.
                worker.stop(cause)

    def _standing(self) -> Poll:
        worker = self._worker
        return Poll(bool(worker.jobs), worker.pinned, worker.can_resume, worker.position)

    async def _watch(self, session: Session, node: NodeClient) -> None:
        while (leader := self._worker.process) and not leader.exited:
            if verdict := await self._poll(session, node):
                leader.kill(verdict)
                return
            if self._worker.state is State.READY:
                self._lost_at = None
            await asyncio.wait([leader.exit], timeout=POLL_SECONDS)

    async def _poll(self, session: Session, node: NodeClient) -> str | None:
        """Why the leader's process must be killed, if it must."""
        worker = self._worker
        try:
            part = await session.poll(node, self._standing())
        except SplitError as error:
            return str(error)
        if part.state == "failed":
            self._node_failure = f"{node.name}: {part.cause}"
            return self._node_failure
        if part.wanted_by:
            worker.stop(f"{part.wanted_by} needs the memory of {node.name}")
        return f"the part on {node.name} is gone: {part.cause}" if part.state == "ended" else None

    def _blame(self, session: Session, exit: Exit) -> Exit:
        """A broken ring may end the leader before any node has been asked, so the nodes' last words count."""
        if session.lost:
            self._lost_at = self._lost_at or time.monotonic()
            self._worker.jobs.pause()  # no request is to blame
            exit = Exit(str(session.lost))
        elif self._node_failure or exit.fatal or _GAVE_UP_WAITING in exit.cause:
            self._lost_at = None
            return Exit(explain_load_failure(self._node_failure or exit.cause, session.link), fatal=True)
        else:
            for node, part in session.states.items():
                if part.state == "ended" and part.cause not in exit.cause:
                    cause = f"the part on {node.name} is gone: {part.cause}. On the leader, {exit.cause}"
                    exit = replace(exit, cause=cause)
        if session.devices and (crashes := self._worker.backoff.crashes) >= _JACCL_RESTARTS:
            cause = f"it was lost {crashes + 1} times in a row under JACCL. The last time, {exit.cause}"
            return Exit(cause, fatal=True)
        return exit

    async def _clear_when_nodes_return(self) -> None:
        while self._worker.state is State.FAILED:
            await asyncio.sleep(_RETRY_SECONDS)
            if await Session.nodes_answer(self._worker.model, self._live.config):
                self._worker.clear_failure()


def explain_load_failure(cause: str, link: str) -> str:
    """Says why MLX's group may not have opened. The daemons have reached each other, so the cable works."""
    if _GAVE_UP_WAITING not in cause and _GAVE_UP_CONNECTING not in cause:
        return cause
    return with_permission_hint(f"MLX could not join the Macs by {link}, and a firewall may be why ({cause})")
