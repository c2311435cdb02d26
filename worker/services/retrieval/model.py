"""A checkpoint, loaded as a backbone and a head."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ....protocol.checkpoint import shard_paths
from ....protocol.commands import Load
from ....protocol.model_config import ENCODER_TYPES
from ...model.device import use_fastest_dtype
from ...model.hooks.loader import load_model
from ...text.prompt.checkpoint import TextFiles, read_text_files
from .backbone import Backbone, PaddedBatch, Sliced
from .decoder import Decoder, decoder_classes
from .encoder import Encoder
from .families import EncoderArgs
from .gemma import BidirectionalGemma, GemmaArgs
from .heads import ScoreHead, VectorHead, declared_steps, normalize
from .inputs import Inputs, Row
from .pair_prompt import QWEN3_TEMPLATE, PairPrompt, shows_pairs
from .recipe import Recipe

Outputs = NDArray[np.float32]


class RetrievalModel:
    def __init__(self, recipe: Recipe, load: Load) -> None:
        reranks = load.kind == "rerank"
        if reranks and (recipe.pooling or any(stage.kind != "LogitScore" for stage in recipe.stages)):
            raise ValueError("a reranker must be a model for sequence classification, or a language model")
        network = _load_network(recipe, reranks)
        use_fastest_dtype(network, load.dtype)
        backbone = (
            network if isinstance(network, Encoder | BidirectionalGemma) else Decoder(network, recipe.config)
        )
        self.backbone: Backbone = backbone
        files = read_text_files(recipe.folder, load.trust_remote_code)
        self._head = _score_head(backbone, recipe, files) if reranks else _vector_head(backbone, recipe)
        self.inputs = Inputs(recipe, files.tokenizer, backbone.vocabulary)
        self.pair_prompt: PairPrompt | None = None
        if reranks and isinstance(backbone, Decoder):
            source = _pair_template(recipe, files, load.chat_template)
            self.pair_prompt = PairPrompt(source, files, backbone.vocabulary, recipe.template_variables)
        self.normalizes = self._head.normalizes
        mx.eval(network.parameters())
        # One pass now finds a broken checkpoint at load, and the size of its vectors.
        self.dimensions: int = self.run([Row(np.zeros(1, np.int32), np.zeros(1, np.int8))]).shape[1]
        self.weight_bytes = mx.get_active_memory()

    def run(self, rows: Sequence[Row]) -> Outputs:
        work = self.run_sliced(rows, sum(len(row.tokens) for row in rows))
        while (outputs := advance(work)) is None:
            pass
        return outputs

    def run_sliced(self, rows: Sequence[Row], slice_tokens: int) -> Sliced[Outputs]:
        batch = PaddedBatch.of(rows)
        hidden = yield from self.backbone.hidden_states(batch, slice_tokens)
        return np.array(self._head(hidden, batch))


def advance(work: Sliced[Outputs]) -> Outputs | None:
    """Computes one slice of the pass. Returns the outputs if that was the last."""
    try:
        return next(work)
    except StopIteration as finished:
        return finished.value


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

    network, _ = load_model(
        recipe.folder,
        shard_paths(recipe.folder),
        model_config={"labels": labels},
        get_model_classes=classes,
    )
    return network


def _vector_head(backbone: Backbone, recipe: Recipe) -> VectorHead:
    if isinstance(backbone, BidirectionalGemma) and backbone.dense:
        return VectorHead(("mean",), [*backbone.dense, normalize])
    if isinstance(backbone, Decoder):
        pooling = recipe.pooling or ("lasttoken",)  # in a decoder, only the last token sees the whole text
    elif recipe.pooling_is_missing:
        raise ValueError(
            "modules.json names a Pooling module, but its config.json is missing: "
            "copy the 1_Pooling folder from the model that this one was converted from"
        )
    else:
        pooling = recipe.pooling or ("mean",)
    if isinstance(backbone, Encoder):
        backbone.first_token_only = pooling == ("cls",) and recipe.pool_prompt
    return VectorHead(pooling, declared_steps(recipe.stages))


def _score_head(backbone: Backbone, recipe: Recipe, files: TextFiles) -> ScoreHead:
    if isinstance(backbone, Encoder):
        return ScoreHead("mean" if backbone.args.classifies_mean else "cls", backbone.classify)
    assert isinstance(backbone, Decoder)
    if backbone.classifier:
        return ScoreHead("lasttoken", backbone.classifier)
    directions = backbone.token_directions(_answer_tokens(recipe, files)).astype(mx.float32)
    return ScoreHead("lasttoken", lambda hidden: hidden @ directions.T)


def _answer_tokens(recipe: Recipe, files: TextFiles) -> list[int]:
    """The token by which a language model says "irrelevant", if it has one, and then "relevant"."""
    if not recipe.stages:
        tokens = [files.tokenizer.token_to_id(word) for word in ("no", "yes")]
        if None in tokens:
            raise ValueError('this reranker has no LogitScore module, and no tokens for "yes" and "no"')
    elif declared := recipe.stages[0].config:
        tokens = [declared.get("false_token_id"), declared["true_token_id"]]
    elif recipe.config.get("model_type") == "qwen3":
        return _answer_tokens(replace(recipe, stages=()), files)  # converters leave the folder behind
    else:
        raise ValueError("modules.json names a LogitScore module, but its config.json is missing")
    return [token for token in tokens if token is not None]


def _pair_template(recipe: Recipe, files: TextFiles, configured: str | None) -> str:
    source = configured or files.templates.get("default", "")
    if shows_pairs(source, files):
        return source
    is_plain_qwen3 = recipe.config.get("architectures") == ["Qwen3ForCausalLM"] and not recipe.stages
    if is_plain_qwen3 and not configured:
        return QWEN3_TEMPLATE
    raise ValueError(
        "this reranker needs a template that renders messages with the roles `query` and `document`: "
        "set chat_template in its config table"
    )
