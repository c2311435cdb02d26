"""What the sampler is asked for, and what it reports."""

from pathlib import Path

import xxhash
from msgspec import Struct

from ...protocol.checkpoint import read_json
from ...protocol.errors import RequestError
from ...protocol.generation import Sampling

_COLDEST = 1e-4  # below this, dividing by the temperature could overflow
# The settings that a checkpoint may declare, and the values that change nothing.
_NEUTRAL = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}


class SamplingParams(Struct, frozen=True, gc=False):
    """A request's settings, with the model's defaults filled in."""

    temperature: float
    top_k: int  # 0 keeps every token
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    repetition_window: int | None  # the last tokens that the repetition penalty counts; None for all
    logit_bias: dict[int, float]
    seed: int

    @property
    def greedy(self) -> bool:
        return self.temperature < _COLDEST or self.top_k == 1

    @property
    def truncates(self) -> bool:
        """Whether a token's chance depends on which other tokens are allowed."""
        return not self.greedy and bool(self.top_k or self.top_p < 1 or self.min_p)

    def noise_stream(self, choice: int) -> int:
        return xxhash.xxh3_64_intdigest(f"{self.seed}:{choice}".encode())


class SampleRequest(Struct, array_like=True, gc=False):
    """One position to sample. Token ids are packed as uint32."""

    params: SamplingParams
    noise_stream: int
    position: int  # in the reply
    mask: bytes | None = None  # token t is allowed if bit t % 8 of byte t // 8 is set
    num_logprobs: int | None = None  # how many of the likeliest tokens to report; None for no logprobs
    seen: bytes = b""  # the tokens that the repetition penalty counts
    output: bytes = b""  # the tokens that the presence and frequency penalties count
    # Where the drafts before this position lie among the pass's inputs. Penalties count them too.
    drafts: tuple[int, int] = (0, 0)
    check_clear_winner: bool = False  # find out whether any mask that allows the token would give it too


class Logprobs(Struct, array_like=True):
    """The model's own log probabilities, before any stage of the chain."""

    sampled: float
    top: list[tuple[int, float]]  # never empty


def model_defaults(folder: Path) -> Sampling:
    declared = read_json(folder / "generation_config.json")
    values = _NEUTRAL | {name: declared[name] for name in _NEUTRAL if declared.get(name) is not None}
    if declared.get("do_sample") is False:
        values["temperature"] = 0.0
    return Sampling(**values, seed=0)


def resolve(asked: Sampling, defaults: Sampling, vocabulary_size: int) -> SamplingParams:
    if outside := [token for token in asked.logit_bias if not 0 <= token < vocabulary_size]:
        raise RequestError(
            f"logit_bias names token {outside[0]}, but this model's ids are 0 to {vocabulary_size - 1}"
        )
    values = {
        name: getattr(defaults if getattr(asked, name) is None else asked, name)
        for name in SamplingParams.__struct_fields__
    }
    values["top_k"] = int(values["top_k"]) if 0 < values["top_k"] < vocabulary_size else 0
    return SamplingParams(**values)
