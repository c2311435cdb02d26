"""EmbeddingGemma: mlx-lm's Gemma 3 layers, in which a token sees both ways."""

from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ...model.hooks.loader import architecture
from ...model.weights import Weights, renamed
from .attention import visible
from .backbone import PaddedBatch, Sliced, through_layers
from .recipe import Config


class GemmaArgs:
    @classmethod
    def from_dict(cls, params: Config) -> Any:
        """mlx-lm reads only the older spellings of the layers' pattern and RoPE."""
        older: Config = {}
        if kinds := params.get("layer_types"):
            period = [*kinds, "full_attention"].index("full_attention") + 1
            if any((kind == "full_attention") != (at % period == 0) for at, kind in enumerate(kinds, 1)):
                raise ValueError("a Gemma embedder whose layer_types do not repeat is not supported")
            older["sliding_window_pattern"] = period
        if rope := params.get("rope_parameters"):
            older["rope_scaling"] = rope["full_attention"]
            older["rope_theta"] = rope["full_attention"]["rope_theta"]
            older["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        return architecture("gemma3_text").ModelArgs.from_dict(params | older)


class BidirectionalGemma(nn.Module):
    def __init__(self, args: Any) -> None:
        super().__init__()
        self.args, self.width = args, args.hidden_size
        self.model = architecture("gemma3_text").Gemma3Model(args)
        self.dense: list[nn.Module] = []

    def sanitize(self, weights: Weights) -> Weights:
        # MLX conversions move the projections that follow the pooling in here, out of their own folders.
        if "dense.0.weight" in weights:
            inner = weights["dense.0.weight"].shape[0]
            self.dense = [nn.Linear(self.width, inner, bias=False), nn.Linear(inner, self.width, bias=False)]
        weights = renamed(weights, {r"^(?!model\.|dense\.)": "model."})
        # The activations overflow float16.
        return {name: w.astype(mx.float32) if w.dtype == mx.float16 else w for name, w in weights.items()}

    def hidden_states(self, batch: PaddedBatch, slice_tokens: int) -> Sliced:
        tokens, lengths = range(batch.tokens.shape[1]), batch.uneven_lengths
        full = visible(tokens, tokens, lengths, None)
        local = visible(tokens, tokens, lengths, self.args.sliding_window // 2)
        layers = [
            partial(layer, mask=local if layer.self_attn.is_sliding else full) for layer in self.model.layers
        ]
        x = self.model.embed_tokens(batch.tokens) * self.width**0.5
        return self.model.norm((yield from through_layers(x, layers, slice_tokens)))

    def row_bytes(self, tokens: int) -> int:
        args = self.args
        work = 8 * self.width + 8 * args.num_attention_heads * args.head_dim + 5 * args.intermediate_size
        return 4 * tokens * (work + (3 * args.num_attention_heads + 3) * tokens)
