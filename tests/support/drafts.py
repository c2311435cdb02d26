"""Drafts whose choice depends on no timing."""

from mlxd.worker.engine.scheduler.drafters import DraftSource


class Informed(DraftSource):
    """Knows the right replies, and spoils each token with some chance."""

    name = "informed"

    def __init__(self, replies, error_rate, rng):
        self._replies, self._error_rate, self._rng = replies, error_rate, rng

    def draft(self, row, depth):
        right = (self._replies[row.request.id][row.num_generated :] + [7] * depth)[:depth]
        tokens = [(token + 1) % 256 if self._rng.random() < self._error_rate else token for token in right]
        return self._offer(tokens, [1.0] * depth)


def draft_at_depth(worker, drafter, depth, chosen=lambda sequence: sequence.remaining > 1):
    """Every step runs so many drafts for the chosen sequences, however unlikely the drafter thinks them."""
    worker.scheduler.speculator.choose = lambda batch, *_, **__: {
        row: (drafter.draft(each, depth), depth) for row, each in enumerate(batch.sequences) if chosen(each)
    }


def always_draft(worker, drafters, rng):
    """Replace the choice by measured speed with a random one, so that the test does not depend on timing."""

    def choose(batch, widest, overlapped=False):
        deepest = min(widest - 1, rng.choice([0, 1, 3, 7]))
        choices = {}
        if widest < 1 or (len(batch.sequences) > 1 and not worker.service.model.spec.can_undo):
            return choices
        for place, row in enumerate(batch.sequences):
            drafter, most = rng.choice(drafters), min(rng.randint(0, deepest), row.remaining - 1)
            if most > 0 and (offer := drafter.draft(row, most)):
                choices[place] = (offer, len(offer.gains))
        return choices

    worker.scheduler.speculator.choose = choose
