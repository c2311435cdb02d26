"""Exact savings, made on the loaded model, each only where a check shows the same results.

Both change the class of one of mlx-lm's modules and not its place, so its layers keep their names.
"""

import copy
import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.switch_layers import (
    QuantizedSwitchLinear,
    SwitchGLU,
    SwitchLinear,
    _gather_sort,
    _scatter_unsort,
)

log = logging.getLogger(__name__)

_SORTED_FROM = 64  # pairs of a token and an expert, as in mlx-lm
_CHECKED_WIDTH = 3
_HALF_PRECISION, _FULL_PRECISION = 0.05, 1e-4  # relative errors that rounding in one layer explains


class JoinedExperts(SwitchGLU):
    """The gate and up projections are one, which saves a kernel in every layer."""

    gate_up_proj: Any

    def __call__(self, x: mx.array, indices: mx.array) -> mx.array:
        x, experts, order = mx.expand_dims(x, (-2, -3)), indices, None
        if in_order := indices.size >= _SORTED_FROM:
            x, experts, order = _gather_sort(x, indices)
        gate, up = mx.split(self.gate_up_proj(x, experts, sorted_indices=in_order), 2, axis=-1)
        x = self.down_proj(self.activation(up, gate), experts, sorted_indices=in_order)
        return (_scatter_unsort(x, order, indices.shape) if in_order else x).squeeze(-2)


def join_experts(model: nn.Module) -> None:
    """Call this before the weights are read.

    A block's two projections then exist twice only while the down projections are still on disk, so the peak
    stays under the size of the whole model.
    """
    verdicts: dict[str, bool] = {}  # by layout, as blocks that are alike run the same kernels
    # A list of all modules would keep the old projections alive.
    for block in [each for each in model.modules() if type(each) is SwitchGLU]:
        layout = _layout(block.gate_proj)
        if layout is None or layout != _layout(block.up_proj) or verdicts.get(layout) is False:
            continue
        joined = _joined(block)
        mx.eval(joined.gate_up_proj.parameters())
        if layout not in verdicts:
            verdicts[layout] = _same_experts(block, joined)
        if verdicts[layout]:
            del block["gate_proj"], block["up_proj"]
            block.gate_up_proj = joined.gate_up_proj
            _set_class(block, JoinedExperts)


def _layout(projection: Any) -> str | None:
    """Equal for projections that can be joined. One scale for a whole expert cannot serve two."""
    if type(projection) not in (SwitchLinear, QuantizedSwitchLinear) or "global_scale" in projection:
        return None
    arrays = sorted((name, array.shape, str(array.dtype)) for name, array in projection.items())
    return repr([arrays, *(getattr(projection, name, None) for name in ("bits", "group_size", "mode"))])


def _joined(block: SwitchGLU) -> JoinedExperts:
    joined: Any = _set_class(copy.copy(block), JoinedExperts)
    joined.gate_up_proj = copy.copy(block.gate_proj)
    for name, gate in block.gate_proj.items():
        joined.gate_up_proj[name] = mx.concatenate([gate, block.up_proj[name]], axis=1)
    return joined


def _same_experts(block: SwitchGLU, joined: JoinedExperts) -> bool:
    gate = block.gate_proj
    inputs = _inputs(gate.input_dims, gate)
    indices = mx.arange(2 * _CHECKED_WIDTH).reshape(1, _CHECKED_WIDTH, 2) % gate.num_experts
    return _same("joined experts", lambda: joined(inputs, indices), lambda: block(inputs, indices))


class _Absorbing:
    """Latent attention that takes a narrow pass's queries into the latent space.

    mlx-lm does so for one token. For more, it expands every cached token into keys and values for each head.
    """

    absorbed_width: int

    def __call__(self, x: mx.array, *positional: Any, **named: Any) -> mx.array:
        attention = _absorbed(self) if 1 < x.shape[1] <= self.absorbed_width else self
        return super(_Absorbing, attention).__call__(x, *positional, **named)  # pyright: ignore


def _absorbed(attention: Any) -> Any:
    """The same attention with heads as wide as the latent, whose expansions have moved to the projections."""
    twin, to_latent, from_latent = copy.copy(attention), attention.embed_q, attention.unembed_out
    query, output = _first_of(attention, "q_b_proj", "q_proj"), _first_of(attention, "o_proj", "dense")
    heads, plain, rank = to_latent.weight.shape[0], attention.qk_nope_head_dim, attention.kv_lora_rank

    def queries(x: mx.array) -> mx.array:
        unrotated, rotated = mx.split(mx.unflatten(attention[query](x), -1, (heads, -1)), [plain], axis=-1)
        return mx.concatenate([to_latent(unrotated.swapaxes(1, 2)).swapaxes(1, 2), rotated], axis=-1)

    def outputs(x: mx.array) -> mx.array:
        values = from_latent(mx.unflatten(x, -1, (heads, rank)).swapaxes(1, 2))
        return attention[output](values.swapaxes(1, 2).flatten(-2))

    twin[query], twin[output] = queries, outputs
    twin["embed_q"] = twin["unembed_out"] = lambda latent, transpose=True: latent
    twin.qk_nope_head_dim = rank
    twin.q_head_dim = twin.qk_head_dim = rank + attention.qk_rope_head_dim
    return twin


def absorb_attention(model: nn.Module) -> None:
    blocks: list[Any] = [each for each in model.modules() if "embed_q" in each and "unembed_out" in each]
    if not blocks or not all(map(_same_attention, {type(block): block for block in blocks}.values())):
        return
    # For each head and cached token, expanding costs `rank * size` and then `size` for each query.
    # Absorbed, each query costs `2 * rank`.
    rank, size = blocks[0].kv_lora_rank, blocks[0].qk_nope_head_dim + blocks[0].v_head_dim
    width = rank * size // max(2 * rank - size, 1)
    for block in blocks:
        _set_class(block, _absorbing(type(block))).absorbed_width = width


def absorbed_width(model: nn.Module) -> int:
    """The widest pass in which latent attention does not expand its cache."""
    return min((each.absorbed_width for each in model.modules() if isinstance(each, _Absorbing)), default=1)


@cache
def _absorbing(attention: type) -> type:
    return type(f"Absorbing{attention.__name__}", (_Absorbing, attention), {})


def _same_attention(attention: Any) -> bool:
    def run(block: Any) -> mx.array:
        projection = attention.kv_a_proj_with_mqa
        width = projection.weight.shape[1] * 32 // projection.bits if "scales" in projection else None
        inputs = _inputs(width or projection.weight.shape[1], projection)
        return block(inputs, mx.tri(_CHECKED_WIDTH, _CHECKED_WIDTH, 0, mx.bool_))

    return _same("absorbed attention", lambda: run(_absorbed(attention)), lambda: run(attention))


def _first_of(module: Any, *names: str) -> str:
    return next(name for name in names if name in module)


def _inputs(width: int, layer: Any) -> mx.array:
    """In the type that the layer computes in. Block formats keep no array of that type."""
    floats = [array.dtype for array in layer.values() if mx.issubdtype(array.dtype, mx.floating)]
    return mx.random.normal((1, _CHECKED_WIDTH, width), (*floats, mx.bfloat16)[0], key=mx.random.key(0))


def _same(saving: str, changed: Callable[[], mx.array], original: Callable[[], mx.array]) -> bool:
    try:
        result, expected = changed(), original()
        tolerance = _HALF_PRECISION if expected.itemsize == 2 else _FULL_PRECISION
        expected = expected.astype(mx.float32)
        if not mx.linalg.norm(result - expected) <= tolerance * mx.linalg.norm(expected):
            raise ValueError("its results differ")
    except Exception as error:
        log.info("this architecture runs without %s: %s", saving, str(error).partition("\n")[0])
        return False
    return True


def _set_class(module: Any, kind: type) -> Any:
    object.__setattr__(module, "__class__", kind)
    return module
