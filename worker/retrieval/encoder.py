"""BERT and RoBERTa, XLM-RoBERTa included: one network, with two ways to count positions."""

from dataclasses import dataclass
from typing import cast

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.base import BaseModelArgs

from .backbone import Batch, Sliced

_QUERY_BLOCK = 512  # attention scores are held for this many queries at a time
_ACTIVATIONS = {
    "gelu": nn.gelu,
    "gelu_new": nn.gelu_approx,
    "gelu_pytorch_tanh": nn.gelu_approx,
    "relu": nn.relu,
    "silu": nn.silu,
}
# From the names in a checkpoint to the names here, in order.
_RENAMES = (
    ("LayerNorm.gamma", "LayerNorm.weight"),
    ("LayerNorm.beta", "LayerNorm.bias"),
    ("embeddings.LayerNorm", "norm"),
    ("embeddings.word_embeddings", "words"),
    ("embeddings.position_embeddings", "places"),
    ("embeddings.token_type_embeddings", "segments"),
    ("encoder.layer.", "layers."),
    ("attention.self.", ""),
    ("attention.output.dense", "merge"),
    ("attention.output.LayerNorm", "attention_norm"),
    ("intermediate.dense", "up"),
    ("output.dense", "down"),
    ("output.LayerNorm", "output_norm"),
    ("classifier.dense", "pooler"),
    ("classifier.out_proj", "classifier"),
    ("pooler.dense", "pooler"),
)


@dataclass
class EncoderArgs(BaseModelArgs):
    model_type: str
    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    intermediate_size: int
    max_position_embeddings: int
    type_vocab_size: int = 2
    layer_norm_eps: float = 1e-12
    hidden_act: str = "gelu"
    pad_token_id: int = 1
    position_embedding_type: str = "absolute"
    labels: int = 0  # of the classifier; an embedder has none

    def __post_init__(self) -> None:
        if self.position_embedding_type != "absolute":
            raise ValueError(f"position_embedding_type {self.position_embedding_type!r} is not supported")
        if self.hidden_act not in _ACTIVATIONS:
            raise ValueError(f"hidden_act {self.hidden_act!r} is not supported")


class _Layer(nn.Module):
    def __init__(self, args: EncoderArgs) -> None:
        super().__init__()
        width = args.hidden_size
        self.heads = args.num_attention_heads
        self.activation = _ACTIVATIONS[args.hidden_act]
        self.query, self.key, self.value, self.merge = (nn.Linear(width, width) for _ in range(4))
        self.attention_norm = nn.LayerNorm(width, args.layer_norm_eps)
        self.up = nn.Linear(width, args.intermediate_size)
        self.down = nn.Linear(args.intermediate_size, width)
        self.output_norm = nn.LayerNorm(width, args.layer_norm_eps)

    def __call__(self, x: mx.array, mask: mx.array | None) -> mx.array:
        x = self.attention_norm(x + self.merge(self._attend(x, mask)))
        return self.output_norm(x + self.down(self.activation(self.up(x))))

    def _attend(self, x: mx.array, mask: mx.array | None) -> mx.array:
        rows, tokens, _ = x.shape
        queries, keys, values = (
            project(x).reshape(rows, tokens, self.heads, -1).swapaxes(1, 2)
            for project in (self.query, self.key, self.value)
        )
        scale = queries.shape[-1] ** -0.5
        blocks: list[mx.array] = []
        for start in range(0, tokens, _QUERY_BLOCK):
            mx.eval(blocks)  # frees the last block's scores
            block = queries[:, :, start : start + _QUERY_BLOCK]
            blocks.append(mx.fast.scaled_dot_product_attention(block, keys, values, scale=scale, mask=mask))
        return mx.concatenate(blocks, axis=2).swapaxes(1, 2).reshape(x.shape)


class Encoder(nn.Module):
    def __init__(self, args: EncoderArgs) -> None:
        super().__init__()
        self.args = args
        self.width, self.vocabulary = args.hidden_size, args.vocab_size
        # RoBERTa's first position comes after the id of its padding token.
        unused_positions = 0 if args.model_type == "bert" else args.pad_token_id + 1
        self.positions = args.max_position_embeddings - unused_positions
        self.words = nn.Embedding(args.vocab_size, self.width)
        self.places = nn.Embedding(args.max_position_embeddings, self.width)
        self.segments = nn.Embedding(args.type_vocab_size, self.width)
        self.norm = nn.LayerNorm(self.width, args.layer_norm_eps)
        self.layers = [_Layer(args) for _ in range(args.num_hidden_layers)]
        if args.labels:
            self.pooler = nn.Linear(self.width, self.width)
            self.classifier = nn.Linear(self.width, args.labels)

    def sanitize(self, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        """Rename a checkpoint's weights, and drop the heads that it was trained with."""
        renamed: dict[str, mx.array] = {}
        for name, weight in weights.items():
            name = name.removeprefix("bert.").removeprefix("roberta.")
            if name.startswith("pooler.") and "classifier.dense.weight" in weights:
                continue  # RoBERTa's classifier brings a pooler of its own
            for theirs, ours in _RENAMES:
                name = name.replace(theirs, ours)
            if name.partition(".")[0] in self:
                renamed[name] = weight
        return renamed

    def hidden_states(self, batch: Batch, slice_tokens: int) -> Sliced[mx.array]:
        segments = mx.minimum(batch.segments, self.args.type_vocab_size - 1)
        x = self.norm(self.words(batch.tokens) + self.segments(segments) + self.places(self._places(batch)))
        mask = mx.arange(x.shape[1]) < batch.lengths[:, None, None, None] if batch.padded else None
        layers_per_slice = max(1, len(self.layers) * slice_tokens // batch.tokens.size)
        for depth, layer in enumerate(self.layers):
            if depth and depth % layers_per_slice == 0:
                yield
            x = layer(x, mask)
            mx.eval(x)  # so that only one layer's work is in memory
        return x

    def classify(self, hidden: mx.array) -> mx.array:
        return self.classifier(mx.tanh(self.pooler(hidden[:, 0])))

    def row_bytes(self, tokens: int) -> int:
        scores = 3 * self.args.num_attention_heads * min(tokens, _QUERY_BLOCK)
        per_token = 12 * self.width + 3 * self.args.intermediate_size + scores
        return 4 * tokens * per_token

    def _places(self, batch: Batch) -> mx.array:
        if self.args.model_type == "bert":
            return mx.arange(batch.tokens.shape[1])
        counted = cast(mx.array, batch.tokens != self.args.pad_token_id).astype(mx.int32)
        return mx.cumsum(counted, axis=1) * counted + self.args.pad_token_id
