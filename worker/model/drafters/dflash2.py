"""What DFlash2 adds to DFlash, so that the tokens of a block agree with each other."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .drafter import Pick

# Taken from the logits of tokens that are not candidates. It is finite, so that a grammar which allows no
# candidate still gets its likeliest token.
_NOT_A_CANDIDATE = 1e3


class BlockConvolution(nn.Module):
    """Causal convolutions along the block, before and after a sublayer. Their kernels depend on its input."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        width, size = config["hidden_size"], config["conv_kernel_size"]
        self._group_size = config["conv_group_size"]
        self.base_kernel = mx.zeros((2, size, width))
        self.kernel_projection = nn.Linear(width, 2 * size * width // self._group_size, bias=False)

    def __call__(self, sublayer: Callable[[mx.array], mx.array], states: mx.array) -> mx.array:
        by_group = self.kernel_projection(states).reshape(*states.shape[:2], *self.base_kernel.shape[:2], -1)
        kernels = self.base_kernel + mx.repeat(by_group, self._group_size, axis=-1)
        return _convolve(sublayer(_convolve(states, kernels[:, :, 0])), kernels[:, :, 1])


def _convolve(states: mx.array, kernels: mx.array) -> mx.array:
    """`kernels` is `[rows, positions, distance back, width]`. Zeros come before the block."""
    output = kernels[:, :, 0] * states
    for back in range(1, min(kernels.shape[1:3])):
        output[:, back:] += kernels[:, back:, back] * states[:, :-back]
    return output


class CandidateSelector(nn.Module):
    """Scores each position's likeliest tokens again, given the token that was drafted before it."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        rank, self._top_k = config["selector_rank"], config["selector_top_k"]
        self.hidden_projection = nn.Linear(config["hidden_size"], rank, bias=False)
        self.predecessor_codebook = nn.Embedding(config["vocab_size"], rank)
        self.successor_codebook = nn.Embedding(config["vocab_size"], rank)

    def __call__(self, hidden: mx.array, logits: mx.array, previous: mx.array, pick: Pick) -> None:
        """`previous` is each row's last token, `[rows, 1]`."""
        logits = logits.astype(mx.float32)
        candidates = mx.argpartition(logits, -self._top_k, axis=-1)[..., -self._top_k :]
        own_scores = mx.take_along_axis(logits, candidates, axis=-1)
        successors = self.hidden_projection(hidden)[:, :, None] * self.successor_codebook(candidates)
        for position in range(logits.shape[1]):
            at = slice(position, position + 1)
            pairs = (self.predecessor_codebook(previous)[:, :, None] * successors[:, at]).sum(axis=-1)
            others = logits[:, at] - _NOT_A_CANDIDATE
            previous = pick(mx.put_along_axis(others, candidates[:, at], own_scores[:, at] + pairs, axis=-1))
