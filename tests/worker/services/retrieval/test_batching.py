from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models

from mlxd.worker.services.retrieval.batching import Backlog, QueuedRow, group
from mlxd.worker.services.retrieval.inputs import share_room

lengths = st.lists(st.integers(1, 600), min_size=1, max_size=40)


@given(st.lists(lengths, max_size=5), st.integers(1, 500))
def test_every_row_is_taken_once(requests, step):
    backlog, taken = Backlog(), []
    for request, rows in enumerate(requests):
        backlog.add(request, rows)
    while backlog:
        short, long = backlog.take_short(step, step), backlog.take_long(step)
        assert short or long
        assert sum(ticket.length for ticket in short) < 2 * step
        taken += short + ([long] if long else [])
    assert sorted(taken) == sorted(
        QueuedRow(n, r, p) for r, rows in enumerate(requests) for p, n in enumerate(rows)
    )


@given(lengths, st.integers(600, 5000))
def test_passes_fit_and_hold_little_padding(rows, room):
    tickets = [QueuedRow(length, 0, position) for position, length in enumerate(rows)]
    passes = group(tickets, lambda width: room // width)
    assert sorted(ticket for batch in passes for ticket in batch) == sorted(tickets)
    for batch in passes:
        padded = len(batch) * max(batch).length
        assert padded <= room
        assert padded - sum(ticket.length for ticket in batch) <= max(48, padded / 10)


def test_requests_share_a_pass():
    backlog = Backlog()
    for request in range(16):
        backlog.add(request, [10 + request % 3])
    assert [len(batch) for batch in group(backlog.take_short(256, 256), lambda width: 99)] == [16]


@given(st.integers(1, 30), st.integers(1, 30), st.integers(2, 40))
def test_pairs_are_cut_as_the_tokenizers_library_cuts_them(first, second, room):
    tokenizer = Tokenizer(models.BPE({"a": 0, "b": 1}, []))
    tokenizer.enable_truncation(room)
    tokens = tokenizer.post_process(*(_untruncated(text) for text in ("a" * first, "b" * second))).ids
    assert share_room(first, second, room) == (tokens.count(0), tokens.count(1))


def _untruncated(text):
    return Tokenizer(models.BPE({"a": 0, "b": 1}, [])).encode(text)
