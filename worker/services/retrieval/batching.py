"""Which rows run in a step, and which of them share a pass. Plain data, and no MLX."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

_PASS_TOKENS = 48  # starting one more pass costs about as much as this much padding
_PADDING_SHARE = 0.1


class QueuedRow(NamedTuple):
    """One input of one request."""

    length: int
    request: int
    position: int


class Backlog:
    """Rows are taken round-robin by request, so a small request never waits for a large one."""

    def __init__(self) -> None:
        self._requests: dict[int, deque[QueuedRow]] = {}  # in round-robin order; each from short to long

    def __len__(self) -> int:
        return len(self._requests)

    def add(self, request: int, lengths: Iterable[int]) -> None:
        rows = sorted(QueuedRow(length, request, position) for position, length in enumerate(lengths))
        self._requests[request] = deque(rows)

    def remove(self, request: int) -> None:
        self._requests.pop(request, None)

    def put_back(self, row: QueuedRow) -> None:
        self._requests.setdefault(row.request, deque()).appendleft(row)

    def longest_next(self) -> int:
        """The length of the longest row that is next in its request."""
        return max((rows[0].length for rows in self._requests.values()), default=0)

    def take_short(self, tokens: int, longest: int) -> list[QueuedRow]:
        """Rows of at most `longest` tokens, until they add up to `tokens`."""
        taken: list[QueuedRow] = []
        turns = deque(self._requests)
        while turns and tokens > 0:
            request = turns.popleft()
            if request in self._requests and self._requests[request][0].length <= longest:
                taken.append(self._pop(request))
                tokens -= taken[-1].length
                turns.append(request)
        return taken

    def take_long(self, longer_than: int) -> QueuedRow | None:
        for request, rows in self._requests.items():
            if rows[0].length > longer_than:
                return self._pop(request)
        return None

    def _pop(self, request: int) -> QueuedRow:
        rows = self._requests.pop(request)
        row = rows.popleft()
        if rows:
            self._requests[request] = rows  # at the back
        return row


def group(rows: Iterable[QueuedRow], max_rows: Callable[[int], int]) -> list[list[QueuedRow]]:
    """Passes of rows of like length. `max_rows` says how many rows of a length fit in memory."""
    passes: list[list[QueuedRow]] = []
    width = padding = 0
    for row in sorted(rows, reverse=True):
        padding += width - row.length
        size = len(passes[-1]) + 1 if passes else 0
        if passes and size <= max_rows(width) and padding <= max(_PASS_TOKENS, _PADDING_SHARE * size * width):
            passes[-1].append(row)
        else:
            passes.append([row])
            width, padding = row.length, 0
    return passes
