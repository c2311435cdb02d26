"""Samples a drafter's logits. It uses the row's own noise, so that sampling costs few drafts."""

import mlx.core as mx
from msgspec.structs import replace

from ...model.drafters.drafter import Drafter
from ...model.kv.batch import BatchCache
from ...plan.ops import Draft
from ..sampling.chain import process
from ..sampling.choice import choose


def propose(drafter: Drafter, op: Draft, cache: BatchCache) -> mx.array | None:
    """Lazy drafts `[rows, depth]`, or None if it was only to catch up."""
    drafts: list[mx.array] = []

    def pick(logits: mx.array) -> mx.array:
        rows, count, _ = logits.shape
        done = sum(each.shape[1] for each in drafts)
        # Only the first draft's mask is known.
        requests = [
            replace(each, position=each.position + offset, mask=None) if offset else each
            for each in op.requests
            for offset in range(done, done + count)
        ]
        logits = process(logits.reshape(rows * count, -1), requests, mx.array([]))
        drafts.append(choose(logits, requests).reshape(rows, count))
        mx.async_eval(drafts[-1])
        return drafts[-1]

    drafter.draft(op.tokens, op.depth, cache, pick)
    return mx.concatenate(drafts, axis=1) if drafts else None
