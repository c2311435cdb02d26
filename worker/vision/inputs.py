"""What a pass over image tokens gives the language model, in place of their ids.

mlx-lm's models take embeddings. For 3-D positions and for features added to deeper layers they have no
argument, so for the length of such a pass some of their modules are wrapped. Other passes run as before.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from .spans import Spans, positions

_DEFAULT_SECTIONS = {"qwen3_5": (11, 11, 10), "qwen3_vl": (24, 20, 20)}


class ImagePass:
    """The image tokens among one pass's `[rows, width]`."""

    def __init__(
        self,
        config: dict[str, Any],
        rows: Sequence[tuple[Spans, int]],  # each row's images, and the length that it starts from
        width: int,
        features: Mapping[bytes, mx.array],
    ) -> None:
        self._config, self._rows, self._width = config, rows, width
        self._is_image = np.zeros((len(rows), width), bool)
        ahead, parts = np.zeros((len(rows), width), np.int32), []
        self._has_grid = False
        for row, (spans, start) in enumerate(rows):
            for span in spans:
                layout = span.picture.layout
                for low, high, first in span.overlaps(start, start + width):
                    self._is_image[row, low - start : high - start] = True
                    self._has_grid = bool(layout.grid_width)
                    parts.append(features[span.picture.digest][:, first : first + high - low])
                    if layout.two_way:
                        assert high == span.end, "a pass must not end inside a two-way span"
                        ahead[row, low - start : high - start] = np.arange(high - low)[::-1]
        self._features = mx.concatenate(parts, axis=1)
        self._places = tuple(map(mx.array, np.nonzero(self._is_image)))
        # How many later tokens each one also attends to. Gemma 4 looks ahead only in its windows.
        self.window_lookahead = mx.array(ahead[:, None, :, None]) if ahead.any() else None
        self.full_lookahead = self.window_lookahead if config["model_type"] == "gemma3" else None

    def ids(self, tokens: mx.array) -> mx.array:
        """Gemma 4's per-layer embeddings still read the ids, and expect padding where an image is."""
        return mx.where(
            mx.array(self._is_image), self._config["text_config"].get("pad_token_id") or 0, tokens
        )

    def embeddings(self, module: Any, tokens: mx.array) -> mx.array:
        embeddings = _decoder(module).embed_tokens(self.ids(tokens))
        features = self._features[0]
        if self._config["model_type"].startswith("gemma"):
            # mlx-lm scales all that it is given, and Gemma scales only text. Gemma 3's factor is rounded.
            rounding = mx.bfloat16 if self._config["model_type"] == "gemma3" else mx.float32
            features = features.astype(mx.float32) / mx.array(embeddings.shape[-1] ** 0.5, rounding)
        embeddings[self._places] = features.astype(embeddings.dtype)
        return embeddings

    @contextmanager
    def applied(self, module: Any, more_layers: Sequence[Any] = ()) -> Iterator[None]:
        """Inside, the model's layers and `more_layers` take the images' positions and deeper features."""
        layers = _decoder(module).layers
        plain = list(layers)
        attentions = [layer.self_attn for layer in (*plain, *more_layers) if "self_attn" in layer]
        ropes = [(attention, attention.rope) for attention in attentions if self._has_grid]
        try:
            if ropes:
                places = [positions(spans, start, start + self._width) for spans, start in self._rows]
                by_axis = mx.array(np.concatenate(places, axis=1))
                for attention, rope in ropes:
                    attention.rope = partial(_rotate_3d, rope, by_axis, self._sections())
            for index in range(len(self._features) - 1):
                layers[index] = partial(self._with_features, plain[index], index + 1)
            yield
        finally:
            layers[:] = plain
            for attention, rope in ropes:
                attention.rope = rope

    def _with_features(self, layer: Any, level: int, *arguments: Any, **options: Any) -> mx.array:
        hidden = layer(*arguments, **options)
        hidden[self._places] = hidden[self._places] + self._features[level].astype(hidden.dtype)
        return hidden

    def _sections(self) -> Sequence[int]:
        text = self._config["text_config"]
        declared = (text.get("rope_parameters") or text.get("rope_scaling") or {}).get("mrope_section")
        return declared or _DEFAULT_SECTIONS[self._config["model_type"].removesuffix("_moe")]


def _decoder(module: Any) -> Any:
    return getattr(module, "language_model", module).model


def _rotate_3d(rope: Any, places: mx.array, sections: Sequence[int], x: mx.array, offset: Any) -> mx.array:
    """Qwen's interleaved M-RoPE: frequencies take turns to follow time, the row and the column.

    Each token goes through the model's own rope as a row of its own, which keeps any scaling it has.
    """
    rows, heads, width, channels = x.shape
    alone = x.swapaxes(1, 2).reshape(rows * width, heads, 1, channels)
    frequency = np.arange(channels) % (rope.dims // 2)
    rotated = rope(alone, offset=places[0])
    for axis in (1, 2):
        follows = mx.array((frequency % 3 == axis) & (frequency < 3 * sections[axis]))
        rotated = mx.where(follows, rope(alone, offset=places[axis]), rotated)
    return rotated.reshape(rows, width, heads, channels).swapaxes(1, 2)
