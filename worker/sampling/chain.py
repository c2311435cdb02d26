"""The logits chain: stages that reshape the logits, in a fixed order, and then the choice of a token.

A stage sees only the positions that use it, and costs nothing when there are none.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from .choice import choose
from .draw import Draw, rows_of
from .settings import UNSEEN


class Stage(NamedTuple):
    applies: Callable[[Draw], bool]
    run: Callable[[mx.array, Sequence[Draw]], mx.array]


def _bias(logits: mx.array, draws: Sequence[Draw]) -> mx.array:
    settings = [draw.settings for draw in draws]
    rows = np.repeat(np.arange(len(draws)), [len(each.biases) for each in settings])
    tokens = np.concatenate([each.biased_tokens for each in settings])
    biases = np.concatenate([each.biases for each in settings])
    return logits.at[mx.array(rows), mx.array(tokens)].add(mx.array(biases))


def _penalties(logits: mx.array, draws: Sequence[Draw]) -> mx.array:
    """Repetition counts the prompt and the reply. Presence and frequency count the reply alone."""
    history = mx.array(np.stack([draw.settings.history_after(draw.drafts) for draw in draws]))
    repetition, presence, frequency = mx.array([draw.settings.penalties for draw in draws]).T[:, :, None]
    repeated = mx.where(logits < 0, logits * repetition, logits / repetition)
    logits = mx.where(history == UNSEEN, logits, repeated)
    return logits - (history > 0) * (presence + frequency * history)


def _restriction(logits: mx.array, draws: Sequence[Draw]) -> mx.array:
    """A grammar and a forced token both arrive as the set of tokens that the reply allows."""
    words = np.stack([draw.allowed for draw in draws if draw.allowed is not None])
    allowed = np.unpackbits(words.view(np.uint8), axis=1, count=logits.shape[1], bitorder="little")
    return mx.where(mx.array(allowed).view(mx.bool_), logits, -mx.inf)


STAGES = (
    Stage(lambda draw: draw.settings.biases.size > 0, _bias),
    Stage(lambda draw: draw.settings.history is not None, _penalties),
    Stage(lambda draw: draw.allowed is not None, _restriction),
)


def sample(logits: mx.array, draws: Sequence[Draw]) -> mx.array:
    """One lazy token for each draw, from logits `[draws, vocabulary]`."""
    logits = logits.astype(mx.float32)
    for applies, run in STAGES:
        if places := [place for place, draw in enumerate(draws) if applies(draw)]:
            changed = run(rows_of(logits, places), [draws[place] for place in places])
            if len(places) == len(draws):
                logits = changed
            else:
                logits = mx.array(logits)  # the caller's array keeps its values
                logits[mx.array(places)] = changed
    return choose(logits, draws)
