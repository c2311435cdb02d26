"""The memory that models may take, and guesses at what one needs before a worker has measured it."""

import psutil

from ..mac import recommended_working_set

LEAST_ROOM = 32_000_000  # beside the weights of any loaded model
_LARGEST_GUESS = 4_000_000_000
_USEFUL_TOKENS = 2048
_WORKSPACE = 1.4  # a worker keeps part of its room for a pass's temporaries


def machine_budget() -> int:
    """All of Metal's working set, since workers count everything that MLX allocates."""
    return recommended_working_set() or psutil.virtual_memory().total // 2


def guess_floor(weight_bytes: int, token_bytes: int) -> int:
    """What a model that has never been measured is loaded with. A small model's cache can outweigh it."""
    room = max(weight_bytes // 4, int(_WORKSPACE * _USEFUL_TOKENS * token_bytes), LEAST_ROOM)
    return weight_bytes + min(room, _LARGEST_GUESS)


def guess_tokens(room: int, token_bytes: int) -> int:
    return int(room / (_WORKSPACE * token_bytes))
