"""The logits chain: processors that reshape the logits, in a fixed order, before a token is chosen.

A processor sees only the positions that use it, and costs nothing when there are none. The host sends token
ids and packed masks, never an array as wide as the vocabulary.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ...plan.sampling import SampleRequest
from .rows import take_rows

# Each byte's eight bits as eight bools, in one word, so that a mask unpacks with one small gather.
_BITS = mx.array(np.unpackbits(np.arange(256, dtype=np.uint8), bitorder="little").view(np.uint64))


class LogitsProcessor(NamedTuple):
    applies: Callable[[SampleRequest], bool]
    run: Callable[[mx.array, Sequence[SampleRequest], mx.array], mx.array]


def _logit_bias(logits: mx.array, requests: Sequence[SampleRequest], _: mx.array) -> mx.array:
    biases = [request.params.logit_bias for request in requests]
    rows = np.repeat(np.arange(len(requests)), [len(bias) for bias in biases])
    tokens = mx.array([token for bias in biases for token in bias])
    values = mx.array([float(value) for bias in biases for value in bias.values()])
    return logits.at[mx.array(rows), tokens].add(values)


def _occurrences(
    histories: Sequence[bytes], drafts: Sequence[tuple[int, int]], inputs: mx.array
) -> tuple[mx.array, mx.array]:
    """A row and a token id for each token of the histories and each draft. Drafts stay on the device."""
    counts = [len(history) // 4 for history in histories] + [end - start for start, end in drafts]
    rows = np.repeat(np.tile(np.arange(len(histories), dtype=np.uint32), 2), counts)
    tokens = mx.array(np.frombuffer(b"".join(histories), np.uint32))
    if drafted := [index for start, end in drafts for index in range(start, end)]:
        tokens = mx.concatenate([tokens, inputs[mx.array(drafted)].astype(mx.uint32)])
    return mx.array(rows), tokens


def _repetition(logits: mx.array, requests: Sequence[SampleRequest], inputs: mx.array) -> mx.array:
    rows, tokens = _occurrences([r.seen for r in requests], [_recent_drafts(r) for r in requests], inputs)
    penalty = mx.array([float(request.params.repetition_penalty) for request in requests])[rows]
    values = logits[rows, tokens]
    logits[rows, tokens] = mx.where(values < 0, values * penalty, values / penalty)
    return logits


def _recent_drafts(request: SampleRequest) -> tuple[int, int]:
    (start, end), window = request.drafts, request.params.repetition_window
    return (start if window is None else max(start, end - window)), end


def _presence_and_frequency(
    logits: mx.array, requests: Sequence[SampleRequest], inputs: mx.array
) -> mx.array:
    rows, tokens = _occurrences([r.output for r in requests], [r.drafts for r in requests], inputs)
    params = [request.params for request in requests]
    # An assignment counts a token once however often it occurs, and an addition counts every occurrence.
    if any(each.presence_penalty for each in params):
        presence = mx.array([float(each.presence_penalty) for each in params])
        logits[rows, tokens] = logits[rows, tokens] - presence[rows]
    if any(each.frequency_penalty for each in params):
        frequency = mx.array([-float(each.frequency_penalty) for each in params])
        logits = logits.at[rows, tokens].add(frequency[rows])
    return logits


def _mask(logits: mx.array, requests: Sequence[SampleRequest], _: mx.array) -> mx.array:
    """A grammar and a forced token both arrive as the set of tokens that the reply allows."""
    packed = mx.array(np.frombuffer(b"".join(request.mask or b"" for request in requests), np.uint8))
    allowed = _BITS[packed].view(mx.bool_).reshape(len(requests), -1)
    return mx.where(allowed[:, : logits.shape[1]], logits, -mx.inf)


PROCESSORS = (
    LogitsProcessor(lambda r: bool(r.params.logit_bias), _logit_bias),
    LogitsProcessor(
        lambda r: r.params.repetition_penalty != 1 and r.params.repetition_window != 0, _repetition
    ),
    LogitsProcessor(
        lambda r: bool(r.params.presence_penalty or r.params.frequency_penalty) and r.position > 0,
        _presence_and_frequency,
    ),
    LogitsProcessor(lambda r: r.mask is not None, _mask),
)


def process(logits: mx.array, requests: Sequence[SampleRequest], inputs: mx.array) -> mx.array:
    """Takes logits `[requests, vocabulary]`, and the pass's flat inputs."""
    logits = mx.array(logits, mx.float32)  # a new handle, so that assignments leave the caller's as it is
    for applies, run in PROCESSORS:
        if rows := [row for row, request in enumerate(requests) if applies(request)]:
            changed = run(take_rows(logits, rows), [requests[row] for row in rows], inputs)
            if len(rows) == len(requests):
                logits = changed
            else:
                logits[mx.array(rows)] = changed
    return logits
