"""From the hidden states of a row to its one vector or score, as the checkpoint declares."""

from collections.abc import Callable

import mlx.core as mx

from ...model.activations import ACTIVATIONS
from ...model.weights import Weights, read_weights
from .backbone import PaddedBatch
from .recipe import Stage, class_name

Step = Callable[[mx.array], mx.array]
Pool = Callable[[mx.array, mx.array], mx.array]  # hidden states, and which of them count: [rows, tokens, 1]


def _ranks(counted: mx.array) -> mx.array:
    return counted * mx.arange(1, counted.shape[1] + 1)[:, None]


def _at(hidden: mx.array, weights: mx.array) -> mx.array:
    return mx.take_along_axis(hidden, weights.argmax(axis=1, keepdims=True), axis=1)[:, 0]


def _sum(hidden: mx.array, weights: mx.array) -> mx.array:
    return (weights.astype(hidden.dtype).swapaxes(1, 2) @ hidden)[:, 0]


def _mean(hidden: mx.array, weights: mx.array) -> mx.array:
    return _sum(hidden, weights) / weights.sum(axis=1)


_POOLS: dict[str, Pool] = {
    "cls": _at,
    "lasttoken": lambda hidden, counted: _at(hidden, _ranks(counted)),
    "max": lambda hidden, counted: mx.where(counted, hidden, -mx.inf).max(axis=1),
    "mean": _mean,
    "weightedmean": lambda hidden, counted: _mean(hidden, _ranks(counted)),
    "mean_sqrt_len_tokens": lambda hidden, counted: _sum(hidden, counted) / mx.sqrt(counted.sum(axis=1)),
}


class Head:
    """Pools each row's hidden states in one or more ways, and takes the result through some steps."""

    def __init__(self, pooling: list[str], steps: list[Step]) -> None:
        if unknown := set(pooling) - set(_POOLS):
            raise ValueError(f"pooling mode {unknown.pop()!r} is not supported")
        self._pooling, self._steps = pooling, steps
        self.normalizes = bool(steps) and steps[-1] is normalize

    def __call__(self, hidden: mx.array, batch: PaddedBatch) -> mx.array:
        places, hidden = mx.arange(hidden.shape[1])[:, None], hidden.astype(mx.float32)
        counted = (places >= batch.unpooled[:, None, None]) & (places < batch.lengths[:, None, None])
        vectors = mx.concatenate([_POOLS[mode](hidden, counted) for mode in self._pooling], axis=-1)
        for step in self._steps:
            vectors = step(vectors)
        return vectors.astype(mx.float32)


def relevance(logits: mx.array) -> mx.array:
    """One logit for each row. Two labels are irrelevant and relevant."""
    return logits[:, 1:] - logits[:, :1] if logits.shape[1] == 2 else logits


def normalize(x: mx.array) -> mx.array:
    return x / mx.maximum(mx.linalg.norm(x, axis=-1, keepdims=True), 1e-12)


def declared_step(stage: Stage) -> Step:
    if (reads := stage.config.get("module_input_name", "sentence_embedding")) != "sentence_embedding":
        raise ValueError(f"a {stage.kind} module that reads {reads} is not supported")
    match stage.kind:
        case "Normalize":
            return normalize
        case "LayerNorm":
            weights = _weights(stage)
            return lambda x: mx.fast.layer_norm(x, weights["norm.weight"], weights["norm.bias"], 1e-5)
        case "Dense":
            return _dense(stage)
    raise ValueError(f"modules.json names a {stage.kind} module, which is not supported")


def _dense(stage: Stage) -> Step:
    weights, path = _weights(stage), stage.config.get("activation_function", "Tanh")
    if not (activation := ACTIVATIONS.get(class_name(path).lower())):
        raise ValueError(f"the activation {path} is not supported")

    def dense(x: mx.array) -> mx.array:
        y = activation(x @ weights["linear.weight"].T + weights.get("linear.bias", 0))
        if not stage.config.get("use_residual"):
            return y
        return y + (x @ weights["residual.weight"].T if "residual.weight" in weights else x)

    return dense


def _weights(stage: Stage) -> Weights:
    if not (path := stage.folder / "model.safetensors").exists():
        raise ValueError(f"the {stage.kind} module has no {stage.folder.name}/model.safetensors")
    return {name: weight.astype(mx.float32) for name, weight in read_weights([path]).items()}
