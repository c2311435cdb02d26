"""A node lends its memory as a server does. Its parts' processes are never started here."""

import asyncio

from mlxd.daemon.catalog.live import LiveConfig
from mlxd.daemon.home import Home
from mlxd.daemon.node.node import Node
from mlxd.daemon.node.part import HostedPart
from mlxd.daemon.split.messages import Poll, Start
from mlxd.protocol.events import Stats
from mlxd.protocol.split import Part, Peer
from support.nodes import config, table

MB = 10**6


def test_a_part_keeps_the_prefixes_that_another_has_no_use_for(tmp_path, echo_folders, monkeypatch):
    monkeypatch.setattr(HostedPart, "_run_process", lambda self: asyncio.Event().wait())
    Home(tmp_path).config.write_text(config(table("m", echo_folders["qwen3"]), discover=False))
    part = Part("tensor", 1, (Peer("", "127.0.0.1"),) * 2, (1, 1), b"")

    async def scene():
        node = Node(LiveConfig(Home(tmp_path), {}, {"memory_budget": 1000 * MB}), "127.0.0.1", print)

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

        start = Start("m", part, 10 * MB, 1000, None, False)
        await node.answer(b"first", start)
        assert await budgets(first=600) == [1000 * MB]
        await node.answer(b"second", start)
        first, second = await budgets(first=600, second=0)
        assert first >= 610 * MB and second > 10 * MB and first + second <= 1000 * MB
        for _ in range(10):  # the lender takes its half back as it fills
            first, second = await budgets(first=600, second=600)
        assert first == second == 500 * MB

    asyncio.run(scene())
