"""What a pass over image tokens gives the language model, in place of their ids."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from ...plan.spans import ImageSpan
from ..hooks.images import injected
from ..hooks.parts import ModelParts
from ..kv.layer import BidirectionalMask

_DEFAULT_SECTIONS = {"qwen3_5": (11, 11, 10), "qwen3_vl": (24, 20, 20)}


class ImagePass:
    """One row's tokens from `start` on, some of which belong to an image."""

    def __init__(
        self, config: dict[str, Any], span: ImageSpan, features: mx.array, start: int, tokens: list[int]
    ) -> None:
        self._model_type, self._text = config["model_type"], config["text_config"]
        self._span, self._start = span, start
        runs = list(span.overlaps(start, start + len(tokens)))
        places = np.concatenate([np.arange(low - start, high - start) for low, high, _ in runs])
        self._places = mx.array(places)
        self._features = features  # of these tokens alone

        # Gemma 4's per-layer embeddings still read the ids, and expect padding where an image is.
        ids = np.array(tokens)
        ids[places] = self._text.get("pad_token_id") or 0
        self.tokens: list[int] = ids.tolist()

        self.bidirectional = None
        if span.layout.two_way:
            assert start + len(tokens) >= span.end, "a pass must not end inside a two-way span"
            later = np.zeros((len(tokens), 1), np.int32)
            later[places, 0] = places[-1] - places
            self.bidirectional = BidirectionalMask(mx.array(later), only_windows=self._model_type != "gemma3")

    def applied(
        self, parts: ModelParts, shift: int, more_layers: Sequence[Any]
    ) -> AbstractContextManager[None]:
        """Inside, the model takes the image's features, and its layers and `more_layers` its positions."""
        deepstack = [partial(self._with_deepstack, level) for level in range(1, len(self._features))]
        rotate = None
        if self._span.layout.grid_width:
            places = mx.array(self._span.positions(self._start, self._start + len(self.tokens)) + shift)
            rotate = partial(_rotate_3d, places, self._sections())
        return injected(parts, self._with_features, deepstack, rotate, more_layers)

    def _with_features(self, embeddings: mx.array) -> mx.array:
        features = self._features[0]
        if self._model_type.startswith("gemma"):
            # mlx-lm scales all embeddings, and Gemma scales only text. Gemma 3's factor is rounded.
            rounding = mx.bfloat16 if self._model_type == "gemma3" else mx.float32
            features = features.astype(mx.float32) / mx.array(embeddings.shape[-1] ** 0.5, rounding)
        embeddings[0, self._places] = features.astype(embeddings.dtype)
        return embeddings

    def _with_deepstack(self, level: int, hidden: mx.array) -> mx.array:
        return hidden.at[0, self._places].add(self._features[level].astype(hidden.dtype))

    def _sections(self) -> Sequence[int]:
        rope = self._text.get("rope_parameters") or self._text.get("rope_scaling") or {}
        return rope.get("mrope_section") or _DEFAULT_SECTIONS[self._model_type.removesuffix("_moe")]


def _rotate_3d(
    places: mx.array, sections: Sequence[int], x: mx.array, rope: Callable[..., mx.array], dims: int
) -> mx.array:
    """Qwen's interleaved M-RoPE: the frequencies alternate between time, the row and the column.

    Each token goes through the model's own rope as a row of its own, which keeps any scaling that it has.
    """
    alone = x.swapaxes(0, 2)
    frequency = np.arange(x.shape[3]) % (dims // 2)
    rotated = rope(alone, offset=places[0])
    for axis in (1, 2):
        follows = mx.array((frequency % 3 == axis) & (frequency < 3 * sections[axis]))
        rotated = mx.where(follows, rope(alone, offset=places[axis]), rotated)
    return rotated.swapaxes(0, 2)
