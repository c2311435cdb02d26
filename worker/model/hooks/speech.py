"""mlx-audio's models behind one contract: a window of samples goes in, and its segments come out.

mlx-audio's own loader is not used. It guesses the family from the folder's name, reads every weights file
that it finds, overlooks missing weights, and runs a checkpoint's tokenizer code.
"""

import dataclasses
import math
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

import mlx.core as mx
import msgspec
import numpy as np
from mlx.utils import tree_flatten
from mlx_audio.stt.models import parakeet, qwen3_asr, whisper
from mlx_audio.stt.models.whisper.decoding import DecodingOptions, DecodingResult, decode
from mlx_audio.stt.models.whisper.tokenizer import LANGUAGES, TO_LANGUAGE_CODE
from mlx_audio.utils import apply_quantization
from transformers import AutoTokenizer, WhisperFeatureExtractor

from ....protocol.checkpoint import read_json, shard_paths
from ....protocol.commands import Transcribe
from ....protocol.errors import RequestError
from ....protocol.speech import Position, Segment, Word, speech_family
from ..device import ON_GPU, use_fastest_dtype

RATE = 16_000
WINDOW = 30 * RATE  # what Whisper reads at once

_PAUSE = RATE // 5
_UNSPACED_LANGUAGES = ("ja", "th", "yue", "zh")


class Transcriber:
    model: Any
    lacks: ClassVar[
        dict[str, str]
    ] = {}  # fields of a request that it cannot honour, and their names for users

    def check(self, request: Transcribe) -> None:
        for field, feature in self.lacks.items():
            if getattr(request, field):
                raise RequestError(f"this model does not support {feature}. Whisper does")
        _language_code(request.language)

    def transcribe(self, samples: np.ndarray, request: Transcribe) -> tuple[list[Segment], Position]:
        """Times count from the window's start. It may stop before the end, so as to cut no word."""
        raise NotImplementedError


class Whisper(Transcriber):
    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        dtype = mx.float16 if ON_GPU else mx.float32
        self.model = _with_weights(
            whisper.Model(whisper.ModelConfig.from_dict(config), dtype), folder, config
        )
        self.model._processor = SimpleNamespace(tokenizer=_tokenizer(folder, "<|startoftranscript|>"))
        if heads := read_json(folder / "generation_config.json").get("alignment_heads"):
            self.model.set_alignment_heads(heads)

    def check(self, request: Transcribe) -> None:
        known = self.model.get_tokenizer().all_language_codes if self.model.is_multilingual else ["en"]
        if _language_code(request.language) not in (None, *known):
            raise RequestError(f"this model does not know the language {request.language!r}")
        if request.translate and not self.model.is_multilingual:
            raise RequestError("this model knows only English, so it cannot translate")

    def transcribe(self, samples: np.ndarray, request: Transcribe) -> tuple[list[Segment], Position]:
        """Whisper drops a sentence that the window cuts, and `generate` then decodes a second window from
        there. That one is answered with silence here, since the next call will have all of its sound."""
        before, limit = request.position, self.model.dims.n_text_ctx // 2 - 1
        prompt = self.model.get_tokenizer().encode(" " + _plain(request.prompt)) if request.prompt else []
        prompt += before.context[max(0, len(prompt) + len(before.context) - limit) :]
        first: list[mx.array] = []  # the first window, and its encoding, which each retry reuses
        stopped_short = False

        def decode_first_window(mel: mx.array, options: DecodingOptions) -> DecodingResult:
            nonlocal first, stopped_short
            first = first or [mel, self.model.encoder(mel[None])[0]]
            if stopped_short := mel is not first[0]:
                return DecodingResult(mel, "", no_speech_prob=1, avg_logprob=-math.inf)
            return decode(self.model, first[1], dataclasses.replace(options, prompt=prompt))  # type: ignore

        self.model.decode = decode_first_window
        result = self.model.generate(
            samples,
            language=_language_code(request.language) or before.language,
            task="translate" if request.translate else "transcribe",
            word_timestamps=request.words,
            fp16=ON_GPU,
            # As at OpenAI, 0 means that a window which comes out badly is tried again at higher ones.
            **({"temperature": request.temperature} if request.temperature else {}),
        )
        end = round(result.segments[-1]["end"] * RATE) if stopped_short else 0
        sample = before.sample + (end if 0 < end < len(samples) else len(samples))
        segments = msgspec.convert(
            msgspec.to_builtins([each for each in result.segments if each["text"]], enc_hook=float),
            list[Segment],
        )
        for word in (word for segment in segments for word in segment.words):
            word.word = word.word.strip()
        context = (*before.context, *(token for segment in segments for token in segment.tokens))
        if any(segment.temperature > 0.5 for segment in segments):  # Whisper's rule against lasting loops
            context = ()
        return segments, Position(sample, result.language if segments else before.language, context[-limit:])


class Parakeet(Transcriber):
    lacks: ClassVar = {"translate": "translation", "prompt": "a prompt", "temperature": "a temperature"}

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        self.model = _with_weights(parakeet.Model.from_config(config), folder, config)

    def transcribe(self, samples: np.ndarray, request: Transcribe) -> tuple[list[Segment], Position]:
        samples, segments = _until_pause(samples), []
        result = self.model.generate(mx.array(samples), dtype=mx.bfloat16 if ON_GPU else mx.float32)
        for sentence in result.sentences:
            words: list[Word] = []
            for token in sentence.tokens:
                if token.text.startswith(" ") or not words:
                    words.append(Word("", token.start, token.end))
                words[-1].word, words[-1].end = words[-1].word + token.text.strip(), token.end
            tokens = [token.id for token in sentence.tokens]
            segments.append(Segment(sentence.start, sentence.end, sentence.text, tokens, words=words))
        return segments, Position(request.position.sample + len(samples), _language_code(request.language))


class Qwen3Asr(Transcriber):
    lacks: ClassVar = {"translate": "translation", "words": "the times of words"}
    _MAX_TOKENS = 512  # more than anyone says in a window, so only a loop reaches it

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        self.model = _with_weights(
            qwen3_asr.Model(qwen3_asr.ModelConfig.from_dict(config))._model, folder, config
        )
        self.model._tokenizer = _tokenizer(folder, "<|audio_pad|>")
        self.model._feature_extractor = WhisperFeatureExtractor.from_pretrained(folder)

    def transcribe(self, samples: np.ndarray, request: Transcribe) -> tuple[list[Segment], Position]:
        samples, code = _until_pause(samples), _language_code(request.language)
        result = self.model.generate(
            samples,
            language=code and LANGUAGES[code].title(),
            system_prompt=_plain(request.prompt),
            temperature=request.temperature,
            max_tokens=self._MAX_TOKENS,
        )
        code = TO_LANGUAGE_CODE.get(result.language[0].lower(), request.position.language)
        text = " " * (code not in _UNSPACED_LANGUAGES) + result.text.strip()
        segment = Segment(0, len(samples) / RATE, text, self.model._tokenizer.encode(text))
        return [segment] if text.strip() else [], Position(request.position.sample + len(samples), code)


def load_transcriber(folder: Path) -> Transcriber:
    config = read_json(folder / "config.json")
    if not (family := speech_family(config)):
        raise ValueError("only Whisper, Parakeet and Qwen3-ASR can transcribe")
    return {"whisper": Whisper, "parakeet": Parakeet, "qwen3_asr": Qwen3Asr}[family](folder, config)


def _with_weights(model: Any, folder: Path, config: dict[str, Any]) -> Any:
    weights: Any = {}
    for shard in shard_paths(folder):
        weights.update(mx.load(str(shard)))
    weights = model.sanitize(weights) if hasattr(model, "sanitize") else weights
    apply_quantization(model, config, weights, getattr(model, "model_quant_predicate", None))
    names = [name for name, _ in tree_flatten(model.parameters())]
    if missing := [name for name in names if name not in weights]:
        raise ValueError(f"the checkpoint lacks {len(missing)} of its weights, such as {missing[0]}")
    model.load_weights([(name, weights.pop(name)) for name in names])
    use_fastest_dtype(model)
    mx.eval(model.parameters())
    model.eval()
    return model


def _tokenizer(folder: Path, marker: str) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if marker not in tokenizer.get_vocab():  # with no files, transformers makes an empty one
        raise ValueError(f"its tokenizer files are missing, or lack {marker}")
    return tokenizer


def _language_code(language: str | None) -> str | None:
    """From a code, a locale such as `pt-BR`, or an English name."""
    if not language:
        return None
    code = TO_LANGUAGE_CODE.get(language.lower()) or language.lower().replace("_", "-").partition("-")[0]
    if code not in LANGUAGES:
        raise RequestError(f"language: {language!r} is not known. Give an ISO 639-1 code, such as en")
    return code


def _plain(prompt: str) -> str:
    """Breaks up what the tokenizer would read as a control token."""
    return prompt.strip().replace("<|", "< |")


def _until_pause(samples: np.ndarray) -> np.ndarray:
    """Cuts a full window at the quietest moment of its last third."""
    if len(samples) < WINDOW:
        return samples
    earliest = WINDOW * 2 // 3
    energies = np.square(samples[earliest:]).reshape(-1, _PAUSE).sum(axis=1)
    return samples[: earliest + int(energies.argmin()) * _PAUSE + _PAUSE // 2]
