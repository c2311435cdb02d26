"""mlx-audio's models behind one contract: a window of samples goes in, and its segments come out.

mlx-audio's own loader is not used. It guesses the family from the folder's name, reads every weights file
that it finds, overlooks missing weights, and runs a checkpoint's tokenizer code.
"""

from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

import mlx.core as mx
import msgspec
import numpy as np
from mlx_audio.quantization.nvfp4 import replace_scaled_quantized_linears
from mlx_audio.stt.models import parakeet, qwen3_asr, whisper
from mlx_audio.stt.models.whisper.tokenizer import LANGUAGES, TO_LANGUAGE_CODE
from transformers import AutoTokenizer, WhisperFeatureExtractor

from ....protocol.checkpoint import read_json, shard_paths
from ....protocol.commands import Transcribe
from ....protocol.errors import RequestError
from ....protocol.speech import SpeechSegment, Word, speech_family
from ...text.tidy import tidied
from ..device import ON_GPU, use_fastest_dtype
from ..weights import read_weights
from .loader import load_weights

RATE = 16_000
_UNSPACED_LANGUAGES = ("ja", "th", "yue", "zh")
# Whisper's codes, where browsers, phones, older Java or Qwen3-ASR have another word for the language.
_WHISPER_CODES = {"fil": "tl", "filipino": "tl", "in": "id", "iw": "he", "ji": "yi", "jv": "jw", "nb": "no"}


class Transcriber:
    model: Any
    lacks: ClassVar[dict[str, str]] = {}  # fields of a request that it refuses, and their names for users

    def check(self, request: Transcribe) -> None:
        for field, feature in self.lacks.items():
            if getattr(request, field):
                raise RequestError(f"this model does not support {feature}. Whisper does")
        _language_code(request.language)

    def transcribe(self, samples: np.ndarray, request: Transcribe) -> tuple[list[SpeechSegment], str | None]:
        """The segments, timed from the window's start, and the code of the language if it is known."""
        raise NotImplementedError


class Whisper(Transcriber):
    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        dtype = mx.float16 if ON_GPU else mx.float32
        self.model = _with_weights(whisper.Model(whisper.ModelConfig.from_dict(config), dtype), folder)
        self.model._processor = SimpleNamespace(tokenizer=_tokenizer(folder, "<|startoftranscript|>"))
        if heads := read_json(folder / "generation_config.json").get("alignment_heads"):
            self.model.set_alignment_heads(heads)

    def check(self, request: Transcribe) -> None:
        known = self.model.get_tokenizer().all_language_codes if self.model.is_multilingual else ["en"]
        if _language_code(request.language) not in (None, *known):
            raise RequestError(f"this model does not know the language {request.language!r}")
        if request.translate and not self.model.is_multilingual:
            raise RequestError("this model knows only English, so it cannot translate")

    def transcribe(self, samples: np.ndarray, request: Transcribe) -> tuple[list[SpeechSegment], str | None]:
        result = self.model.generate(
            samples,
            language=_language_code(request.language) or request.position.language,
            initial_prompt=_plain(f"{request.prompt} {request.position.context}") or None,
            task="translate" if request.translate else "transcribe",
            word_timestamps=request.words,
            fp16=ON_GPU,
            # As at OpenAI, 0 means that a window which comes out badly is tried again at higher ones.
            **({"temperature": request.temperature} if request.temperature else {}),
        )
        segments = msgspec.convert(
            msgspec.to_builtins([each for each in result.segments if each["text"]], enc_hook=float),
            list[SpeechSegment],
        )
        for word in (word for segment in segments for word in segment.words):
            word.word = word.word.strip()
        return segments, result.language if segments else None


class Parakeet(Transcriber):
    lacks: ClassVar = {"translate": "translation", "prompt": "a prompt", "temperature": "a temperature"}

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        self.model = _with_weights(parakeet.Model.from_config(config), folder)

    def transcribe(self, samples: np.ndarray, request: Transcribe) -> tuple[list[SpeechSegment], str | None]:
        segments = []
        result = self.model.generate(mx.array(samples), dtype=mx.bfloat16 if ON_GPU else mx.float32)
        for sentence in result.sentences:
            words: list[Word] = []
            for token in sentence.tokens:
                if token.text.startswith(" ") or not words:
                    words.append(Word("", token.start, token.end))
                words[-1].word, words[-1].end = words[-1].word + token.text.strip(), token.end
            tokens = [token.id for token in sentence.tokens]
            segments.append(SpeechSegment(sentence.start, sentence.end, sentence.text, tokens, words=words))
        return segments, _language_code(request.language)


class Qwen3Asr(Transcriber):
    lacks: ClassVar = {"translate": "translation", "words": "the times of words"}
    _MAX_TOKENS = 512  # more than anyone says in a window, so only a loop reaches it

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        self.model = _with_weights(qwen3_asr.Model(qwen3_asr.ModelConfig.from_dict(config))._model, folder)
        self.model._tokenizer = _tokenizer(folder, "<|audio_pad|>")
        with tidied(folder) as view:
            self.model._feature_extractor = WhisperFeatureExtractor.from_pretrained(view)

    def transcribe(self, samples: np.ndarray, request: Transcribe) -> tuple[list[SpeechSegment], str | None]:
        code = _language_code(request.language)
        result = self.model.generate(
            samples,
            language="Filipino" if code == "tl" else code and LANGUAGES[code].title(),
            system_prompt=_plain(request.prompt),
            temperature=request.temperature,
            max_tokens=self._MAX_TOKENS,
        )
        code = (TO_LANGUAGE_CODE | _WHISPER_CODES).get(result.language[0].lower(), request.position.language)
        text = " " * (code not in _UNSPACED_LANGUAGES) + result.text.strip()
        segment = SpeechSegment(0, len(samples) / RATE, text, self.model._tokenizer.encode(text))
        return [segment] if text.strip() else [], code


def load_transcriber(folder: Path) -> Transcriber:
    config = read_json(folder / "config.json")
    if not (family := speech_family(config)):
        raise ValueError("only Whisper, Parakeet and Qwen3-ASR can transcribe")
    return {"whisper": Whisper, "parakeet": Parakeet, "qwen3_asr": Qwen3Asr}[family](folder, config)


def _with_weights(model: Any, folder: Path) -> Any:
    weights = read_weights(shard_paths(folder))
    if hasattr(model, "sanitize"):
        # Whisper's would cast the scales of mxfp4, mxfp8 and nvfp4 to floats, and they must stay bytes.
        weights = model.sanitize(weights) | {name: w for name, w in weights.items() if w.dtype == mx.uint8}
    load_weights(model, weights, allow_spare=True)
    replace_scaled_quantized_linears(model, weights)  # NVIDIA's nvfp4 has one more scale for each layer
    del weights  # or a cast would keep each tensor in both types
    use_fastest_dtype(model)
    mx.eval(model.parameters())
    return model


def _tokenizer(folder: Path, marker: str) -> Any:
    with tidied(folder) as view:
        tokenizer = AutoTokenizer.from_pretrained(view, trust_remote_code=False)
    if marker not in tokenizer.get_vocab():  # with no files, transformers makes an empty one
        raise ValueError(f"its tokenizer files are missing, or lack {marker}")
    return tokenizer


def _language_code(language: str | None) -> str | None:
    """From a code, a locale such as `pt-BR`, or an English name."""
    if not language or language == "auto":  # as whisper.cpp's clients ask for detection
        return None
    code = TO_LANGUAGE_CODE.get(language.lower()) or language.lower().replace("_", "-").partition("-")[0]
    code = _WHISPER_CODES.get(code, code)
    if code not in LANGUAGES:
        raise RequestError(f"language: {language!r} is not known. Give an ISO 639-1 code, such as en")
    return code


def _plain(prompt: str) -> str:
    """Breaks up what the tokenizer would read as a control token."""
    return prompt.strip().replace("<|", "< |")
