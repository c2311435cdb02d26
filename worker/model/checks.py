"""Whether a model gives its own results with the engine's caches. Each check raises the cause if it does not.

All of them run the same three passes, which stand for a prompt, a pass with a draft, and a plain step. On a
miniature (`hooks/miniature.py`), the first already goes past every window and sparse budget.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import mlx.core as mx

from ..plan.ops import RowGroup
from .hooks.caches import flatten, native_caches
from .hooks.guard import optional, require_same
from .kv.batch import BatchCache, Stack
from .kv.recurrent import RecurrentState
from .network import Abilities, Network

PASSES = [[11, 23, 5, 17, 8, 29, 14], [3, 20], [26]]
_CAPACITY = 16  # tokens in a row: the checks take no more memory than they need


def engine_logits(network: Network) -> mx.array:
    """The lazy logits after each pass, `[passes, vocabulary]`. Each check's `expected` is the same."""
    return _logits(network, _new_stack(network), PASSES)


def check_alone(network: Network, expected: mx.array) -> None:
    _compare(network, engine_logits(network), expected, "its results change with the engine's caches")
    # A model may treat its first token apart, which the tokens after it soon hide.
    native, stack = native_caches(network.module), _new_stack(network)
    network.module(first := mx.array([PASSES[0][:1]]), cache=native)
    network.forward(first, stack)
    for layer, own in zip(stack.layers, flatten(native), strict=True):
        if isinstance(layer, RecurrentState):
            for state, own_state in zip(layer.arrays(), own.cache, strict=True):
                _compare(network, state, own_state, "it does not take zeros for a fresh state")


def find_final_norm(network: Network, expected: mx.array) -> str | None:
    """The name of the norm after which only the output layer comes."""
    with optional("skipping a prompt's logits, and drafters that read hidden states"):
        for name in network.parts.norm_names():
            with suppress(Exception):
                # A norm that the model never calls, as it reads only its weight, gives logits a wrong shape.
                _compare(network, engine_logits(replace(network, abilities=Abilities(name))), expected, "")
                return name
        raise ValueError("mlxd cannot find its final norm")


def check_batching(
    network: Network,
    expected: mx.array,
    before_pass: Callable[[list[bool]], None] = lambda compared: None,
    grouped: bool = False,
) -> None:
    """`before_pass` is told which of the pass's rows is the one that is compared."""
    # Three rows, as a mask that is wrongly broadcast over heads can pass for one of two or four.
    prompts = [PASSES[0] + [4, 9, 6, 7, 10], PASSES[0], PASSES[0][:1]]
    batches = [_new_batch(network) for _ in prompts]
    for tokens, batch in zip(prompts, batches, strict=True):
        before_pass([tokens is PASSES[0]])
        network.prefill([tokens], batch.stacks[0])
    rows = [(batch, 0) for batch in range(len(batches))]
    groups = [
        RowGroup(each, len(each) + 1, _CAPACITY) for each in ([rows[:1], rows[1:]] if grouped else [rows])
    ]
    batches[0].regroup(dict(enumerate(batches)), groups, by_layer=True)
    before_pass([False, True, False])
    stack = batches[0].stacks[0]
    logits = [network.prefill([[1] * len(own), own, [2] * len(own)], stack)[1] for own in PASSES[1:]]
    _compare(network, mx.concatenate(logits), expected[1:], "its results change in a batch")


def can_group(network: Network, expected: mx.array) -> bool:
    """A failure is not logged, as it is usual: latent and sparse attention need all keys in one array."""
    with suppress(Exception):
        check_batching(network, expected, grouped=True)
        return True
    return False


def check_undo(network: Network, expected: mx.array) -> None:
    """Rejected drafts must leave no trace in a recurrent state. Attention only lowers a length."""
    stack = _new_stack(network)
    if recurrent := [layer for layer in stack.layers if isinstance(layer, RecurrentState)]:
        prompt, accepted, following = PASSES
        network.prefill([prompt], stack)
        network.forward(mx.array([[*accepted, 1, 2]]), stack, tentative=True)
        if not all(layer.replay for layer in recurrent):
            raise ValueError("its recurrent layers cannot run a pass again")
        stack.commit([len(accepted)])
        _compare(
            network, network.prefill([following], stack)[0], expected[2:], "a rejected draft leaves a trace"
        )


def check_rewind(network: Network, expected: mx.array) -> None:
    """Where no replay can keep part of a pass, all of it is undone."""
    network.prefill(PASSES[:1], stack := _new_stack(network))
    network.forward(mx.array([[1, 2, 4, 6, 7]]), stack, tentative=True)
    stack.commit([0])
    _compare(network, _logits(network, stack, PASSES[1:]), expected[1:], "a rejected pass leaves a trace")


def check_snapshot(network: Network, expected: mx.array) -> None:
    """An opaque cache must come back from its snapshot, whatever the rows that share it do afterwards."""
    network.prefill(PASSES[:1], (batch := _new_batch(network)).stacks[0])
    (snapshot,) = batch.export(0, [], snapshot=True, move=False)
    for _ in range(2):
        network.prefill([[1]], batch.stacks[0])
        batch = BatchCache.restore([network.cache_template], len(PASSES[0]), _CAPACITY, snapshot=snapshot)
        logits = _logits(network, batch.stacks[0], PASSES[1:])
        _compare(network, logits, expected[1:], "its results change after a snapshot is restored")


def _logits(network: Network, stack: Stack, passes: list[list[int]]) -> mx.array:
    return mx.concatenate([network.prefill([tokens], stack)[0] for tokens in passes])


def _new_batch(network: Network) -> BatchCache:
    return BatchCache.restore([network.cache_template], 0, _CAPACITY)


def _new_stack(network: Network) -> Stack:
    return _new_batch(network).stacks[0]


def _compare(network: Network, result: mx.array, expected: mx.array, otherwise: str) -> None:
    # The caches tell the precision, as some models compute in 16 bits and widen only their logits.
    arrays = [expected, *(array for layer in network.cache_template for array in layer.arrays())]
    halves = any(array.itemsize == 2 for array in arrays)
    require_same(result, expected, otherwise, half_precision=halves)
