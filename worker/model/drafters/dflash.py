"""DFlash: a few Qwen3 layers that fill in a block of masked tokens, all in one pass.

Its keys and values for the context come from the outputs of several of the model's layers, and not from its
own. So keeping up with the model takes only projections. DFlash2 adds the parts in `dflash2.py`.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ....protocol.checkpoint import read_json
from ....protocol.drafters import drafter_weights, is_dflash2
from ...plan.footprint import NARROW_WIDTH, Footprint
from ..hooks.loader import architecture
from ..hooks.taps import HiddenStates
from ..kv.attention import FullAttention, QuantizedAttention, SlidingAttention
from ..kv.batch import BatchCache
from ..measure import score_bytes
from ..network import Network
from ..weights import read_weights, renamed
from .dflash2 import BlockConvolution, CandidateSelector
from .drafter import Pick
from .head import Head, view

# DFlash2's codebooks are published as bare tensors, and loaded as embeddings.
_NAMES = {r"^model\.": "", r"_codebook$": "_codebook.weight"}


class DFlashModule(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        theta = rope.get("rope_theta") or config["rope_theta"]
        fields = {"tie_word_embeddings": False, "rope_theta": theta, "rope_scaling": rope or None}
        qwen3 = architecture("qwen3")
        self.args = args = qwen3.ModelArgs.from_dict(config | fields)
        self.fc = nn.Linear(len(config["target_layer_ids"]) * args.hidden_size, args.hidden_size, bias=False)
        self.hidden_norm = nn.RMSNorm(args.hidden_size, args.rms_norm_eps)
        self.layers = [qwen3.TransformerBlock(args) for _ in range(args.num_hidden_layers)]
        self.norm = nn.RMSNorm(args.hidden_size, args.rms_norm_eps)
        if config.get("attention_bias"):  # gpt-oss's drafters have it, and mlx-lm's Qwen3 ignores the key
            for layer in self.layers:
                for name in ("q_proj", "k_proj", "v_proj", "o_proj"):
                    layer.self_attn[name].bias = mx.zeros(layer.self_attn[name].weight.shape[0])
        if is_dflash2(config):
            self.candidate_selector = CandidateSelector(config)
            for layer in self.layers:
                layer.attention_conv, layer.mlp_conv = BlockConvolution(config), BlockConvolution(config)
        for index in config.get("no_rope_layers") or ():
            self.layers[index].self_attn.rope = lambda states, offset=0: states


def _run_layer(layer: Any, states: mx.array, mask: mx.array | None, cache: Any) -> mx.array:
    if "attention_conv" not in layer:
        return layer(states, mask, cache)
    attend = partial(layer.self_attn, mask=mask, cache=cache)
    states = states + layer.attention_conv(attend, layer.input_layernorm(states))
    return states + layer.mlp_conv(layer.mlp, layer.post_attention_layernorm(states))


class DFlash(Head):
    name = "dflash"
    block = True

    def __init__(self, target: Network, folder: Path) -> None:
        super().__init__(target)
        config = read_json(folder / "config.json")
        config |= config["dflash_config"]
        # The activations of published drafters overflow float16.
        self._dtype = mx.bfloat16 if self.hidden_like.dtype == mx.float16 else self.hidden_like.dtype
        self.fill(DFlashModule(config), renamed(read_weights(drafter_weights(folder)), _NAMES), self._dtype)
        self.taps = config["target_layer_ids"]
        if (deepest := max(self.taps)) >= len(self.parts.layers):
            raise ValueError(f"it reads layer {deepest}, which the model does not have")
        if self.parts.layers[first := min(self.taps)] is None:
            raise ValueError(f"it reads layer {first}, which this pipeline runs on another Mac")
        self.max_depth = min(self.max_depth, config["block_size"] - 1)
        self._mask_token, self._softcap = config["mask_token_id"], config.get("final_logit_softcapping")
        self._input_scale = config.get("input_embedding_scale", 1)
        self._output_scale = config.get("output_multiplier", 1)
        types = config.get("layer_types") or [""] * len(self.module.layers)
        self._windows = [config["sliding_window"] if each == "sliding_attention" else None for each in types]
        # Unless the config says otherwise, a block of the first DFlash is causal in layers with a window.
        causal = config.get("causal", config.get("is_causal", False if is_dflash2(config) else None))
        self._causal = [bool(window) if causal is None else causal for window in self._windows]
        self.layers = [self._cache_layer(window) for window in self._windows]

    def _cache_layer(self, window: int | None) -> FullAttention:
        args = self.module.args
        like = [mx.zeros((1, args.num_key_value_heads, 1, args.head_dim), self._dtype)] * 2
        # A window's cache resumes only at snapshots, which a model of full attention must not come to need.
        if window and not all(
            isinstance(each, FullAttention) and not each.window for each in self.model_layers
        ):
            return SlidingAttention(like, window)
        return QuantizedAttention(like, self.kv_bits) if self.kv_bits else FullAttention(like)

    def footprint_with(self, model: Footprint) -> Footprint:
        layer: Any = self.layers[-1]
        scores = score_bytes(layer, self.module.args.num_attention_heads, NARROW_WIDTH)
        return replace(
            super().footprint_with(model), narrow_score_bytes=max(scores, model.narrow_score_bytes)
        )

    def observe(self, tokens: mx.array, hidden: HiddenStates, caches: list[Any]) -> None:
        features = mx.concatenate([hidden.after_layer[index] for index in self.taps], axis=-1)
        context = self.module.hidden_norm(self.module.fc(features.astype(self._dtype)))
        for layer, cache in zip(self.module.layers, caches, strict=True):
            # The output is dropped, so only the keys and values are ever computed.
            layer.self_attn(context, None, cache)

    def draft(self, tokens: list[list[int]], depth: int, cache: BatchCache, pick: Pick) -> None:
        block = mx.array([row + [self._mask_token] * depth for row in tokens])
        states = self.embed(block).astype(self._dtype) * self._input_scale
        # The block's keys lie past each row's end, where the model's next pass writes over them.
        caches = view(self.own_layers(cache), cache).open(1 + depth)
        for layer, each, window, causal in zip(
            self.module.layers, caches, self._windows, self._causal, strict=True
        ):
            mask = each.make_mask(1 + depth, window_size=window)
            if not causal:  # every token sees all that any token of the block does
                mask = None if isinstance(mask, str) else mask | mask.any(axis=-2, keepdims=True)
            states = _run_layer(layer, states, mask, each)
        hidden = self.module.norm(states[:, 1:])
        logits = self.logits(hidden.astype(self.hidden_like.dtype)) * self._output_scale
        logits = mx.tanh(logits / self._softcap) * self._softcap if self._softcap else logits
        if "candidate_selector" in self.module:
            self.module.candidate_selector(hidden, logits, block[:, :1], pick)
        else:
            pick(logits)
