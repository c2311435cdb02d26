"""The places where an image enters a language model.

mlx-lm's models have no argument for 3-D positions, or for features that are added to deeper layers. So for
one pass over image tokens, some of their modules are replaced. Every other pass runs as in a text model.
"""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import mlx.core as mx

from .caches import native_caches
from .guard import required
from .parts import ModelParts
from .replace import proxied, replaced

log = logging.getLogger(__name__)

Change = Callable[[mx.array], mx.array]
# Takes queries or keys, the model's own `rope(x, offset)`, and the width which that rotates.
Rotate = Callable[[mx.array, Callable[..., mx.array], int], mx.array]


def injected(
    parts: ModelParts,
    after_embeddings: Change,
    after_layers: Sequence[Change],
    rotate: Rotate | None,
    more_layers: Sequence[Any] = (),
) -> AbstractContextManager[None]:
    """`after_layers` go with the first layers. `rotate` takes the place of rope, also in `more_layers`."""
    hooks = [proxied(parts.decoder, parts.embeddings_name, partial(_then, after_embeddings))]
    for layer in filter(None, (*parts.layers, *more_layers)):
        if rotate and "self_attn" in layer:
            hooks.append(proxied(layer.self_attn, "rope", lambda rope, x, offset: rotate(x, rope, rope.dims)))
    for index, (layer, change) in enumerate(zip(parts.layers, after_layers, strict=False)):
        if layer:
            hooks.append(proxied(parts.layers, index, partial(_then, change)))
    return replaced(*hooks)


def _then(change: Change, module: Any, *positional: Any, **named: Any) -> mx.array:
    return change(module(*positional, **named))


def refusal(parts: ModelParts, is_qwen: bool) -> str | None:
    """Why the model cannot take images, if a pass misses one of the hooks. The pass is built and never run.

    Only Qwen has 3-D positions, and features for deeper layers.
    """
    calls: Counter[str] = Counter()

    def count(name: str, x: mx.array, *_: Any) -> mx.array:
        calls[name] += 1
        return x

    try:
        with required("reading images"):
            expected, after_layers, rotate = Counter(embeddings=1), [], None
            if is_qwen:
                after_layers, rotate = [partial(count, "layers")] * len(parts.layers), partial(count, "rope")
                for layer in filter(None, parts.layers):
                    expected.update(layers=1, rope=2 * ("self_attn" in layer))  # for queries and for keys
            with injected(parts, partial(count, "embeddings"), after_layers, rotate):
                parts.module(mx.array([[1, 2]]), cache=native_caches(parts.module))
            if missed := expected - calls:
                raise ValueError(f"a pass does not call its {' and '.join(missed)}")
    except ValueError as error:
        log.warning("%s", error)
        return str(error)
    return None
