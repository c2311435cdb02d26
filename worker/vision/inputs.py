"""What a pass over image tokens gives the language model, in place of their ids.

mlx-lm's models have no argument for 3-D positions, or for features that are added to deeper layers. So for
the length of such a pass some of their modules are wrapped. Every other pass runs as in a text model.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from ..cache.layer import BidirectionalMask
from ..plan.spans import ImageSpan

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
            ahead = np.zeros((len(tokens), 1), np.int32)
            ahead[places, 0] = places[-1] - places
            self.bidirectional = BidirectionalMask(mx.array(ahead), only_windows=self._model_type != "gemma3")

    @contextmanager
    def applied(self, module: Any, shift: int, more_layers: Sequence[Any] = ()) -> Iterator[None]:
        """Inside, the model takes the image's features, and its layers and `more_layers` its positions."""
        decoder = getattr(module, "language_model", module).model
        layers = {index: layer for index, layer in enumerate(decoder.layers) if layer}  # a pipeline has gaps
        with ExitStack() as wrapped:

            def wrap(owner: Any, key: str | int, wrapper: Any) -> None:
                wrapped.callback(owner.__setitem__, key, owner[key])
                owner[key] = wrapper

            wrap(decoder, "embed_tokens", _Embedding(decoder.embed_tokens, self._with_features))
            for index in layers.keys() & range(len(self._features) - 1):
                wrap(decoder.layers, index, partial(self._with_deepstack, layers[index], index + 1))
            if self._span.layout.grid_width:
                places = mx.array(self._span.positions(self._start, self._start + len(self.tokens)) + shift)
                for attention in (
                    each.self_attn for each in (*layers.values(), *more_layers) if "self_attn" in each
                ):
                    wrap(attention, "rope", partial(_rotate_3d, attention.rope, places, self._sections()))
            yield

    def _with_features(self, embeddings: mx.array) -> mx.array:
        features = self._features[0]
        if self._model_type.startswith("gemma"):
            # mlx-lm scales all embeddings, and Gemma scales only text. Gemma 3's factor is rounded.
            rounding = mx.bfloat16 if self._model_type == "gemma3" else mx.float32
            features = features.astype(mx.float32) / mx.array(embeddings.shape[-1] ** 0.5, rounding)
        embeddings[0, self._places] = features.astype(embeddings.dtype)
        return embeddings

    def _with_deepstack(self, layer: Any, level: int, *arguments: Any, **options: Any) -> mx.array:
        hidden = layer(*arguments, **options)
        return hidden.at[0, self._places].add(self._features[level].astype(hidden.dtype))

    def _sections(self) -> Sequence[int]:
        rope = self._text.get("rope_parameters") or self._text.get("rope_scaling") or {}
        return rope.get("mrope_section") or _DEFAULT_SECTIONS[self._model_type.removesuffix("_moe")]


class _Embedding:
    """Stands in for the embedding table, which may also be the output layer."""

    def __init__(self, table: Any, change: Any) -> None:
        self._table, self._change = table, change

    def __getattr__(self, name: str) -> Any:
        return getattr(self._table, name)

    def __call__(self, tokens: mx.array) -> mx.array:
        return self._change(self._table(tokens))


def _rotate_3d(rope: Any, places: mx.array, sections: Sequence[int], x: mx.array, offset: Any) -> mx.array:
    """Qwen's interleaved M-RoPE: frequencies take turns to follow time, the row and the column.

    Each token goes through the model's own rope as a row of its own, which keeps any scaling that it has.
    """
    alone = x.swapaxes(0, 2)
    frequency = np.arange(x.shape[3]) % (rope.dims // 2)
    rotated = rope(alone, offset=places[0])
    for axis in (1, 2):
        follows = mx.array((frequency % 3 == axis) & (frequency < 3 * sections[axis]))
        rotated = mx.where(follows, rope(alone, offset=places[axis]), rotated)
    return rotated.swapaxes(0, 2)
