"""A node lends its memory as a server does. Its parts' processes are never started here."""

import asyncio
import shutil
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from mlxd.daemon.catalog.live import LiveConfig
from mlxd.daemon.home import Home
from mlxd.daemon.node.node import Node
from mlxd.daemon.node.part import HostedPart
from mlxd.daemon.split.messages import Describe, End, Poll, Start
from mlxd.protocol.events import Stats
from mlxd.protocol.split import Part, Peer
from support.nodes import config, table

MB = 10**6
START = Start("m", Part("tensor", 1, (Peer("", "127.0.0.1"),) * 2, (1, 1), b""), 10 * MB, 1000, None, False)


@pytest.fixture
def node(tmp_path, echo_folders, monkeypatch):
    monkeypatch.setattr(HostedPart, "run_process", lambda self: asyncio.Event().wait())
    Home(tmp_path).config.write_text(
        config(table("m", shutil.copytree(echo_folders["qwen3"], tmp_path / "m")), discover=False)
    )
    return Node(LiveConfig(Home(tmp_path), {}, {"memory_budget": 1000 * MB}), "127.0.0.1", print)


def test_a_part_keeps_the_prefixes_that_another_has_no_use_for(node):
    async def budgets(**used):
        """Each part keeps to its budget, and has cached so much beside 10 MB of weights."""
        for _ in range(3):
            for name, size in used.items():
                budget = (await node.answer(name.encode(), Poll(False, False))).memory_budget
                cached = min(size * MB, max(0, budget - 10 * MB))
                stats = Stats(budget, 0, memory_used=10 * MB + cached, prefix_bytes=cached)
                node._parts[name.encode()].stats = stats if budget else None
            node.tick(0)
        return [(await node.answer(name.encode(), Poll(False, False))).memory_budget for name in used]

    async def scene():
        await node.answer(b"first", START)
        assert await budgets(first=600) == [1000 * MB]
        await node.answer(b"second", START)
        first, second = await budgets(first=600, second=0)
        assert first >= 610 * MB and second > 10 * MB and first + second <= 1000 * MB
        for _ in range(10):  # the lender takes its half back as it fills
            first, second = await budgets(first=600, second=600)
        assert first == second == 500 * MB

    asyncio.run(scene())


@pytest.mark.parametrize(
    ("poll", "needed", "leaves"),
    [
        pytest.param(Poll(True, False), 990, True, id="stalled too"),
        pytest.param(Poll(True, True), 990, True, id="stalled too, and pinned"),
        pytest.param(Poll(False, True), 0, True, id="idle, and pinned after the request was accepted"),
        pytest.param(Poll(True, False), 20, False, id="running, so it finishes first"),
    ],
)
def test_a_part_that_stalls_gets_its_memory_from_another_that_is_not_running(node, poll, needed, leaves):
    async def scene():
        for name in (b"first", b"second"):
            await node.answer(name, START)
        for name, size in ((b"first", 990), (b"second", needed)):
            node._parts[name].stats = Stats(500 * MB, 0, memory_used=10 * MB, memory_needed=size * MB)
        await node.answer(b"second", poll)
        node.tick(0)
        first, second = await node.answer(b"first", Poll(True, False)), await node.answer(b"second", poll)
        assert (first.wanted_by, bool(second.wanted_by)) == (None, leaves)

    asyncio.run(scene())


def test_two_busy_parts_take_turns_and_each_turn_makes_progress(node, monkeypatch):
    monkeypatch.setattr("mlxd.daemon.node.node.time", SimpleNamespace(monotonic=lambda: now))
    now, large = 0, replace(START, weight_bytes=600 * MB)

    async def gives_way(name, after, **standing):
        nonlocal now
        now += after
        return bool((await node.answer(name, Poll(True, False, **standing))).wanted_by)

    async def scene():
        await node.answer(b"first", large)
        node._parts[b"first"].status.state = "ready"
        assert (await node.answer(b"second", large)).state == "waiting"
        assert not await gives_way(b"second", 0, position=("paused", 5))
        assert not await gives_way(b"first", 29)
        assert not await gives_way(b"first", 1, can_resume=False)
        assert await gives_way(b"first", 0)

        await node.answer(b"first", End())
        assert (await node.answer(b"first", large)).state == "waiting"
        assert node._parts[b"second"].status.state == "loading"
        node._parts[b"second"].status.state = "ready"
        for _ in range(2):  # prefilling again takes 100 s, and so does the turn that follows
            assert not await gives_way(b"second", 50, position=("paused", 5))
        assert not await gives_way(b"second", 0, position=("paused", 6))
        assert not await gives_way(b"second", 99, position=("paused", 7))
        assert await gives_way(b"second", 1, position=("paused", 8))

    asyncio.run(scene())


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_reply_is_not_paused_once_the_node_s_files_are_replaced(node, tmp_path, monkeypatch, is_replaced):
    monkeypatch.setattr("mlxd.daemon.node.node.time", SimpleNamespace(monotonic=lambda: now))
    monkeypatch.setattr("mlxd.daemon.catalog.live._RESCAN_PATIENCE_SECONDS", 1000)
    now, large = 0, replace(START, weight_bytes=600 * MB)

    async def scene():
        nonlocal now
        await node.answer(b"first", large)
        node._parts[b"first"].status.state = "ready"
        if is_replaced:
            (tmp_path / "m/model.safetensors").write_bytes(b"new")
        await node.answer(b"second", Describe(["m"]))
        await node.answer(b"second", large)
        now += 30
        assert bool((await node.answer(b"first", Poll(True, False))).wanted_by) != is_replaced
        assert (await node.answer(b"first", Poll(False, False))).wanted_by

    asyncio.run(scene())
