"""Lets a test set the pace of a server's workers from inside them, where no signal can come too late.

Start the server with `env=PACED`. Its workers then run `sitecustomize.py`, which obeys files in its home.
"""

import json
import math
from contextlib import contextmanager
from pathlib import Path

PACED = {"PYTHONPATH": str(Path(__file__).parent)}


@contextmanager
def paused(server, after: str, seconds: float = math.inf):
    """Within the block, a worker stands still each time it has sent a report whose `repr` matches `after`.

    It goes on when `seconds` have passed, when the block ends, or when an inner block takes its place.
    """
    server.home.mkdir(mode=0o700, parents=True, exist_ok=True)
    (draft := server.home / "next-pause").write_text(json.dumps([after, seconds]))
    rule = draft.replace(server.home / "pause")
    try:
        yield
    finally:
        rule.unlink(missing_ok=True)


@contextmanager
def drafts_are_free(server):
    """Within the block, every pass is priced alike, so no measured time decides whether a worker drafts."""
    (flag := server.home / "free-drafts").touch()
    try:
        yield
    finally:
        flag.unlink()
