"""The multi-token-prediction heads of Qwen3.5 and 3.6, GLM and DeepSeek.

Each is one more decoder layer of its model's own kind. From the hidden state at token `t` and token `t + 1`,
it predicts token `t + 2`. It goes deeper by reading its own output.
"""

import dataclasses
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..hooks.caches import bundled, translate
from ..hooks.guard import internal
from ..hooks.taps import HiddenStates
from ..kv.batch import BatchCache
from ..network import Network
from .drafter import Pick
from .head import Head, LastHidden, view
from .mtp_weights import read_head


class MtpModule(nn.Module):
    def __init__(self, text: Any) -> None:
        """`text` is the language model that it drafts for."""
        super().__init__()
        args = text.args
        self.pre_fc_norm_embedding = nn.RMSNorm(args.hidden_size, args.rms_norm_eps)
        self.pre_fc_norm_hidden = nn.RMSNorm(args.hidden_size, args.rms_norm_eps)
        self.fc = nn.Linear(2 * args.hidden_size, args.hidden_size, bias=False)
        layer = type(text.layers[-1])
        if hasattr(args, "full_attention_interval"):  # Qwen's head has full attention, whatever its place
            self.layers = [layer(dataclasses.replace(args, full_attention_interval=1), 0)]
        else:
            self.layers = [layer(args, args.num_hidden_layers)]
        self.norm = nn.RMSNorm(args.hidden_size, args.rms_norm_eps)

    def __call__(self, embeddings: mx.array, hidden: mx.array, mask: Any, caches: list[Any]) -> mx.array:
        pair = mx.concatenate([self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(hidden)], -1)
        cache = bundled(iter(caches), len(caches)) if caches[1:] else caches[0]
        return self.norm(self.layers[0](self.fc(pair), mask, cache))


class Mtp(Head):
    name = "mtp"

    def __init__(self, target: Network, files: list[Path], config: dict[str, Any]) -> None:
        """`config` is the model's."""
        super().__init__(target)
        weights = read_head(files, config, self.parts.text)
        self.fill(MtpModule(self.parts.text), weights, self.hidden_like.dtype)
        self.decoder_layers = self.module.layers
        # Its caches are not always like the model's, which a split may have cut. With an indexer it has two.
        native = [internal("models.cache:KVCache")() for _ in range(max((1, *target.bundles)))]
        self.module(self.hidden_like, self.hidden_like, None, native)
        self.layers = [*(translate(cache, self.kv_bits) for cache in native), LastHidden([self.hidden_like])]

    def observe(self, tokens: mx.array, hidden: HiddenStates, caches: list[Any]) -> None:
        *attention, last_hidden = caches
        # The output is dropped, so only the keys and values are ever computed.
        self.module(self.embed(tokens), last_hidden.remember(hidden.final), None, attention)

    def draft(self, tokens: list[list[int]], depth: int, cache: BatchCache, pick: Pick) -> None:
        *attention, last_hidden = self.own_layers(cache)
        stack, drafts, (hidden,) = view(attention, cache), mx.array(tokens), last_hidden.arrays()
        for _ in range(depth):
            slots, ends = mx.arange(max(stack.lengths) + 1), mx.array(stack.lengths)[:, None, None, None]
            # Slot 0 pairs the first token with no hidden state, which the head never saw in training.
            mask = (slots <= ends) & (slots >= mx.minimum(ends, 1))
            hidden = self.module(self.embed(drafts), hidden, mask, stack.open(1))
            stack.commit([1] * len(tokens))
            drafts = pick(self.logits(hidden))
