"""What a newcomer waits for while the worker is busy."""

import threading
from types import SimpleNamespace

import pytest
import zmq

from mlxd.protocol.codec import decode_report, encode
from mlxd.protocol.commands import Generate, Tokenize
from mlxd.protocol.events import Accepted, Delta, Failed, Progress, Tokenized
from mlxd.protocol.generation import Chat, Generation, Message
from mlxd.worker.runtime import loop
from support.worker import Worker, raw

STREAM, NEWCOMER = 0, 1
QUESTION = Chat((Message("user", "Hello"),))


@pytest.fixture
def busy(tiny_model, monkeypatch):
    """A loop with a stream. By its clock every step takes ten minutes, so no wait for a thread runs out."""
    now = [0.0]
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: now[0]))
    with (
        Worker(tiny_model("full"), speculation=False) as worker,
        worker.link._context.socket(zmq.DEALER) as daemon,
    ):
        daemon.bind("inproc://nobody")
        step, running = worker.service.step, loop.Loop(worker.service, worker.link)

        def slow_step():
            now[0] += 600
            return step()

        def turn(*commands):
            """The events of each report that one turn sends."""
            for command in commands:
                daemon.send(encode(command))
            running.turn()
            return [decode_report(daemon.recv()).events for _ in iter(lambda: daemon.poll(0), 0)]

        monkeypatch.setattr(worker.service, "step", slow_step)
        worker.submit(raw([1, 2, 3], 200))
        turn()
        yield SimpleNamespace(turn=turn, service=worker.service, link=worker.link, now=now)


def kinds(events, request):
    return [type(event) for event in events if event.id == request]


def test_a_request_that_came_during_a_step_starts_in_the_next(busy):
    [events] = busy.turn(Generate(NEWCOMER, raw([4, 5, 6], 5)))
    assert kinds(events, NEWCOMER) == [Accepted, Progress, Delta]


@pytest.mark.parametrize(
    ("command", "answer"),
    [
        (Tokenize(NEWCOMER, QUESTION), Tokenized),
        (Generate(NEWCOMER, Generation(QUESTION, context=2, read_ahead=True)), Failed),
    ],
)
def test_an_answer_that_needs_no_step_is_sent_before_it(busy, command, answer):
    before, after = busy.turn(command)
    assert list(map(type, before)) == [answer]
    assert kinds(after, STREAM) == [Delta]
    assert not busy.service.prefetcher._running


def test_a_count_of_tokens_does_not_wait_for_a_newcomer_s_step(busy):
    before, after = busy.turn(Tokenize(NEWCOMER + 1, QUESTION), Generate(NEWCOMER, raw([4, 5, 6], 5)))
    assert list(map(type, before)) == [Tokenized]
    assert kinds(after, NEWCOMER) == [Accepted, Progress, Delta]


@pytest.mark.parametrize(("newcomers", "seconds"), [(1, 60), (4, 60), (5, 0)])
def test_a_step_waits_a_share_of_the_last_for_a_few_slow_newcomers_and_not_for_a_burst(
    busy, monkeypatch, newcomers, seconds
):
    released = threading.Event()
    monkeypatch.setattr(busy.service, "_prepare", lambda *_: released.wait())
    receive, waits = busy.link.receive, []

    def receive_at_once(timeout):
        waits.append(timeout)
        busy.now[0] += timeout
        return receive(0)

    monkeypatch.setattr(busy.link, "receive", receive_at_once)
    try:
        requests = [Generate(NEWCOMER + index, raw([4], 5)) for index in range(newcomers)]
        turns = [busy.turn(*requests), busy.turn(), busy.turn()]
    finally:
        released.set()
    assert [kinds(events, STREAM) for [events] in turns] == [[Delta]] * 3
    assert sum(waits) == pytest.approx(seconds)
