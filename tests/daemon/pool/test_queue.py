"""Real streams on a queue, with the test in the worker's place at the far end of the wire."""

import asyncio
import functools

import pytest

from mlxd.daemon.catalog.catalog import ServedModel
from mlxd.daemon.pool.requests import queue as queue_module
from mlxd.daemon.pool.requests.queue import JobQueue
from mlxd.daemon.pool.requests.stream import Stream
from mlxd.protocol.codec import decode_command
from mlxd.protocol.commands import Cancel
from mlxd.protocol.errors import Fault, RequestError
from mlxd.protocol.events import Accepted, Delta, Finished, Progress, Usage
from mlxd.protocol.generation import Generation, RawText, Sampling, Sent


def on_a_loop(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


class Rig:
    def __init__(self):
        self.commands = []
        self.queue = JobQueue(lambda message: self.commands.append(decode_command(message)), lambda job: None)

    def submit(self, job):
        self.queue.add(job)
        self.queue.dispatch(admit_new=True)

    def open(self, text="x", **options):
        model = ServedModel("model", None, None, None, 0)
        stream = Stream(model, None, Generation(RawText(text), **options), self.submit)
        self.submit(stream)
        return stream

    def running(self):
        self.queue.dispatch(admit_new=True)
        return list(self.queue.active.values())

    def crash(self, from_outside=False):
        self.queue.after_crash("it was killed", from_outside)
        return self.running()


def emit(stream, token, choice=0, confidences=None):
    stream.deliver(Delta(stream.ticket, choice, [token], [], None, confidences))


def finish(stream, choice=0):
    stream.deliver(Finished(stream.ticket, choice, "stop", None, Usage()))


@on_a_loop
async def test_a_resume_carries_what_each_choice_had_and_finishes_each_once():
    rig = Rig()
    stream = rig.open(choices=2)
    emit(stream, 5, 0, [0.1])
    emit(stream, 6, 1, [0.7])
    finish(stream, 0)
    rig.crash()
    first, second = rig.commands
    assert second.id != first.id
    assert second.generation.resume == (Sent([5], [0.1]), Sent([6], [0.7]))
    finish(stream, 0)
    finish(stream, 1)
    events = [event async for events in stream for event in events]
    assert [event.choice for event in events if isinstance(event, Finished)] == [0, 1]


@on_a_loop
async def test_a_resumed_reply_does_not_count_its_own_prefill_as_a_cache_hit():
    rig = Rig()
    stream = rig.open()
    stream.deliver(Progress(stream.ticket, computed_tokens=20, cached_tokens=10))
    emit(stream, 5)
    rig.crash()
    stream.deliver(Finished(stream.ticket, 0, "stop", None, Usage(prompt_tokens=30, cached_tokens=30)))
    assert (await anext(stream))[-1].usage.cached_tokens == stream.record().usage.cached_tokens == 10


@on_a_loop
async def test_only_the_request_that_crashes_a_worker_alone_fails():
    rig = Rig()
    before, poison, behind = rig.open(), rig.open(), rig.open()
    assert rig.crash() == [before, poison, behind]
    assert rig.crash() == [before]
    newcomer = rig.open()
    finish(before)
    assert rig.running() == [poison]
    assert rig.crash() == [behind]
    finish(behind)
    assert rig.running() == [newcomer]
    with pytest.raises(
        RequestError, match="lost 3 times during this request, also when it ran alone"
    ) as caught:
        await anext(poison)
    assert caught.value.fault is Fault.INTERNAL
    assert (before.outcome, behind.outcome) == ("stop", "stop")


@on_a_loop
async def test_a_long_reply_is_cleared_without_being_waited_for(monkeypatch):
    monkeypatch.setattr(queue_module, "_TRIAL_SECONDS", 0)
    rig = Rig()
    first, second = rig.open(), rig.open()
    rig.crash()
    rig.crash()
    assert not rig.queue.review_trial()  # it has shown nothing yet
    emit(first, 1)
    assert rig.queue.review_trial()
    assert rig.running() == [second]
    emit(second, 2)
    assert rig.queue.review_trial()
    assert rig.running() == [second, first]
    assert rig.commands[-1].generation.resume == (Sent([1]),)


@pytest.mark.parametrize("from_outside", [False, True])
@on_a_loop
async def test_a_reply_that_gets_further_or_is_killed_from_outside_is_tried_five_times(from_outside):
    rig = Rig()
    stream = rig.open()
    for expected in [[stream]] * 4 + [[]]:
        if not from_outside:
            emit(stream, 1)
        assert rig.crash(from_outside) == expected
    assert stream.outcome == Fault.INTERNAL


@on_a_loop
async def test_a_lone_reply_that_runs_well_between_crashes_outlasts_any_number(monkeypatch):
    monkeypatch.setattr(queue_module, "_TRIAL_SECONDS", 0)
    rig = Rig()
    stream = rig.open()
    for token in range(10):
        assert rig.crash() == [stream]
        emit(stream, token)
        rig.queue.review_trial()


@on_a_loop
async def test_a_reader_that_lags_is_taken_off_the_worker_and_loses_nothing():
    rig = Rig()
    stream, count = rig.open(), 0
    while rig.running():
        emit(stream, count)
        count += 1
        assert count < 10_000
    assert isinstance(rig.commands[-1], Cancel)
    assert [event.tokens[0] for event in await anext(stream)] == list(range(count))
    reading = asyncio.ensure_future(anext(stream))
    await asyncio.sleep(0)
    assert rig.commands[-1].generation.resume == (Sent(list(range(count))),)
    finish(stream)
    assert len(await reading) == 1


@pytest.mark.parametrize("options", [{"text": "\ud83d"}, {"sampling": Sampling(seed=2**70)}])
@on_a_loop
async def test_what_cannot_be_sent_fails_alone(options):
    rig = Rig()
    bad, good = rig.open(**options), rig.open()
    assert bad.outcome == Fault.INVALID_REQUEST
    assert rig.running() == [good]


@on_a_loop
async def test_a_paused_reply_keeps_its_context_goes_first_and_is_not_blamed():
    rig = Rig()
    stream = rig.open()
    stream.deliver(Accepted(stream.ticket, 9000, 10_000))
    emit(stream, 5)
    for _ in range(3):
        rig.queue.pause()
        rig.queue.dispatch(admit_new=False)
    assert (rig.commands[-1].accepted_context, stream.crashes, stream.outcome) == (10_000, 0, None)
    assert rig.commands[-1].generation.resume == (Sent([5]),)


@on_a_loop
async def test_only_a_reply_that_has_begun_minds_new_weights():
    rig = Rig()
    begun, reading = rig.open(), rig.open()
    emit(begun, 5)
    rig.queue.files = "others"
    assert rig.crash() == [reading]
    assert begun.outcome == Fault.UNAVAILABLE


@on_a_loop
async def test_a_reply_of_one_token_logs_no_speed():
    stream = Rig().open()
    stream.deliver(
        Finished(stream.ticket, 0, "length", None, Usage(completion_tokens=1, decode_seconds=1e-6))
    )
    assert "speed" not in stream.record().log_line()
