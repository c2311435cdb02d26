"""Which rows run in a step, and which of them share a pass. Plain data, and no MLX."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

_PASS_TOKENS = 48  # starting one more pass costs about as much as this much padding
_PADDING_SHARE = 0.1


class Ticket(NamedTuple):
    """One input of one request."""

    length: int
    request: int
    position: int


class Backlog:
    """Requests take turns, row by row, so a small one is done at once however much is ahead of it."""

    def __init__(self) -> None:
        self._requests: dict[int, deque[Ticket]] = {}  # in order of turn; each from short to long

    def __len__(self) -> int:
        return len(self._requests)

    def add(self, request: int, lengths: Iterable[int]) -> None:
        tickets = sorted(Ticket(length, request, position) for position, length in enumerate(lengths))
        self._requests[request] = deque(tickets)

    def remove(self, request: int) -> None:
        self._requests.pop(request, None)

    def put_back(self, ticket: Ticket) -> None:
        self._requests.setdefault(ticket.request, deque()).appendleft(ticket)

    def longest_next(self) -> int:
        """The length of the longest row that is next in its request."""
        return max((tickets[0].length for tickets in self._requests.values()), default=0)

    def take_short(self, tokens: int, longest: int) -> list[Ticket]:
        """Rows of at most `longest` tokens, until they add up to `tokens`."""
        taken: list[Ticket] = []
        turns = deque(self._requests)
        while turns and tokens > 0:
            request = turns.popleft()
            if request in self._requests and self._requests[request][0].length <= longest:
                taken.append(self._pop(request))
                tokens -= taken[-1].length
                turns.append(request)
        return taken

    def take_long(self, longer_than: int) -> Ticket | None:
        for request, tickets in self._requests.items():
            if tickets[0].length > longer_than:
                return self._pop(request)
        return None

    def _pop(self, request: int) -> Ticket:
        tickets = self._requests.pop(request)
        ticket = tickets.popleft()
        if tickets:
            self._requests[request] = tickets  # at the back
        return ticket


def group(tickets: Iterable[Ticket], max_rows: Callable[[int], int]) -> list[list[Ticket]]:
    """Passes of rows of like length. `max_rows` says how many rows of a length fit in memory."""
    passes: list[list[Ticket]] = []
    width = padding = 0
    for ticket in sorted(tickets, reverse=True):
        padding += width - ticket.length
        rows = len(passes[-1]) + 1 if passes else 0
        if passes and rows <= max_rows(width) and padding <= max(_PASS_TOKENS, _PADDING_SHARE * rows * width):
            passes[-1].append(ticket)
        else:
            passes.append([ticket])
            width, padding = ticket.length, 0
    return passes
