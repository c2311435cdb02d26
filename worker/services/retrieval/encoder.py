"""One network for BERT, RoBERTa, MPNet, Nomic BERT and ModernBERT."""

import math
from functools import partial
from typing import cast

import mlx.core as mx
import mlx.nn as nn

from ...model.activations import ACTIVATIONS
from ...model.weights import Weights
from .attention import QUERY_BLOCK, Bias, attend
from .backbone import PaddedBatch, Sliced, through_layers
from .families import EncoderArgs, LayerArgs, encoder_weights

_FARTHEST_BUCKET = 128  # MPNet tells no greater distances apart


def _norm(args: EncoderArgs) -> nn.LayerNorm:
    return nn.LayerNorm(args.hidden_size, args.layer_norm_eps, bias=args.norm_bias)


class _EncoderBlock(nn.Module):
    def __init__(self, args: EncoderArgs, own: LayerArgs, first: bool) -> None:
        super().__init__()
        self.args, self.own = args, own
        width = args.hidden_size
        self.query, self.key, self.value, self.merge = (
            nn.Linear(width, width, args.attention_bias) for _ in range(4)
        )
        self.attention_norm = nn.Identity() if args.pre_norm and first else _norm(args)
        self.up = nn.Linear(width, args.intermediate_size, args.mlp_bias)
        if args.gated:
            self.gate = nn.Linear(width, args.intermediate_size, args.mlp_bias)
        self.down = nn.Linear(args.intermediate_size, width, args.mlp_bias)
        self.mlp_norm = _norm(args)

    def __call__(self, x: mx.array, lengths: mx.array | None, bias: Bias | None, wanted: slice) -> mx.array:
        """The new states of the `wanted` tokens."""
        if self.args.pre_norm:
            x = x[:, wanted] + self._attend(self.attention_norm(x), lengths, bias, wanted)
            return x + self._mlp(self.mlp_norm(x))
        x = self.attention_norm(x[:, wanted] + self._attend(x, lengths, bias, wanted))
        return self.mlp_norm(x + self._mlp(x))

    def _attend(self, x: mx.array, lengths: mx.array | None, bias: Bias | None, wanted: slice) -> mx.array:
        queries, keys, values = (
            mx.unflatten(projected, -1, (self.args.num_attention_heads, -1)).swapaxes(1, 2)
            for projected in (self.query(x[:, wanted]), self.key(x), self.value(x))
        )
        if base := self.own.rope_base:
            rope = nn.RoPE(queries.shape[-1], base=base)
            queries, keys = rope(queries), rope(keys)
        mixed = attend(queries, keys, values, lengths, self.own.reach, bias)
        return self.merge(mixed.swapaxes(1, 2).flatten(2))

    def _mlp(self, x: mx.array) -> mx.array:
        activation = ACTIVATIONS[self.args.hidden_act]
        return self.down(activation(self.gate(x)) * self.up(x) if self.args.gated else activation(self.up(x)))


class Encoder(nn.Module):
    def __init__(self, args: EncoderArgs) -> None:
        super().__init__()
        self.args = args
        # Where nothing reads the other tokens, the last layer need not compute them.
        self.first_token_only = bool(args.labels) and args.pooler_mode == "cls"
        self.words = nn.Embedding(args.vocab_size, args.hidden_size)
        if args.max_position_embeddings:
            self.places = nn.Embedding(args.max_position_embeddings, args.hidden_size)
        if args.type_vocab_size:
            self.segments = nn.Embedding(args.type_vocab_size, args.hidden_size)
        if args.distance_buckets:
            self.distances = nn.Embedding(args.distance_buckets, args.num_attention_heads)
        self.norm = _norm(args)
        self.layers = [_EncoderBlock(args, own, depth == 0) for depth, own in enumerate(args.layers)]
        if args.pre_norm:
            self.final_norm = _norm(args)
        if args.labels:
            self.pooler = nn.Linear(args.hidden_size, args.hidden_size, args.classifier_bias)
            if args.pooler_activation:
                self.pooler_norm = _norm(args)
            self.classifier = nn.Linear(args.hidden_size, args.labels)

    def sanitize(self, weights: Weights) -> Weights:
        """Rename a checkpoint's weights, and drop the heads that it was trained with."""
        ours = encoder_weights(weights)
        return {name: weight for name, weight in ours.items() if name.partition(".")[0] in self}

    def hidden_states(self, batch: PaddedBatch, slice_tokens: int) -> Sliced:
        args, x = self.args, self.words(batch.tokens)
        if args.type_vocab_size:
            x += self.segments(mx.minimum(batch.segments, args.type_vocab_size - 1))
        if args.max_position_embeddings:
            x += self.places(self._places(batch))
        bias = self._distance_bias(x.shape[1]) if args.distance_buckets else None
        wanted = [slice(None)] * (len(self.layers) - 1) + [slice(1 if self.first_token_only else None)]
        layers = [
            partial(layer, lengths=batch.uneven_lengths, bias=bias, wanted=tokens)
            for layer, tokens in zip(self.layers, wanted, strict=True)
        ]
        x = yield from through_layers(self.norm(x), layers, slice_tokens)
        return self.final_norm(x) if args.pre_norm else x

    def classify(self, pooled: mx.array) -> mx.array:
        pooled = self.pooler(pooled)
        if activation := self.args.pooler_activation:
            return self.classifier(self.pooler_norm(ACTIVATIONS[activation](pooled)))
        return self.classifier(mx.tanh(pooled))

    def row_bytes(self, tokens: int) -> int:
        args = self.args
        scores = (5 if args.distance_buckets else 3) * args.num_attention_heads * min(tokens, QUERY_BLOCK)
        return (
            4 * tokens * (12 * args.hidden_size + (5 if args.gated else 4) * args.intermediate_size + scores)
        )

    def _places(self, batch: PaddedBatch) -> mx.array:
        if not self.args.first_position:
            return mx.arange(batch.tokens.shape[1])
        padding = self.args.first_position - 1  # the id of the padding token, and also its position
        counted = cast(mx.array, batch.tokens != padding).astype(mx.int32)
        return mx.cumsum(counted, axis=1) * counted + padding

    def _distance_bias(self, tokens: int) -> Bias:
        buckets = [_bucket(distance, self.args.distance_buckets) for distance in range(-tokens, tokens)]
        table = self.distances(mx.array(buckets))
        return lambda distances: table[distances + tokens].transpose(2, 0, 1)


def _bucket(distance: int, buckets: int) -> int:
    """As in T5: half of the buckets for each direction, of which half are exact and half logarithmic."""
    size, side, exact = abs(distance), buckets // 2, buckets // 4
    if size > exact:
        spread = math.log2(size / exact) / math.log2(_FARTHEST_BUCKET / exact)
        size = min(side - 1, exact + int(spread * (side - exact)))
    return size + side * (distance > 0)
