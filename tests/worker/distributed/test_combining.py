"""What the scheduler is told of several ranks holds on each of them."""

from hypothesis import given
from hypothesis import strategies as st

from mlxd.worker.distributed.combining import combine_footprints, combine_reports, on_every_disk, scale_of
from mlxd.worker.plan.footprint import ENTRY_OVERHEAD, Footprint
from mlxd.worker.plan.ops import DiskReport, EntryKey, EntryKind

sizes = st.integers(0, 5000)
footprints = st.builds(
    lambda token_bytes, windows, state, optional, activation: Footprint(
        1,
        token_bytes,
        token_bytes,
        windows,
        state + optional,
        1,
        0,
        activation,
        0,
        0,
        optional_state_bytes=optional,
    ),
    sizes,
    st.lists(st.tuples(st.sampled_from([8, 1024]), st.integers(1, 5000)), max_size=3).map(tuple),
    st.sampled_from([0, 70, 10**6]),
    sizes,
    sizes,
)
A, B, C = (EntryKey(EntryKind.SPAN, b"", bytes([index] * 4)) for index in range(3))


@given(st.lists(footprints, min_size=1, max_size=3), st.integers(1, 100_000))
def test_what_the_ledger_counts_covers_every_rank(parts, length):
    whole = combine_footprints(parts)
    assert whole.needs_snapshots == any(part.needs_snapshots for part in parts)
    for part in parts:
        scale = scale_of(part, parts[0]) * (1 + 1e-9)
        assert part.row_bytes(length) <= scale * whole.row_bytes(length)
        assert part.snapshot_bytes(length) - ENTRY_OVERHEAD <= scale * whole.snapshot_bytes(length)
        assert part.activation_bytes <= scale * whole.activation_bytes


def test_a_mac_with_twice_the_layers_needs_just_twice_the_room():
    small, large = (Footprint(9, 100 * n, 100, ((8, 50),) * n, 700 * n, n, 320, 64, 0, 0) for n in (2, 4))
    assert scale_of(large, small) == 2
    assert combine_footprints([small, large]).row_bytes(999) == small.row_bytes(999)


def test_an_entry_is_on_disk_only_if_every_rank_has_its_part():
    assert on_every_disk([({A: 10, B: 10}, 1.0), ({B: 30, C: 30}, 2.0)]) == {B: 15}
    reports = DiskReport(True, [A, B], [C]), DiskReport(True, [B, C], [A])
    assert combine_reports(reports) == DiskReport(True, [B], [C, A])
