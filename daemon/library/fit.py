"""Whether a model fits in the memory budget, and which models to suggest to a new user."""

from typing import NamedTuple

from ..catalog.budget import guess_floor
from ..config.units import format_size


class Suggestion(NamedTuple):
    name: str
    size: int  # of its weights, in bytes, rounded
    note: str


# Largest first.
_SUGGESTIONS = (
    Suggestion("mlx-community/gpt-oss-120b-MXFP4-Q8", 63_000_000_000, "reasoning and tools"),
    Suggestion("mlx-community/Qwen3.6-35B-A3B-4bit", 20_000_000_000, "coding agents; fast for its size"),
    Suggestion("mlx-community/gemma-4-26b-a4b-it-4bit", 15_000_000_000, "chat; fast for its size"),
    Suggestion("mlx-community/gpt-oss-20b-MXFP4-Q8", 12_000_000_000, "reasoning and tools"),
    Suggestion("mlx-community/Qwen3-8B-4bit", 4_600_000_000, "chat, thinking and tools"),
    Suggestion("mlx-community/Qwen3-4B-Instruct-2507-4bit", 2_300_000_000, "quick chat and tools"),
    Suggestion("mlx-community/Qwen3-1.7B-4bit", 1_000_000_000, "short tasks"),
    Suggestion("HuggingFaceTB/SmolLM2-135M-Instruct", 270_000_000, "a first test"),
)
_SHOWN = 3


def why_too_large(weight_bytes: int, budget: int) -> str | None:
    needed = guess_floor(weight_bytes, 0)
    if needed <= budget:
        return None
    return f"it needs about {format_size(needed)} of memory, and the budget here is {format_size(budget)}"


def suggestions(budget: int) -> list[Suggestion]:
    """The largest few that fit."""
    return [model for model in _SUGGESTIONS if not why_too_large(model.size, budget)][:_SHOWN]
