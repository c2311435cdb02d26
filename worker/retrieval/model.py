"""A checkpoint, loaded as a backbone and a head."""

from collections.abc import Callable, Sequence
from typing import cast

import mlx.core as mx
import numpy as np
from mlx_lm.utils import load_model
from numpy.typing import NDArray

from ...protocol.checkpoint import ENCODER_TYPES
from ...protocol.commands import ModelKind
from ..device import use_fastest_dtype
from .backbone import Backbone, Batch, Sliced
from .decoder import Decoder, headless_classes
from .encoder import Encoder, EncoderArgs
from .heads import ScoreHead, VectorHead
from .inputs import Row
from .recipe import Recipe

Outputs = NDArray[np.float32]


class RetrievalModel:
    def __init__(self, recipe: Recipe, kind: ModelKind) -> None:
        config = recipe.config
        if "AutoModel" in config.get("auto_map", {}):
            raise ValueError(
                "this checkpoint's architecture is in PyTorch code of its own, which MLX cannot run"
            )
        is_encoder = config.get("model_type") in ENCODER_TYPES
        if kind == "rerank" and (not is_encoder or recipe.pooling or recipe.stages):
            raise ValueError("a reranker must be a BERT or RoBERTa model for sequence classification")
        # transformers leaves the labels out of a config that has its default of two.
        labels = len(config.get("id2label", range(2))) if kind == "rerank" else 0
        network, _ = load_model(
            recipe.folder,
            lazy=True,
            model_config={"labels": labels},
            get_model_classes=(lambda config: (Encoder, EncoderArgs)) if is_encoder else headless_classes,
        )
        use_fastest_dtype(network)
        mx.eval(network.parameters())
        self.backbone: Backbone = cast(Encoder, network) if is_encoder else Decoder(network, config)
        self._head: Callable[[mx.array, Batch], mx.array]
        if kind == "rerank":
            self._head = ScoreHead(cast(Encoder, network), recipe.score_activation)
        else:
            self._head = VectorHead(_pooling(recipe, is_encoder), recipe.stages)
        self.normalizes = bool(recipe.stages) and recipe.stages[-1].kind == "Normalize"
        # One pass now finds a broken checkpoint at load, and the size of its vectors.
        self.dimensions: int = self.run([Row(np.zeros(1, np.int32), np.zeros(1, np.int8))]).shape[1]
        self.weight_bytes = mx.get_active_memory()

    def run(self, rows: Sequence[Row]) -> Outputs:
        work = self.run_sliced(rows, sum(len(row.tokens) for row in rows))
        while (outputs := advance(work)) is None:
            pass
        return outputs

    def run_sliced(self, rows: Sequence[Row], slice_tokens: int) -> Sliced[Outputs]:
        batch = Batch.of(rows)
        hidden = yield from self.backbone.hidden_states(batch, slice_tokens)
        return np.array(self._head(hidden, batch))


def advance(work: Sliced[Outputs]) -> Outputs | None:
    """Do one slice. The outputs, if it was the last."""
    try:
        return next(work)
    except StopIteration as finished:
        return finished.value


def _pooling(recipe: Recipe, is_encoder: bool) -> tuple[str, ...]:
    if recipe.pooling:
        return recipe.pooling
    if not is_encoder:
        return ("lasttoken",)  # the only one that has seen the whole text
    if recipe.pooling_is_missing:
        raise ValueError(
            "modules.json names a Pooling module, but its config.json is missing: "
            "copy the 1_Pooling folder from the model that this one was converted from"
        )
    return ("mean",)
