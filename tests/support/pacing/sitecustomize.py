"""The worker's side of this package. Python imports it at the start of each process of a paced server."""

import json
import os
import re
import sys
import time
from contextlib import suppress
from pathlib import Path


def pause_after(report: object, rule: Path) -> None:
    with suppress(FileNotFoundError):
        after, seconds = json.loads(text := rule.read_text())
        end = time.monotonic() + seconds
        while re.search(after, repr(report)) and rule.read_text() == text and time.monotonic() < end:
            time.sleep(min(seconds, 0.02))


def price_alike_while(flag: Path) -> None:
    from mlxd.worker.engine.scheduler.costs import CostModel

    measured = CostModel.seconds
    CostModel.seconds = lambda costs, shape: 0.001 if flag.exists() else measured(costs, shape)


if "mlxd.worker" in sys.orig_argv:
    from mlxd.protocol.events import Ready
    from mlxd.worker.runtime.link import Link

    home, send = Path(os.environ["MLXD_HOME"]), Link.send

    def send_and_pause(link: Link, report: object) -> None:
        if isinstance(report, Ready):  # not sooner, as MLX must be imported after the BLAS
            price_alike_while(home / "free-drafts")
        send(link, report)
        pause_after(report, home / "pause")

    Link.send = send_and_pause
