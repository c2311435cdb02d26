"""Gemma 4's assistant: a few small layers that attend to the keys and values of the model's last layers.

It reads the last token and the last hidden state, and writes no keys of its own. So every one of its drafts
is made at the same position.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ....protocol.checkpoint import read_json
from ....protocol.drafters import drafter_weights
from ..hooks.loader import architecture
from ..hooks.taps import HiddenStates
from ..kv.attention import FullAttention, QuantizedAttention
from ..kv.batch import BatchCache
from ..network import Network
from ..weights import read_weights, renamed
from .drafter import Pick
from .head import Head, LastHidden, view

_UNSCORED = -1e4  # not infinite, so that a grammar which allows no scored token still leaves a choice


class _Decoder(nn.Module):
    def __init__(self, args: Any) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(args.vocab_size, args.hidden_size)  # only as the output layer
        layer = architecture("gemma4_text").DecoderLayer
        self.layers = [layer(args, index) for index in range(args.num_hidden_layers)]
        self.norm = nn.RMSNorm(args.hidden_size, args.rms_norm_eps)


class _Clusters(nn.Module):
    """Scores only the tokens of the likeliest clusters. The smallest assistants have it."""

    def __init__(self, args: Any, count: int, chosen: int) -> None:
        super().__init__()
        self.centroids = nn.Linear(args.hidden_size, count, bias=False)
        self.token_ordering = mx.zeros((args.vocab_size,), mx.int32)
        self.count, self.chosen = count, chosen

    def __call__(self, hidden: mx.array, table: nn.Module) -> mx.array:
        best = mx.argpartition(-self.centroids(hidden), self.chosen - 1, axis=-1)[..., : self.chosen]
        tokens = self.token_ordering.reshape(self.count, -1)[best].flatten(-2)
        scores = (table(tokens) @ hidden[..., None])[..., 0]
        logits = mx.full((*hidden.shape[:2], self.token_ordering.size), _UNSCORED, scores.dtype)
        return mx.put_along_axis(logits, tokens, scores, axis=-1)


class AssistantModule(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        args = architecture("gemma4_text").ModelArgs.from_dict(config["text_config"])
        args = replace(args, num_kv_shared_layers=args.num_hidden_layers, hidden_size_per_layer_input=0)
        self.model = _Decoder(args)
        self.pre_projection = nn.Linear(2 * config["backbone_hidden_size"], args.hidden_size, bias=False)
        self.post_projection = nn.Linear(args.hidden_size, config["backbone_hidden_size"], bias=False)
        if not config.get("tie_word_embeddings", True):
            self.lm_head = nn.Linear(args.hidden_size, args.vocab_size, bias=False)
        if config.get("use_ordered_embeddings"):
            sizes = config.get("num_centroids", 2048), config.get("centroid_intermediate_top_k", 32)
            self.masked_embedding = _Clusters(args, *sizes)

    def logits(self, hidden: mx.array) -> mx.array:
        if "masked_embedding" in self:
            return self.masked_embedding(hidden, self.model.embed_tokens)
        return self.lm_head(hidden) if "lm_head" in self else self.model.embed_tokens.as_linear(hidden)


class _Borrowed:
    """One of the model's layers, as a cache that is only read."""

    def __init__(self, layer: FullAttention) -> None:
        self.keys_and_values = layer.keys_and_values()
        # A window has kept only the tokens that the next one will see.
        self.mask = layer.make_mask(1, window_size=layer.window and layer.window - 1)
        if isinstance(layer, QuantizedAttention):
            self.bits, self.group_size = layer.bits, layer.group_size

    def update_and_fetch(self, keys: Any, values: Any) -> tuple[Any, Any]:
        return keys, values


class Assistant(Head):
    name = "assistant"

    def __init__(self, target: Network, folder: Path) -> None:
        super().__init__(target)
        module = AssistantModule(read_json(folder / "config.json"))
        unused = {} if "lm_head" in module else {r"^lm_head\.": None}
        self.fill(module, renamed(read_weights(drafter_weights(folder)), unused), self.hidden_like.dtype)
        self.layers = [LastHidden([self.hidden_like])]
        # By type of layer, the last that has a cache.
        self._sources = {
            layer.layer_type: index for index, layer in enumerate(self.parts.layers) if layer.self_attn.has_kv
        }

    def weights_read(self) -> Any:
        return self.module.parameters()

    def observe(self, tokens: mx.array, hidden: HiddenStates, caches: list[Any]) -> None:
        caches[0].remember(hidden.final)

    def skip(self, cache: BatchCache) -> None:
        # Dropping the last hidden state lets a chunk skip the layers that write no keys, as most of E2B's do.
        (state,) = self.own_layers(cache)[0].arrays()
        self.own_layers(cache)[0].rewind([mx.zeros(state.shape, state.dtype)])

    def draft(self, tokens: list[list[int]], depth: int, cache: BatchCache, pick: Pick) -> None:
        module, drafts, (hidden,) = self.module, mx.array(tokens), self.own_layers(cache)[0].arrays()
        # Opened as for the last token's own pass, which gives its position and what it could see.
        layers = view([cache.stacks[0].layers[index] for index in self._sources.values()], cache, 1).open(1)
        shared, position = dict(zip(self._sources, map(_Borrowed, layers), strict=True)), layers[0].offset
        for _ in range(depth):
            states = module.pre_projection(mx.concatenate([self.embed(drafts), hidden], axis=-1))
            for layer in module.model.layers:
                source = shared[layer.layer_type]
                states, *_ = layer(states, source.mask, source, None, source.keys_and_values, position)
            states = module.model.norm(states)
            hidden, drafts = module.post_projection(states), pick(module.logits(states))
