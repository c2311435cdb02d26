"""The page shows each Mac's part of a split model."""

from msgspec import to_builtins
from playwright.sync_api import expect

from mlxd.daemon.pool.records import PartCard


def test_each_part_has_a_line(page, server):
    common = {"split": "pipeline", "link": "ring", "pid": 1, "weight_bytes": 1, "memory_budget": 64 * 10**9}
    parts = [
        PartCard(
            rank=0, node=None, layers=(20, 59), state="ready", memory_used=10**9, round_trip=None, **common
        ),
        PartCard(
            rank=1, node="a:1", layers=(0, 19), state="lost", memory_used=0, round_trip=0.0004, **common
        ),
    ]

    status = server.status()
    status["models"][0]["parts"] = to_builtins(parts)
    page.route("**/admin/status", lambda route: route.fulfill(json=status))
    expect(page.locator("#models")).to_contain_text("This Mac · layers 20–59 · 1.0 GB of 64.0 GB")
    expect(page.locator("#models")).to_contain_text(
        "a:1 · layers 0–19 · lost · 0 B of 64.0 GB · ring, 0.4 ms"
    )
