"""How much memory a model takes: guessed from its files until a worker has measured it."""

from collections.abc import Sequence
from dataclasses import dataclass

from ....protocol.events import ModelInfo
from ...catalog.budget import LEAST_ROOM, guess_floor
from ...catalog.catalog import ServedModel

_HEADROOM = 1.25  # so that a growing reply seldom has to stop and ask for more


@dataclass(frozen=True)
class Sizes:
    weights: int
    least: int  # under this it cannot serve at all
    usual: int  # what it is given while idle, where there is that much
    room_per_context: int  # what one request of the checkpoint's whole context takes beside the weights

    @classmethod
    def guessed(cls, model: ServedModel) -> "Sizes":
        return cls.of_part(model, model.weight_bytes, model.token_bytes)

    @classmethod
    def of_part(cls, model: ServedModel, weights: int, token_bytes: int, drafts: bool = True) -> "Sizes":
        """A guess for the process that holds so much of the model."""
        room = token_bytes * (model.checkpoint.context or 0) or weights
        drafters = model.optional_bytes if drafts and model.load.speculation else 0
        return cls(weights, weights + 1, guess_floor(weights + drafters, token_bytes), room)

    @classmethod
    def measured(cls, info: ModelInfo) -> "Sizes":
        weights = info.weight_bytes
        usual = max(info.min_budget, weights + LEAST_ROOM)
        return cls(weights, info.min_budget, usual, info.max_budget - weights)

    def floor(self, ceiling: int) -> int:
        return max(self.least, min(self.usual, ceiling))

    def with_headroom(self, budget: int) -> int:
        return self.weights + int(_HEADROOM * (budget - self.weights))

    def weight(self, models: Sequence[ServedModel]) -> int:
        """Its claim on spare memory: what the longest request to any of its names takes.

        Dividing by this gives all models about the same fraction of their contexts, so a small one costs a
        large one little.
        """
        fractions = [
            min(1.0, model.settings.context / model.checkpoint.context)
            if model.settings.context and model.checkpoint.context and model.load.kind == "generate"
            else 1.0
            for model in models
        ]
        return max(int(self.room_per_context * max(fractions, default=1.0)), LEAST_ROOM)
