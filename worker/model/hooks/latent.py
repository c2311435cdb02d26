"""Absorbed latent attention: a narrow pass takes its queries into the latent space.

mlx-lm does so for one token. For more, it expands every cached token into keys and values for each head.
"""

import copy
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import mlx.core as mx

from .guard import require_same
from .miniature import SMALL_LIMIT, small_limits
from .parts import ModelParts, weight_shape
from .replace import intercept, replace, replaced


def absorb(parts: ModelParts) -> None:
    blocks = [each for each in parts.module.modules() if "embed_q" in each and "unembed_out" in each]
    for block in {type(block): block for block in blocks}.values():
        _check(block)
    for block in blocks:
        # For each head and cached token, expanding costs `rank * size` and then `size` for each query.
        # Absorbed, each query costs `2 * rank`.
        rank, size = block.kv_lora_rank, block.qk_nope_head_dim + block.v_head_dim
        intercept(block, _attend).absorbed_width = rank * size // max(2 * rank - size, 1)


def absorbed_width(parts: ModelParts) -> int:
    """The widest pass in which latent attention does not expand its cache."""
    return min(
        (each.absorbed_width for each in parts.module.modules() if hasattr(each, "absorbed_width")), default=1
    )


def _attend(forward: Callable[..., Any], block: Any, x: mx.array, *positional: Any, **named: Any) -> mx.array:
    return forward(
        _absorbed(block) if 1 < x.shape[1] <= block.absorbed_width else block, x, *positional, **named
    )


def _absorbed(attention: Any) -> Any:
    """The same attention with heads as wide as the latent, whose expansions have moved to the projections."""
    twin, to_latent, from_latent = copy.copy(attention), attention.embed_q, attention.unembed_out
    query, output = "q_b_proj" if "q_b_proj" in twin else "q_proj", "o_proj" if "o_proj" in twin else "dense"
    heads, plain, rank = to_latent.weight.shape[0], attention.qk_nope_head_dim, attention.kv_lora_rank

    def queries(x: mx.array) -> mx.array:
        unrotated, rotated = mx.split(mx.unflatten(attention[query](x), -1, (heads, -1)), [plain], axis=-1)
        return mx.concatenate([to_latent(unrotated.swapaxes(1, 2)).swapaxes(1, 2), rotated], axis=-1)

    def outputs(x: mx.array) -> mx.array:
        values = from_latent(mx.unflatten(x, -1, (heads, rank)).swapaxes(1, 2))
        return attention[output](values.swapaxes(1, 2).flatten(-2))

    replace(twin, query, queries)
    replace(twin, output, outputs)
    for name in ("embed_q", "unembed_out"):
        replace(twin, name, lambda latent, transpose=True: latent)
    twin.qk_nope_head_dim = rank
    twin.q_head_dim = twin.qk_head_dim = rank + attention.qk_rope_head_dim  # families differ in its name
    if _is_mistral4(attention):
        # It copies the keys for each of `num_heads`. So it is told of one, and the queries keep theirs.
        replace(twin, "num_heads", 1)
        replace(twin, query, lambda x: SimpleNamespace(reshape=lambda *_: queries(x)))
    return twin


def _is_mistral4(attention: Any) -> bool:
    return type(attention).__name__ == "Mistral4Attention"


def _check(attention: Any) -> None:
    """Compare the two forms in float32, on more tokens than a sparse indexer keeps."""
    tokens, width = 2 * SMALL_LIMIT, weight_shape(attention.kv_a_proj_with_mqa)[1]
    x, mask = mx.random.normal((1, tokens, width), key=mx.random.key(0)), mx.tri(tokens, tokens, 0, mx.bool_)
    named: dict[str, Any] = {"mask": mask}
    if _is_mistral4(attention):  # it also takes a scale for each position's query
        named["attn_scale"] = mx.linspace(1, 2, tokens)[:, None]
    with replaced(*small_limits(attention)):
        require_same(
            _absorbed(attention)(x, **named), attention(x, **named), "its results differ from mlx-lm's"
        )
