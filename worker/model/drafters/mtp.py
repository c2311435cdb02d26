"""The multi-token-prediction head of Qwen3.5 and 3.6.

From the hidden state at token `t` and token `t + 1`, it predicts token `t + 2`.
"""

import dataclasses
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import qwen3_5
from mlx_lm.utils import infer_quant_config

from ....protocol.checkpoint import read_json
from ...cache.attention import FullAttention
from ...cache.batch import BatchCache, Stack
from ..network import Network
from ..taps import HiddenStates
from .drafter import Pick
from .head import Head, last_hidden_layer, remember_last

_SIDECARS = ("mtp.safetensors", "mtp/model.safetensors")
_EXPERTS = "layers.0.mlp.experts"
_STACKED_EXPERTS = "layers.0.mlp.switch_mlp"
_LEAST_WHOLE_NORM = 0.15

Weights = dict[str, mx.array]


class MtpHead(nn.Module):
    def __init__(self, args: qwen3_5.TextModelArgs) -> None:
        super().__init__()
        self.pre_fc_norm_embedding = nn.RMSNorm(args.hidden_size, args.rms_norm_eps)
        self.pre_fc_norm_hidden = nn.RMSNorm(args.hidden_size, args.rms_norm_eps)
        self.fc = nn.Linear(2 * args.hidden_size, args.hidden_size, bias=False)
        self.layers = [qwen3_5.DecoderLayer(dataclasses.replace(args, full_attention_interval=1), 0)]
        self.norm = nn.RMSNorm(args.hidden_size, args.rms_norm_eps)

    def __call__(self, embeddings: mx.array, hidden: mx.array, mask: Any, cache: Any) -> mx.array:
        pair = mx.concatenate([self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(hidden)], -1)
        return self.norm(self.layers[0](self.fc(pair), mask, cache))


class Mtp(Head):
    name = "mtp"

    def __init__(self, target: Network, module: MtpHead, files: list[Path]) -> None:
        attention = next(layer for layer in target.blueprint if isinstance(layer, FullAttention))
        super().__init__(target, [attention.blank(), last_hidden_layer(target)])
        self.module, self.files, self.decoder_layers = module, files, module.layers

    def weights_read(self) -> Any:
        return [self.module.parameters(), self.output_layer.parameters()]

    def observe(self, tokens: mx.array, hidden: HiddenStates, caches: list[Any]) -> None:
        attention, last_hidden = caches
        # The output is dropped, so only the keys and values are ever computed.
        self.module(self.embed(tokens), remember_last(last_hidden, hidden.final), None, attention)

    def draft(self, tokens: list[list[int]], depth: int, cache: BatchCache, pick: Pick) -> None:
        own = self.own_stack(cache)
        stack, drafts, hidden = (
            Stack(own.layers[:-1], own.lengths, own.shifts),
            mx.array(tokens),
            own.arrays()[-1],
        )
        for _ in range(depth):
            (attention,) = stack.open(1)
            slots, ends = mx.arange(max(stack.lengths) + 1), mx.array(stack.lengths)[:, None, None, None]
            # Slot 0 pairs the first token with no hidden state, which the head never saw in training.
            mask = (slots <= ends) & (slots >= mx.minimum(ends, 1))
            hidden = self.module(self.embed(drafts), hidden, mask, attention)
            stack.commit([1] * len(tokens))
            drafts = pick(self.logits(hidden))


def head_files(folder: Path, sidecar: Path | None) -> list[Path]:
    if sidecar:
        return sorted(sidecar.glob("*.safetensors")) if sidecar.is_dir() else [sidecar]
    return [
        *sorted(folder.glob("model*.safetensors")),
        *(folder / n for n in _SIDECARS if (folder / n).exists()),
    ]


def load_head(module: Any, folder: Path, sidecar: Path | None) -> MtpHead | None:
    """The head that the checkpoint or a sidecar holds, if any."""
    is_qwen = isinstance(module, qwen3_5.Model)
    weights = _gather(head_files(folder, sidecar)) if is_qwen else {}
    if not weights:
        if sidecar:
            raise ValueError(f"{sidecar} holds no MTP head for this model (only Qwen3.5 and 3.6 have one)")
        return None
    head = MtpHead(module.language_model.args)
    weights = _shift_norms(_stack_experts(weights))
    nn.quantize(
        head,
        class_predicate=lambda path, layer: (
            f"{path}.scales" in weights and infer_quant_config(path, layer, weights)
        ),
    )
    head.load_weights(list(weights.items()))
    head.set_dtype(module.model.norm.weight.dtype)
    head.eval()
    mx.eval(head.parameters())
    return head


def _gather(files: list[Path]) -> Weights:
    weights: Weights = {}
    for file in files:
        tensors: Any = mx.load(file)
        bare = "pre_fc_norm_hidden.weight" in tensors or _is_head_checkpoint(file.parent)
        weights |= {name.rpartition("mtp.")[2]: t for name, t in tensors.items() if bare or "mtp." in name}
    return weights


def _is_head_checkpoint(folder: Path) -> bool:
    return read_json(folder / "config.json").get("model_type") == "qwen3_5_mtp"


def _stack_experts(weights: Weights) -> Weights:
    if f"{_EXPERTS}.gate_up_proj" in weights:
        gate, up = mx.split(weights.pop(f"{_EXPERTS}.gate_up_proj"), 2, axis=-2)
        parts = {"gate": gate, "up": up, "down": weights.pop(f"{_EXPERTS}.down_proj")}
        return weights | {f"{_STACKED_EXPERTS}.{name}_proj.weight": part for name, part in parts.items()}
    for suffix in [
        name.removeprefix(f"{_EXPERTS}.0.") for name in weights if name.startswith(f"{_EXPERTS}.0.")
    ]:
        experts = []
        while (expert := weights.pop(f"{_EXPERTS}.{len(experts)}.{suffix}", None)) is not None:
            experts.append(expert)
        weights[f"{_STACKED_EXPERTS}.{suffix}"] = mx.stack(experts)
    return weights


def _shift_norms(weights: Weights) -> Weights:
    """Original checkpoints store each norm's weight minus one, and converted ones store it whole.

    Nothing in a file says which. The two norms before `fc` tell: in released heads their true weights
    average from 0.27 to 0.56, so stored minus one they are negative.
    """
    inputs = mx.concatenate([weights[f"pre_fc_norm_{name}.weight"] for name in ("embedding", "hidden")])
    if inputs.astype(mx.float32).mean() > _LEAST_WHOLE_NORM:
        return weights
    return {name: w + 1 if "norm" in name and w.ndim == 1 else w for name, w in weights.items()}
