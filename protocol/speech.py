"""Speech to text: the families that are served, and the parts of a transcript."""

from typing import Any

from msgspec import Struct

# Parakeet's config is NeMo's, which names a class in place of a model type.
_PARAKEET_CLASSES = ("EncDecRNNTBPEModel", "EncDecHybridRNNTCTCBPEModel", "EncDecCTCModelBPE")


def speech_family(config: dict[str, Any]) -> str | None:
    """The name of mlx-audio's package for this model, if it is one that mlxd serves."""
    model_type = config.get("model_type") or "parakeet"
    if model_type == "parakeet":
        return model_type if str(config.get("target")).endswith(_PARAKEET_CLASSES) else None
    is_aligner = (config.get("thinker_config") or {}).get("model_type") == "qwen3_forced_aligner"
    return model_type if model_type in ("whisper", "qwen3_asr") and not is_aligner else None


class Position(Struct, frozen=True):
    """How far a recording has been transcribed. Any worker can go on from here, with the same result."""

    sample: int = 0
    language: str | None = None  # the code of the one that was last heard
    context: str = ""  # the last words, for a model that reads them before the next window


class Word(Struct):
    word: str
    start: float
    end: float


class SpeechSegment(Struct):
    """With OpenAI's fields. Only Whisper measures those that have defaults."""

    start: float
    end: float
    text: str  # with the space that comes before it
    tokens: list[int]
    seek: int = 0  # the start of its window, in hundredths of a second
    temperature: float = 0.0
    avg_logprob: float = 0.0
    compression_ratio: float = 0.0
    no_speech_prob: float = 0.0
    words: list[Word] = []
