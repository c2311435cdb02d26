"""Drafts whose choice depends on no timing."""

from mlxd.worker.engine.scheduler.drafters import DraftSource


class Informed(DraftSource):
    """Knows the right replies, and spoils each token with some chance."""

    name = "informed"

    def __init__(self, replies, error_rate, rng):
        self._replies, self._error_rate, self._rng = replies, error_rate, rng

    def chances(self, row, depth):
        return [1.0] * depth

    def propose(self, row, depth):
        right = (self._replies[row.request.id][row.num_generated :] + [7] * depth)[:depth]
        return [(token + 1) % 256 if self._rng.random() < self._error_rate else token for token in right]


def always_draft(worker, drafters, rng):
    """Replace the choice by measured speed with a random one, so that the test does not depend on timing."""

    def choose(batch, widest, overlapped=False):
        deepest = min(widest - 1, rng.choice([0, 1, 3, 7]))
        choices = {}
        if widest < 1 or (len(batch.sequences) > 1 and not worker.service.model.spec.can_undo):
            return choices
        for place, row in enumerate(batch.sequences):
            drafter = rng.choice(drafters)
            drafter.follow(row, most := min(rng.randint(0, deepest), row.remaining - 1))
            if depth := len(drafter.chances(row, most)):
                choices[place] = (drafter, depth)
        return choices

    worker.scheduler.speculator.choose = choose
