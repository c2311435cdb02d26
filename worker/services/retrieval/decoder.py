"""A language model of mlx-lm's, as the backbone of an embedder or a reranker."""

import re
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ...model.hooks import loader
from ...model.hooks.caches import native_caches
from ...model.hooks.parts import plain_weight
from ...model.weights import Weights, renamed
from .backbone import PaddedBatch, Sliced
from .recipe import Config

_HEAD = r"^(lm_head|score)\."
_CHUNK = 512  # tokens of a long row that go through at once
_CACHE_STEP = 256  # mlx-lm's caches grow by this many tokens


def decoder_classes(config: Config) -> tuple[type[nn.Module], type]:
    """The architecture's classes, made to load a bare `Qwen3Model` too. Only a reranker keeps its head."""
    kind = config.get("model_type", "")
    if config.get("use_bidirectional_attention") or config.get("is_causal") is False:
        raise ValueError(f"a {kind} embedder with bidirectional attention is not supported")
    unsupported = ValueError(f"embedders of model type {kind!r} are not supported")
    try:
        architecture = loader.architecture(kind)
    except ImportError as error:
        raise unsupported from error

    class Network(architecture.Model):
        def sanitize(self, weights: Weights) -> Weights:
            if "model" not in self:
                raise unsupported
            heads = {name: weight for name, weight in weights.items() if re.match(_HEAD, name)}
            trunk = renamed(weights, {_HEAD: None, r"^(model\.)?": "model."})
            if hasattr(architecture.Model, "sanitize"):
                trunk = super().sanitize(trunk)
            self.pop("lm_head", None)
            if not config["labels"]:
                return trunk
            # Either head is a matrix with a row for each label or token.
            for name in heads.keys() & {"score.weight", "lm_head.weight"}:
                self[name.partition(".")[0]] = nn.Linear(config["hidden_size"], len(heads[name]), bias=False)
            return trunk | heads

    return Network, architecture.ModelArgs


class Decoder:
    def __init__(self, model: nn.Module, config: Config) -> None:
        self._model: Any = model
        self._config, self.width = config, config["hidden_size"]

    def hidden_states(self, batch: PaddedBatch, slice_tokens: int) -> Sliced:
        # Padding needs no mask: it is on the right, where no real token looks.
        tokens = batch.tokens.shape[1]
        chunk = min(_CHUNK, slice_tokens)
        if tokens <= chunk:
            return self._model.model(batch.tokens)
        cache = native_caches(self._model)
        chunks: list[mx.array] = []
        for start in range(0, tokens, chunk):
            if start and tokens > slice_tokens:
                yield
            chunks.append(self._model.model(batch.tokens[:, start : start + chunk], cache=cache))
            mx.eval(chunks[-1])
        return mx.concatenate(chunks, axis=1)

    @property
    def classifier(self) -> nn.Module | None:
        return self._model.get("score")

    def token_directions(self, tokens: list[int]) -> mx.array:
        """The rows of the language head for these tokens, which is all of it that a reranker needs."""
        return plain_weight(self._model.pop("lm_head", self._model.model.embed_tokens), mx.array(tokens))

    def row_bytes(self, tokens: int) -> int:
        config = self._config
        heads = config["num_attention_heads"]
        head_width = config.get("head_dim") or self.width // heads
        layer_cache = 2 * config.get("num_key_value_heads", heads) * head_width * (tokens + _CACHE_STEP)
        # Growing a cache copies it, and a few layers can be at that point together.
        cache = layer_cache * (config["num_hidden_layers"] + 4) if tokens > _CACHE_STEP else 0
        work = 8 * self.width + 8 * heads * head_width + 4 * config.get("intermediate_size", 4 * self.width)
        # Two layers' work can be in memory at once.
        chunk = 2 * min(tokens, _CHUNK) * (work + 2 * heads * tokens)
        return self._model.model.norm.weight.itemsize * (cache + chunk) + 16 * tokens * self.width
