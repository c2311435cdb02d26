"""Fill in the middle. A model shows that it can, and how, by the markers in its vocabulary."""

from array import array
from typing import NamedTuple

from ....protocol.errors import RequestError
from ....protocol.generation import Infill
from .encoder import PromptEncoder
from .escape import Escaper
from .vocabulary import Vocabulary


class _FimMarkers(NamedTuple):
    prefix: str
    suffix: str
    middle: str | None
    suffix_first: bool = False

    @property
    def markers(self) -> list[str]:
        return [marker for marker in (self.prefix, self.suffix, self.middle) if marker]


_LAYOUTS = (
    _FimMarkers("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    _FimMarkers("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    _FimMarkers("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    _FimMarkers("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    _FimMarkers("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    _FimMarkers("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    _FimMarkers("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>", suffix_first=True),  # Seed-Coder
    _FimMarkers("[PREFIX]", "[SUFFIX]", None, suffix_first=True),  # Codestral
)
_FILE_SEPARATORS = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")
_REPOSITORIES = ("<|repo_name|>", "<repo_name>")
_ENDS = ("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "▁<EOT>")

INFILL_MARKERS = (
    *(name for layout in _LAYOUTS for name in layout.markers),
    *_FILE_SEPARATORS,
    *_REPOSITORIES,
    *_ENDS,
)


class InfillPrompts:
    def __init__(self, vocabulary: Vocabulary, encoder: PromptEncoder, escaper: Escaper) -> None:
        self._vocabulary, self._encoder, self._escaper = vocabulary, encoder, escaper
        self._layout = next(
            (each for each in _LAYOUTS if vocabulary.controls.keys() >= {*each.markers}), None
        )
        self.supported = self._layout is not None

    def encode(self, infill: Infill) -> tuple["array[int]", list[int]]:
        """The prompt, and the lengths of it that the next keystrokes are likely to share."""
        layout = self._layout
        if layout is None:
            raise RequestError(
                "this model cannot fill in the middle: its vocabulary has no markers for a suffix"
            )
        # A SentencePiece tokenizer starts a text with a space, which models saw before a prefix alone.
        adds_space = self._vocabulary.strips_first_space
        suffix = self._encoder.exact(infill.suffix.encode()) if adds_space else self._text(infill.suffix)
        suffix = self._marker(layout.suffix) + suffix
        prefix = self._marker(layout.prefix) + self._text(infill.prefix)
        start = [*self._encoder.opening, *self._files(infill), *(suffix if layout.suffix_first else ())]
        line_ends = (at for at in reversed(range(len(prefix))) if b"\n" in self._vocabulary.bytes[prefix[at]])
        shared = {len(start), len(start) + next(line_ends, 0)}
        end = ([] if layout.suffix_first else suffix) + self._marker(layout.middle)
        return array("i", start + prefix + end), sorted(shared - {0})

    def _files(self, infill: Infill) -> list[int]:
        if not infill.files:
            return []
        separator = self._marker(*_FILE_SEPARATORS)
        if not separator:
            return self._text("".join(f"{file.text}\n\n" for file in infill.files))
        repository = self._marker(*_REPOSITORIES)
        tokens = repository + self._text("project\n") if repository else []
        for file in infill.files:
            tokens += separator + self._text(f"{file.name}\n{file.text}")
        return tokens + separator + self._text("current\n")  # the request does not name the edited file

    def _marker(self, *spellings: str | None) -> list[int]:
        controls = self._vocabulary.controls
        return [controls[name] for name in spellings if name and name in controls][:1]

    def _text(self, text: str) -> list[int]:
        return self._encoder.rendered(self._escaper.text(text)).tolist()
