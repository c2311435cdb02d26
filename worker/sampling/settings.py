"""One choice's sampling settings, and what its penalties remember."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from ...protocol.checkpoint import read_json
from ...protocol.errors import RequestError
from ...protocol.generation import Sampling

UNSEEN = -1  # in a history; 0 is a token that only the prompt holds
_COLDEST = 1e-4  # below this, dividing by the temperature could overflow
_NEUTRAL = Sampling(1.0, 0, 1.0, 0.0, 1.0, 0.0, 0.0, seed=0)
_DECLARABLE = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)


def model_defaults(folder: Path) -> Sampling:
    declared = read_json(folder / "generation_config.json")
    values = {name: declared[name] for name in _DECLARABLE if declared.get(name) is not None}
    if declared.get("do_sample") is False:
        values["temperature"] = 0.0
    return msgspec.structs.replace(_NEUTRAL, **values)


class RowSampling:
    def __init__(
        self, asked: Sampling, defaults: Sampling, choice: int, prompt: list[int], width: int
    ) -> None:
        def setting(name: str) -> float:
            return getattr(defaults if getattr(asked, name) is None else asked, name)

        self.temperature = setting("temperature")
        self.top_k = int(setting("top_k")) if 0 < setting("top_k") < width else 0
        self.top_p = setting("top_p")
        self.min_p = setting("min_p")
        self.greedy = self.temperature < _COLDEST or self.top_k == 1
        self.penalties = (
            setting("repetition_penalty"),
            setting("presence_penalty"),
            setting("frequency_penalty"),
        )
        self.history: NDArray[np.int32] | None = None
        if self.penalties != (1, 0, 0):
            self.history = np.full(width, UNSEEN, np.int32)
            self.history[prompt] = 0
        if outside := [token for token in asked.logit_bias if not 0 <= token < width]:
            raise RequestError(
                f"logit_bias names token {outside[0]}, but this model's ids are 0 to {width - 1}"
            )
        self.biased_tokens = np.array(list(asked.logit_bias), np.int32)
        self.biases = np.array(list(asked.logit_bias.values()), np.float32)
        self._stream = xxhash.xxh3_64_intdigest(f"{setting('seed')}:{choice}".encode())

    @property
    def truncates(self) -> bool:
        """Whether a token's chance depends on which other tokens are allowed."""
        return not self.greedy and bool(self.top_k or self.top_p < 1 or self.min_p)

    def noise_key(self, position: int) -> int:
        return xxhash.xxh3_64_intdigest(position.to_bytes(8), self._stream)

    def observe(self, token: int) -> None:
        if self.history is not None:
            _count(self.history, token)

    def history_after(self, drafts: Sequence[int]) -> NDArray[np.int32]:
        assert self.history is not None
        history = self.history.copy() if drafts else self.history
        for token in drafts:
            _count(history, token)
        return history


def _count(history: NDArray[np.int32], token: int) -> None:
    history[token] = max(history[token], 0) + 1
