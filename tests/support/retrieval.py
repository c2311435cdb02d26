"""Tiny embedders and rerankers with random weights, and BERT in plain NumPy to check them against."""

import json
import math
import string
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WIDTH, HEADS, LAYERS = 32, 4, 3
PIECES = ["<s>", "<pad>", "</s>", "<unk>", *string.ascii_letters]  # a token a letter; blanks are dropped
_SHAPE = {
    "vocab_size": len(PIECES),
    "hidden_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "intermediate_size": 2 * WIDTH,
    "pad_token_id": 1,
}


def write_json(path: Path, content) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def write_checkpoint(folder: Path, config: dict, shapes: dict, single: str, pair: str) -> Path:
    write_json(folder / "config.json", _SHAPE | config)
    write_json(
        folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<pad>"}
    )
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(PIECES)}, [], unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(single, pair, [("<s>", 0), ("</s>", 2)])
    tokenizer.enable_truncation(4)  # real checkpoints carry settings left from training
    tokenizer.enable_padding(length=64)
    tokenizer.save(str(folder / "tokenizer.json"))
    random_weights(folder, shapes)
    return folder


def random_weights(folder: Path, shapes: dict) -> None:
    chance = np.random.RandomState(0)  # unlike a Generator's, its stream is the same in every NumPy
    scales = [name for name, shape in shapes.items() if len(shape) == 1 and name.endswith("weight")]
    weights = {name: chance.normal(name in scales, 0.2, shape) for name, shape in shapes.items()}
    save_file({name: w.astype(np.float32) for name, w in weights.items()}, folder / "model.safetensors")


def encoder(folder: Path, family: str = "bert", labels: int = 0, positions: int = 64, **config) -> Path:
    """With `labels`, a cross-encoder."""
    bert = family == "bert"
    segments = 2 if bert else 1
    positions += 0 if bert else 2
    tables = {"word": len(PIECES), "position": positions, "token_type": segments}
    modules = {"embeddings.LayerNorm": (WIDTH,), "pooler.dense": (WIDTH, WIDTH)}
    for depth in range(LAYERS):
        layer = {
            f"attention.{n}": (WIDTH, WIDTH) for n in ("self.query", "self.key", "self.value", "output.dense")
        }
        layer |= {"attention.output.LayerNorm": (WIDTH,), "output.LayerNorm": (WIDTH,)}
        layer |= {"intermediate.dense": (2 * WIDTH, WIDTH), "output.dense": (WIDTH, 2 * WIDTH)}
        modules |= {f"encoder.layer.{depth}.{name}": shape for name, shape in layer.items()}
    prefix = "" if not labels else "bert." if bert else "roberta."
    modules = {prefix + name: shape for name, shape in modules.items()}
    if labels and bert:
        modules["classifier"] = (labels, WIDTH)
    elif labels:
        modules |= {"classifier.dense": (WIDTH, WIDTH), "classifier.out_proj": (labels, WIDTH)}
    shapes = {f"{prefix}embeddings.{name}_embeddings.weight": (size, WIDTH) for name, size in tables.items()}
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    architecture = ("Bert" if bert else "XLMRoberta") + ("ForSequenceClassification" if labels else "Model")
    config |= {"model_type": family, "architectures": [architecture]}
    config |= {"max_position_embeddings": positions, "type_vocab_size": segments}
    if labels:
        config["id2label"] = {str(label): f"LABEL_{label}" for label in range(labels)}
    pair = "<s> $A </s> $B:1 </s>:1" if bert else "<s> $A </s> </s> $B </s>"
    return write_checkpoint(folder, config, shapes, "<s> $A </s>", pair)


def decoder(folder: Path, positions: int = 2048, **config) -> Path:
    """Saved as Qwen3-Embedding is: no `model.` prefix, no head, and an end token after the text."""
    layer = {f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"}
    layer |= {"self_attn.q_norm": (WIDTH // HEADS,), "self_attn.k_norm": (WIDTH // HEADS,)}
    layer |= {"mlp.gate_proj": (2 * WIDTH, WIDTH), "mlp.up_proj": (2 * WIDTH, WIDTH)}
    layer |= {"mlp.down_proj": (WIDTH, 2 * WIDTH)}
    layer |= {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
    shapes = {
        f"layers.{depth}.{name}.weight": shape for depth in range(LAYERS) for name, shape in layer.items()
    }
    shapes |= {"embed_tokens.weight": (len(PIECES), WIDTH), "norm.weight": (WIDTH,)}
    config |= {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "tie_word_embeddings": False}
    config |= {"num_key_value_heads": HEADS, "head_dim": WIDTH // HEADS, "rms_norm_eps": 1e-6}
    config |= {"max_position_embeddings": positions, "rope_theta": 10000}
    write_checkpoint(folder, config, shapes, "$A </s>", "$A $B </s>")
    return declare(folder, Pooling={"pooling_mode_lasttoken": True}, Normalize=None)


def declare(folder: Path, **modules: dict | None) -> Path:
    """List the modules that follow the transformer, each with its config. `Dense_` is a second `Dense`."""
    entries = [{"name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, config) in enumerate(modules.items(), 1):
        kind = kind.rstrip("_")
        package = "cross_encoder.modules" if kind == "LogitScore" else "models"
        module = {
            "name": str(index),
            "path": f"{index}_{kind}",
            "type": f"sentence_transformers.{package}.{kind}",
        }
        entries.append(module)
        if config is not None:
            write_json(folder / f"{index}_{kind}" / "config.json", config)
    write_json(folder / "modules.json", entries)
    return folder


def letters(text: str) -> list[int]:
    return [PIECES.index(letter) for letter in text if letter != " "]


class PlainBert:
    """One row at a time, in float64, read straight from the checkpoint's names."""

    def __init__(self, folder: Path) -> None:
        self.bert = json.loads((folder / "config.json").read_text())["model_type"] == "bert"
        self.weights = {
            name.removeprefix("bert.").removeprefix("roberta."): weight.astype(np.float64)
            for name, weight in load_file(folder / "model.safetensors").items()
        }

    def hidden(self, tokens: list[int], segments: list[int] | int = 0) -> np.ndarray:
        positions = np.arange(len(tokens)) + (0 if self.bert else 2)
        rows = {"word": tokens, "position": positions, "token_type": segments}
        x = sum(self.weights[f"embeddings.{name}_embeddings.weight"][ids] for name, ids in rows.items())
        x = self._norm("embeddings.LayerNorm", x)
        for layer in (f"encoder.layer.{depth}" for depth in range(LAYERS)):
            q, k, v = (
                self._linear(f"{layer}.attention.self.{name}", x).reshape(len(x), HEADS, -1).swapaxes(0, 1)
                for name in ("query", "key", "value")
            )
            shares = np.exp(q @ k.swapaxes(1, 2) / math.sqrt(WIDTH / HEADS))
            mixed = (shares / shares.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(x.shape)
            x = x + self._linear(f"{layer}.attention.output.dense", mixed)
            x = self._norm(f"{layer}.attention.output.LayerNorm", x)
            up = self._linear(f"{layer}.intermediate.dense", x)
            up = up * (1 + np.vectorize(math.erf)(up / math.sqrt(2))) / 2
            x = self._norm(f"{layer}.output.LayerNorm", x + self._linear(f"{layer}.output.dense", up))
        return x

    def logits(self, query: str, document: str) -> np.ndarray:
        first, second = [0, *letters(query), 2], [*letters(document), 2]
        if self.bert:
            start = self.hidden(first + second, [0] * len(first) + [1] * len(second))[0]
            return self._linear("classifier", np.tanh(self._linear("pooler.dense", start)))
        start = self.hidden([*first, 2, *second])[0]
        return self._linear("classifier.out_proj", np.tanh(self._linear("classifier.dense", start)))

    def _linear(self, name: str, x: np.ndarray) -> np.ndarray:
        return x @ self.weights[f"{name}.weight"].T + self.weights[f"{name}.bias"]

    def _norm(self, name: str, x: np.ndarray) -> np.ndarray:
        x = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
        return x * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]
