"""Plans decoding steps: which rows share a pass, their drafts, and whether the next pass overlaps this one.

A plain pass, one with no drafts, needs only the last token, which is already on the device. So it can start
before the host has read that token, and run while the host records it.
"""

from collections import defaultdict

from ...plan.footprint import MAX_PASS_WIDTH
from ...plan.ops import Plan
from ...plan.spec import ModelSpec
from ..cache_manager import Batch, CacheManager
from .costs import CostModel, Shape
from .passes import ScheduledPass, catch_up_drafter, draft_lag
from .speculator import Speculator, pass_shape

_MOST_DRAFT_LAG = 16  # tokens; a drafter's cache catches up in one wide pass, which costs far less than many
# A batch overlaps its passes after this many plain steps in a row. One that has just had drafts is likely
# to have them again. One that has just waited for a chunk would wait longer still for its token, as MLX
# returns from queuing a pass only when most of it has run.
_PLAIN_STEPS = 2
# Text is copied in bursts, and a pass that is overlapped delays the next burst's drafts by a step. On
# recorded agents, this longer wait decodes 1.6% faster where overlapping itself gains nothing.
_PLAIN_STEPS_AFTER_COPY = 4


class DecodePlanner:
    def __init__(
        self, spec: ModelSpec, cache: CacheManager, costs: CostModel, speculator: Speculator
    ) -> None:
        self._spec, self._cache, self._costs, self._speculator = spec, cache, costs, speculator
        self._drafter = spec.cached_drafter
        self._widest = 1  # the most tokens that memory allowed each row in the last step
        self._until_overlap: dict[int, int] = defaultdict(lambda: _PLAIN_STEPS)  # plain steps, by batch

    def merge(self, plan: Plan, decoding: list[Batch]) -> list[Batch]:
        """Join all batches. Where they would all be padded to the longest, only those that gain by it."""
        decoding = sorted(decoding, key=lambda batch: batch.context)
        if not self._spec.can_batch:
            return decoding
        runs: list[list[Batch]] = []
        so_far = Shape(0, 1, 0)
        for batch in (each for each in decoding if not each.carried):
            own = Shape(len(batch.sequences), 1, batch.context)
            merged = own._replace(rows=so_far.rows + own.rows)
            # Count the padding that the batch already has, or short rows would join it one at a time.
            mean = sum(sequence.num_computed for sequence in batch.sequences) // own.rows
            unpadded = own._replace(context=max(mean, so_far.context))
            if runs and (self._spec.can_group or self._costs.merge_saving(merged, so_far, unpadded) > 0):
                runs[-1].append(batch)
                so_far = merged
            else:
                runs.append([batch])
                so_far = own
        for run in runs:
            while len(run) > 1 and not self._cache.regroup(plan, run):
                run.pop()
        return [batch for batch in decoding if batch in self._cache.batches]

    def pause(self) -> None:
        """A chunk is about to hold up every batch. No pass is overlapped behind it or just after it."""
        self._until_overlap.clear()

    def step(self, plan: Plan, batch: Batch) -> ScheduledPass:
        workspace, rows = self._cache.workspace, len(batch.sequences)
        self._widest = workspace.widest_step(batch, MAX_PASS_WIDTH)
        if self._lag(batch) >= min(self._widest, _MOST_DRAFT_LAG):
            catch_up_drafter(plan, self._cache, batch, self._drafter)
        retrying = any(each.retry_at == len(each.tokens) for each in batch.sequences)
        drafts = {} if retrying else self._speculator.choose(batch, self._widest - batch.carried)
        shape = pass_shape(rows, batch.context, drafts, batch.carried)
        self._until_overlap[batch.id] -= 1
        if drafts:
            self._until_overlap[batch.id] = _PLAIN_STEPS if shape.drafter else _PLAIN_STEPS_AFTER_COPY
        workspace.reserve_step(plan, batch, max(shape.width, self._lag(batch) + 1 if shape.drafter else 1))
        return ScheduledPass(batch, shape, drafts).forward(plan, [1 + batch.carried] * rows, self._drafter)

    def overlap(self, plan: Plan, current: ScheduledPass) -> ScheduledPass | None:
        """Start the batch's next pass behind the `Sample` that was just planned, if it would be plain."""
        batch = current.batch
        if self._until_overlap[batch.id] > 0 or batch.outgrown or self._lag(batch) >= _MOST_DRAFT_LAG:
            return None
        # A first token must not wait behind another pass, and a last one needs none after it.
        if not all(sequence.num_generated and sequence.remaining > 1 for sequence in batch.sequences):
            return None
        if current.overlapped:
            if self._speculator.choose(batch, self._widest, overlapped=True):
                return None
        elif not self._cache.workspace.reserve_overlap(plan, batch):
            return None
        shape = Shape(len(batch.sequences), 1, batch.context)
        return ScheduledPass(batch, shape, {}, overlapped=True).forward_overlapped(plan)

    def _lag(self, batch: Batch) -> int:
        return draft_lag(batch) if self._drafter else 0
