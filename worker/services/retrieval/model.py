"""A checkpoint, loaded as a backbone and a head."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ....protocol.commands import Load
from ....protocol.model_config import ENCODER_TYPES
from ...model.device import use_fastest_dtype
from ...model.hooks.loader import load_model
from ...text.prompt.checkpoint import TextFiles, read_text_files
from .backbone import Backbone, PaddedBatch
from .decoder import Decoder, decoder_classes
from .encoder import Encoder
from .families import EncoderArgs
from .gemma import BidirectionalGemma, GemmaArgs
from .heads import Head, declared_step, normalize, relevance
from .inputs import Inputs, Row
from .pair_prompt import PairPrompt
from .recipe import Recipe

Outputs = NDArray[np.float32]
_UNDECLARED_CONTEXT = 512


class RetrievalModel:
    def __init__(self, load: Load) -> None:
        recipe, reranks = Recipe(Path(load.folder)), load.kind == "rerank"
        if reranks and (recipe.pooling or any(stage.kind != "LogitScore" for stage in recipe.stages)):
            raise ValueError("a reranker must be a model for sequence classification, or a language model")
        network = _load_network(recipe, reranks)
        use_fastest_dtype(network, load.dtype)
        is_ours = isinstance(network, Encoder | BidirectionalGemma)
        self.backbone: Backbone = network if is_ours else Decoder(network, recipe.config)
        files, vocabulary = (
            read_text_files(recipe.folder, load.trust_remote_code),
            recipe.config["vocab_size"],
        )
        self.head = (
            _score_head(self.backbone, recipe, files) if reranks else _vector_head(self.backbone, recipe)
        )
        self.inputs = self.pairs = Inputs(recipe, files.tokenizer, vocabulary)
        if reranks and not is_ours:
            self.pairs = PairPrompt(recipe, files, load.chat_template)
        positions = recipe.context or _UNDECLARED_CONTEXT
        self.max_length = min(positions, load.context or positions)
        mx.eval(network.parameters())
        # One pass now finds a broken checkpoint at load, and the size of its vectors.
        self.dimensions: int = self.run([Row(np.zeros(1, np.int32), np.zeros(1, np.int8))]).shape[1]
        self.weight_bytes = mx.get_active_memory()

    def run(self, rows: Sequence[Row]) -> Outputs:
        slices = self.run_sliced(rows, sum(len(row.tokens) for row in rows))
        return next(outputs for outputs in slices if outputs is not None)

    def run_sliced(self, rows: Sequence[Row], slice_tokens: int) -> Iterator[Outputs | None]:
        """Each `next` computes one slice of the pass, and the last gives the outputs."""
        batch = PaddedBatch(rows)
        hidden = yield from self.backbone.hidden_states(batch, slice_tokens)
        yield np.array(self.head(hidden, batch))


def _load_network(recipe: Recipe, reranks: bool) -> Any:
    config = recipe.config
    family = config.get("model_type")
    # Nomic BERT's checkpoints name code of their own, whose network the encoder also has.
    if "AutoModel" in config.get("auto_map", {}) and family != "nomic_bert":
        raise ValueError("this checkpoint's architecture is in PyTorch code of its own, which MLX cannot run")
    # transformers leaves the labels out of a config that has its default of two.
    labels = len(config.get("id2label", range(2))) if reranks else 0
    if labels > 2:
        raise ValueError(f"a reranker has one or two labels, and this model has {labels}")

    def classes(config: dict[str, Any]) -> tuple[Any, Any]:
        if family in ENCODER_TYPES:
            return Encoder, EncoderArgs
        if family == "gemma3_text" and config.get("use_bidirectional_attention") and not reranks:
            return BidirectionalGemma, GemmaArgs
        return decoder_classes(config)

    return load_model(recipe.folder, model_config={"labels": labels}, get_model_classes=classes)[0]


def _vector_head(backbone: Backbone, recipe: Recipe) -> Head:
    if isinstance(backbone, BidirectionalGemma) and backbone.dense:
        return Head(["mean"], [*backbone.dense, normalize])
    is_decoder = isinstance(backbone, Decoder)  # in which only the last token sees the whole text
    if recipe.pooling_is_missing and not is_decoder:
        raise ValueError(
            "modules.json names a Pooling module, but its config.json is missing: "
            "copy the 1_Pooling folder from the model that this one was converted from"
        )
    pooling = recipe.pooling or ["lasttoken" if is_decoder else "mean"]
    if isinstance(backbone, Encoder):
        backbone.first_token_only = pooling == ["cls"] and recipe.pool_prompt
    return Head(pooling, [declared_step(stage) for stage in recipe.stages if stage.kind != "Dropout"])


def _score_head(backbone: Backbone, recipe: Recipe, files: TextFiles) -> Head:
    if isinstance(backbone, Encoder):
        return Head([backbone.args.pooler_mode], [backbone.classify, relevance])
    assert isinstance(backbone, Decoder)
    if backbone.classifier:
        return Head(["lasttoken"], [backbone.classifier, relevance])
    directions = backbone.token_directions(_answer_tokens(recipe, files)).astype(mx.float32)
    return Head(["lasttoken"], [lambda hidden: hidden @ directions.T, relevance])


def _answer_tokens(recipe: Recipe, files: TextFiles) -> list[int]:
    """The token by which a language model says "irrelevant", if it has one, and then "relevant"."""
    if recipe.stages and (declared := recipe.stages[0].config):
        tokens = [declared.get("false_token_id"), declared["true_token_id"]]
    elif (
        recipe.stages and recipe.config.get("model_type") != "qwen3"
    ):  # its conversions often lack the folder
        raise ValueError("modules.json names a LogitScore module, but its config.json is missing")
    elif None in (tokens := [files.tokenizer.token_to_id(word) for word in ("no", "yes")]):
        raise ValueError('this reranker has no LogitScore module, and no tokens for "yes" and "no"')
    return [token for token in tokens if token is not None]
