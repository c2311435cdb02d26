"""Makes the ranks of a split look like one machine to the scheduler. Plain functions of plain data.

The ledger counts in the leader's bytes. A rank whose rows are `scale` times as large as the leader's has its
sizes and its room divided by `scale`, and the largest size and the least room count. So whatever the ledger
admits fits on every rank, and a Mac with twice the layers and twice the memory holds nothing back.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from math import ceil

from ...protocol.split import SplitMode
from ..plan.footprint import Footprint
from ..plan.ops import DiskReport, EntryKey
from ..plan.spec import ModelSpec

_TYPICAL_ROW = 8192  # tokens
_ABILITIES = ("can_batch", "can_group", "can_undo", "can_rewind", "can_select", "can_save")


def scale_of(own: Footprint, leader: Footprint) -> float:
    return max(1, own.row_bytes(_TYPICAL_ROW)) / max(1, leader.row_bytes(_TYPICAL_ROW))


def combine_footprints(parts: Sequence[Footprint]) -> Footprint:
    leader = parts[0]
    scaled = [(part, scale_of(part, leader)) for part in parts]
    sizes = {
        name: max(ceil(getattr(part, name) / scale) for part, scale in scaled)
        for name in vars(leader)
        if name.endswith("_bytes") and name != "weight_bytes"
    }
    # If any rank can resume only at a snapshot, all must.
    required = max(ceil((part.state_bytes - part.optional_state_bytes) / scale) for part, scale in scaled)
    sizes["optional_state_bytes"] = sizes["state_bytes"] - required
    windows = list(leader.windows)
    for part, scale in scaled:
        have = _by_window(windows)
        more = {
            window: ceil(size / scale) - have[window] for window, size in _by_window(part.windows).items()
        }
        windows += [(window, size) for window, size in more.items() if size > 0]
    arrays, opaque = max(part.arrays for part in parts), any(part.opaque for part in parts)
    return replace(leader, windows=tuple(windows), arrays=arrays, opaque=opaque, **sizes)


def _by_window(windows: Sequence[tuple[int, int]]) -> Counter[int]:
    total = Counter[int]()
    for window, size in windows:
        total[window] += size
    return total


def combine_specs(parts: Sequence[ModelSpec], mode: SplitMode) -> ModelSpec:
    leader, weights = parts[0], [part.footprint.weight_bytes for part in parts]
    in_turn = parts if mode == "pipeline" else parts[:1]  # the ranks of a tensor split work side by side
    own_share = weights[0] / sum(weights[: len(in_turn)])
    return replace(
        leader,
        footprint=combine_footprints([part.footprint for part in parts]),
        pass_seconds=sum(part.pass_seconds for part in in_turn),
        attention_share=sum(part.attention_share for part in in_turn) / len(in_turn),
        drafters=tuple(replace(each, weight_share=each.weight_share * own_share) for each in leader.drafters),
        **{name: all(getattr(part, name) for part in parts) for name in _ABILITIES},
    )


def on_every_disk(disks: Sequence[tuple[dict[EntryKey, int], float]]) -> dict[EntryKey, int]:
    """From each rank's entries and its scale. A hit needs every part."""
    return {
        key: max(ceil(entries[key] / scale) for entries, scale in disks)
        for key in disks[0][0]
        if all(key in entries for entries, _ in disks)
    }


def combine_reports(reports: Sequence[DiskReport]) -> DiskReport:
    """Every rank's report of the same job."""
    absent = dict.fromkeys(key for report in reports for key in report.absent)
    return DiskReport(
        reports[0].was_read, [key for key in reports[0].present if key not in absent], [*absent]
    )
