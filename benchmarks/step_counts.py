"""Counts what a Mac would pay for in one step, beside mlx-lm's loop, on a tiny checkpoint of 28 layers.

Waits and graph primitives are exact, and the same on any device. Host time is this machine's.
"""

import io
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

from mlxd.worker.runtime.blas import load_fast_blas

load_fast_blas()
sys.path.append(str(Path(__file__).parent.parent / "tests"))

import mlx.core as mx  # noqa: E402
from mlx.utils import tree_flatten  # noqa: E402
from mlx_lm.generate import generate_step  # noqa: E402
from mlx_lm.utils import load_model  # noqa: E402

from mlxd.protocol.generation import Sampling  # noqa: E402
from support import tiny  # noqa: E402
from support.drafts import draft_at_depth  # noqa: E402
from support.worker import Worker, endless, raw  # noqa: E402

STEPS = 10
_ENDLESS = 4000


@dataclass
class Counts:
    waits: float = 0  # times that the host stopped for the device
    primitives: float = 0
    allocated: int = 0  # bytes, at the peak: a copy of a cache shows here
    host_ms: float = 0.0


@contextmanager
def counting(steps: int = 1) -> Iterator[Counts]:
    """Every call still goes to MLX. Reading several arrays that were queued together is one wait."""
    counts, queued = Counts(), False

    def note(arrays: Any, blocks: bool, computes: bool) -> None:
        nonlocal queued
        began, graph = time.thread_time(), io.StringIO()
        mx.export_to_dot(graph, *(a for _, a in tree_flatten(list(arrays)) if isinstance(a, mx.array)))
        primitives = graph.getvalue().count("shape=rectangle") if computes else 0
        counts.primitives += primitives / steps
        counts.waits += (blocks and (queued or primitives > 0)) / steps
        counts.host_ms -= 1e3 * (time.thread_time() - began) / steps
        queued = not blocks

    def counted(function: Callable[..., Any], blocks: bool) -> Callable[..., Any]:
        def call(*arrays: Any) -> Any:
            note(arrays, blocks, computes=bool(arrays))
            return function(*arrays)

        return call

    calls = [(mx, "async_eval"), (mx, "eval"), (mx, "synchronize"), (mx.array, "item"), (mx.array, "tolist")]
    mx.synchronize()
    mx.reset_peak_memory()
    resident, began = mx.get_active_memory(), time.thread_time()
    with ExitStack() as stack:
        for owner, name in calls:
            stack.enter_context(
                patch.object(owner, name, counted(getattr(owner, name), name != "async_eval"))
            )
        yield counts
    counts.host_ms += 1e3 * (time.thread_time() - began) / steps
    counts.allocated = max(0, mx.get_peak_memory() - resident)


def mlx_lm_step(folder: Path) -> Counts:
    tokens = generate_step(mx.array([1] * 20), load_model(folder)[0], max_tokens=_ENDLESS)
    for _ in range(STEPS):
        next(tokens)
    with counting(STEPS) as counts:
        for _ in range(STEPS):
            next(tokens)
    return counts


def start(worker: Worker, rows: int, length: int = 20, **sampling: Any) -> None:
    settings = endless(**sampling) if sampling else Sampling(temperature=0)
    outcomes = [worker.submit(raw([row] * length, _ENDLESS, settings)) for row in range(rows)]
    while not all(len(outcome.tokens) > STEPS or outcome.ended for outcome in outcomes):
        worker.step()


def steps(worker: Worker) -> Counts:
    with counting(STEPS) as counts:
        worker.step(STEPS)
    return counts


def plain_step(folder: Path, rows: int = 1, **sampling: Any) -> Counts:
    with Worker(folder, speculation=False) as worker:
        start(worker, rows, **sampling)
        return steps(worker)


def drafted_step(folder: Path, depth: int) -> Counts:
    with Worker(folder) as worker:
        draft_at_depth(worker, worker.scheduler.speculator.drafters[-1], depth)
        start(worker, 1)
        return steps(worker)


def join_and_leave(folder: Path, rows: int, length: int) -> tuple[Counts, int]:
    """A short request's whole life beside others, and the bytes of one of those others' caches."""
    with Worker(folder, speculation=False, prefix_cache=False) as worker:
        worker.scheduler.costs.merge_saving = lambda *_: 1.0  # as it would be for a large model
        start(worker, rows, length)
        for _ in range(2):  # the first may find no spare slot
            with counting() as counts:
                short = worker.submit(raw([200] * 9, 4))
                while not short.ended:
                    worker.step()
                worker.step(2)
        return counts, length * worker.footprint.token_bytes


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        full = tiny.build("full", Path(scratch, "full"), num_hidden_layers=28)
        mtp = tiny.build("recurrent", Path(scratch, "mtp"), mtp=True, num_hidden_layers=28)
        churn, row_bytes = join_and_leave(full, 3, 1500)
        table = {
            "mlx-lm, one stream": mlx_lm_step(full),
            "One stream": plain_step(full),
            "Eight streams": plain_step(full, 8),
            "Eight streams with top-k and a presence penalty": plain_step(
                full, 8, temperature=0.7, top_k=20, presence_penalty=1.5
            ),
            "Three MTP drafts, recurrent layers": drafted_step(mtp, 3),
            f"A 4-token reply joins and leaves three rows of {row_bytes / 1e6:.0f} MB, in all": churn,
        }
    print("| Step | Waits | Primitives | Allocated | Host time |\n| --- | ---: | ---: | ---: | ---: |")
    for name, each in table.items():
        cells = f"{each.waits:.0f}", f"{each.primitives:,.0f}", f"{each.allocated / 1e6:.1f} MB"
        print(f"| {name} | {' | '.join(cells)} | {each.host_ms:.1f} ms |")


if __name__ == "__main__":
    main()
