"""Whether a model gives its own results with the engine's caches. Each check runs a few tokens."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import CacheList, make_prompt_cache

from ..cache.layer import Arrays
from ..cache.recurrent import RecurrentState
from ..plan.footprint import capacity_for
from .network import Network

TOKENS = [11, 23, 5, 17]
_MOST_NORMS = 3
_HALF_PRECISION, _FULL_PRECISION = 0.2, 1e-3  # relative errors that rounding in other kernels explains


def flatten(caches: list[Any]) -> list[Any]:
    return [part for cache in caches for part in (cache.caches if type(cache) is CacheList else [cache])]


def check_alone(network: Network, expected: mx.array) -> None:
    stack = network.scratch_cache(0).stacks[0]
    network.prefill([TOKENS[:-2]], stack)
    logits = network.prefill([TOKENS[-2:]], stack)
    # A norm that the model never calls, as it reads only its weight, drops no tokens.
    if logits.shape[1] != 1 or _differs(logits[0, 0], expected, network):
        raise ValueError("its results change with the engine's caches")


def norm_candidates(module: Any) -> list[tuple[Any, str]]:
    """The norms that stand beside a list of layers, each as its owner and its name there."""
    return [
        (owner, name)
        for owner in module.modules()
        if any(isinstance(child, list) for child in owner.values())
        for name, child in reversed(owner.items())
        if "norm" in type(child).__name__.lower()
    ]


def find_final_norm(network: Network, expected: mx.array) -> int | None:
    """Keep the candidate that comes before the output layer, and return its place."""
    for place, norm in enumerate(norm_candidates(network.module)[:_MOST_NORMS]):
        network.final_norm = norm
        with suppress(Exception):
            check_alone(network, expected)
            return place
    network.final_norm = None
    check_alone(network, expected)
    return None


def check_fresh_state(network: Network) -> None:
    """A model may treat its first token apart, which the tokens after it soon hide."""
    native, stack = make_prompt_cache(network.module), network.scratch_cache(0).stacks[0]
    network.module(first := mx.array([TOKENS[:1]]), cache=native)
    network.forward(first, stack)  # lazy, so only the layers up to the first recurrent one run
    for layer, cache in zip(stack.layers, flatten(native), strict=True):
        if isinstance(layer, RecurrentState):
            if _states_differ(network, layer.arrays(), cache.cache):
                raise ValueError("it does not take zeros for a fresh state")
            return


def check_batching(
    network: Network, expected: mx.array, before_pass: Callable[[list[bool]], None] = lambda judged: None
) -> None:
    """`before_pass` is told which of the pass's rows is the one that is compared."""
    # Three rows, as a mask that is wrongly broadcast over heads can pass for one of two or four.
    rows = [TOKENS * 2, TOKENS[:-1], TOKENS[:1]]
    batches = [network.scratch_cache(0) for _ in rows]
    for tokens, batch in zip(rows, batches, strict=True):
        before_pass([tokens is rows[1]])
        network.prefill([tokens], batch.stacks[0])
    batches[0].regroup([(batch, 0) for batch in batches], len(rows) + 1, capacity_for(0), by_layer=True)
    before_pass([False, True, False])
    logits = network.prefill([[1], TOKENS[-1:], [2]], batches[0].stacks[0])[1, -1]
    if _differs(logits, expected, network):
        raise ValueError("its results change in a batch")


def _differs(result: mx.array, expected: mx.array, network: Network) -> bool:
    # Judged by the caches, as some models compute in 16 bits and widen only their logits.
    halves = any(array.itemsize == 2 for layer in network.cache_template for array in layer.arrays())
    tolerance = _HALF_PRECISION if halves else _FULL_PRECISION
    expected = expected.astype(mx.float32)
    return not mx.linalg.norm(result - expected) <= tolerance * mx.linalg.norm(expected)


def can_undo(network: Network) -> bool:
    """Whether a pass with rejected tokens leaves the state that a pass without them does."""
    indices = [
        index for index, layer in enumerate(network.cache_template) if isinstance(layer, RecurrentState)
    ]
    if not indices:
        return True
    plain, undone = (network.scratch_cache(0).stacks[0] for _ in range(2))
    network.prefill([TOKENS], plain)
    network.prefill([TOKENS[:2]], undone)
    network.forward(mx.array([[*TOKENS[2:], 1, 2]]), undone, tentative=True)
    if not all(layer.replay for layer in undone.layers if isinstance(layer, RecurrentState)):
        return False
    undone.commit([2])
    return not _states_differ(network, undone.layers[indices[0]].arrays(), plain.layers[indices[0]].arrays())


def _states_differ(network: Network, state: Arrays, expected: Arrays) -> bool:
    """Callers pass the first recurrent layer's: the others are alike, and hold more rounding."""
    return any(_differs(*pair, network) for pair in zip(state, expected, strict=True))
