"""An idle worker reads a chat's next turn, and nothing but the wait shows it."""

import random
import threading

import pytest
from msgspec.structs import replace

from mlxd.protocol.commands import DiskCache
from mlxd.protocol.events import Channel
from mlxd.protocol.generation import Chat, Generation, Image, Message, Thinking, ToolCall
from mlxd.worker.engine.read_ahead.next_turn import likely_echoes
from mlxd.worker.engine.scheduler.prefill import PrefillPlanner
from support import vision
from support.adapters import listed, train
from support.worker import Worker, endless, random_tokens, raw

LETTERS = endless(seed=1, temperature=1)
LETTERS.logit_bias.update(dict.fromkeys(range(64, 90), 30.0))
NEW_TOKENS = 32  # a short question, and the template's tokens around it


def chat(*texts, tokens=150, **fields):
    messages = (Message(("user", "assistant")[at % 2], text) for at, text in enumerate(texts))
    fields = {"read_ahead": True, "max_tokens": tokens} | fields
    return Generation(Chat(tuple(messages)), LETTERS, Thinking(enabled=False), **fields)


def answer(outcome):
    return "".join(text for channel, text in outcome.pieces if channel is Channel.CONTENT)


def rest(worker):
    """Returns the number of tokens that were read meanwhile."""
    before, prefetcher = worker.scheduler.computed_tokens, worker.service.prefetcher
    while prefetcher._pending or prefetcher._current:
        worker.step()
        stats = worker.service.stats()
        assert (stats.running, stats.waiting, stats.memory_wanted) == (0, 0, worker.footprint.weight_bytes)
        assert stats.memory_used <= stats.memory_budget
    worker.drain()
    return worker.scheduler.computed_tokens - before


def unread(outcome):
    return outcome.usage.prompt_tokens - outcome.usage.cached_tokens


@pytest.fixture(autouse=True)
def steady_chunks(monkeypatch):
    """Their width follows measured times, and these tests count tokens."""
    monkeypatch.setattr(PrefillPlanner, "prefetch_widths", lambda self, context: [32])


@pytest.mark.parametrize("kind", ["window", "recurrent"])
def test_each_turn_finds_the_last_reply_cached_and_is_the_same(kind, tiny_model, tmp_path):
    folder = tiny_model(kind, mtp=True) if kind == "recurrent" else tiny_model(kind)
    adapter = train(folder, tmp_path) if kind == "window" else None
    settings = {"adapters": listed(adapter)} if adapter else {}
    texts, fields = ["Tell me a story."], {"adapter": adapter and str(adapter), "tokens": 60}
    with Worker(folder, **settings) as worker, Worker(folder, **settings) as plain:
        for turn in range(3):
            ours, theirs = (
                worker.run(chat(*texts, **fields)),
                plain.run(chat(*texts, read_ahead=False, **fields)),
            )
            assert ours.reply == theirs.reply
            assert not turn or unread(ours) <= NEW_TOKENS < 60 < unread(theirs)
            assert rest(worker) >= 60 and rest(plain) == 0
            texts += [answer(ours), "Why?"]
        worker.assert_accounts_balance()


def test_a_request_calls_off_the_rest_of_the_rendering(tiny_model):
    with Worker(tiny_model("recurrent")) as worker:
        prefetcher, rendered, begun, arrived = (
            worker.service.prefetcher,
            [],
            threading.Event(),
            threading.Event(),
        )
        prepare = prefetcher._prepare

        def slowly(*arguments):
            rendered.append(arguments)
            begun.set()
            arrived.wait(30)
            return prepare(*arguments)

        prefetcher._prepare = slowly
        worker.run(chat("Hello", tokens=2))
        while not begun.is_set():
            worker.step()
        prefetcher.arrived(99, raw([1, 2, 3], 1), 100)
        arrived.set()
        prefetcher._thread.submit(int).result()
        assert len(rendered) == 1


def test_a_request_stops_it_at_once_and_nothing_is_read_twice(tiny_model):
    with Worker(tiny_model("recurrent")) as worker:
        reply = answer(worker.run(chat("Hello")))
        start = worker.scheduler.computed_tokens
        while worker.scheduler.computed_tokens == start:
            worker.step()
        other = worker.submit(raw([1, 2, 3], 1))
        worker.step()
        assert other.ended and worker.scheduler.computed_tokens == start + 32 + 3
        assert 150 <= 32 + rest(worker) < 150 + NEW_TOKENS
        following = worker.run(chat("Hello", reply, "Why?"))
        assert unread(following) <= NEW_TOKENS

        # The next turn itself interrupts: it uses the part that was read, and the rest is dropped.
        start = worker.scheduler.computed_tokens
        while worker.scheduler.computed_tokens < start + 64:
            worker.step()
        early = worker.run(chat("Hello", reply, "Why?", answer(following), "How?", tokens=1))
        assert 150 - 64 < unread(early) < 150 - 64 + 2 * NEW_TOKENS
        assert rest(worker) == 0
        worker.assert_accounts_balance()


def test_a_reply_is_cached_for_a_client_that_trims_it(tiny_model):
    with Worker(tiny_model("recurrent")) as worker:
        begun = chat("Hello", " Well, ")
        outcome = worker.run(replace(begun, prompt=replace(begun.prompt, continue_last=True)))
        rest(worker)
        assert (
            unread(worker.run(chat("Hello", ("Well, " + answer(outcome)).strip(), "Why?", tokens=1)))
            <= NEW_TOKENS
        )


@pytest.mark.parametrize("on_disk", [False, True])
def test_it_evicts_only_what_the_disk_has(on_disk, tiny_model, tmp_path):
    disk = DiskCache(str(tmp_path), 1 << 30) if on_disk else None
    with Worker(tiny_model("full"), disk_cache=disk) as worker:
        other = raw(random_tokens(random.Random(0), 8000), 1)  # larger than a chunk's workspace on any device
        worker.run(other)
        worker.run(chat("Hello"))
        worker.set_budget(worker.ledger.used + 1000, 8 << 30)
        assert bool(rest(worker)) == on_disk
        worker.set_budget(8 << 30)
        assert unread(worker.run(other)) == 1


def test_a_lower_budget_stops_it(tiny_model):
    with Worker(tiny_model("recurrent")) as worker:
        worker.run(chat("Hello"))
        while not worker.ledger.live:
            worker.step()
        worker.set_budget(worker.service.info.min_budget, 8 << 30)
        assert rest(worker) == 0
        worker.assert_accounts_balance()


def test_a_continued_reply_comes_back_whole(tiny_model):
    with Worker(tiny_model("recurrent")) as worker:
        begun = chat("Hello", "Well, ")
        reply = "Well, " + answer(
            worker.run(replace(begun, prompt=replace(begun.prompt, continue_last=True)))
        )
        rest(worker)
        assert unread(worker.run(chat("Hello", reply, "Why?", tokens=1))) <= NEW_TOKENS


def test_after_a_picture_and_with_an_adapter(vision_model, tmp_path):
    folder = vision_model("qwen3.5")
    adapter = train(folder, tmp_path, keys=["self_attn.q_proj", "language_model.model.embed_tokens"])
    question = Message("user", "What is this?", images=(Image(vision.encoded(vision.IMAGES[0])),))

    def second_turn(worker, **fields):
        first = replace(chat(tokens=40, **fields), prompt=Chat((question,)))
        reply = Message("assistant", answer(worker.run(first)))
        rest(worker)
        return worker.run(
            replace(first, prompt=Chat((question, reply, Message("user", "Why?"))), max_tokens=8)
        )

    with (
        Worker(folder, adapters=listed(adapter)) as worker,
        Worker(folder, adapters=listed(adapter)) as plain,
    ):
        ours = second_turn(worker, adapter=str(adapter))
        theirs = second_turn(plain, adapter=str(adapter), read_ahead=False)
    assert ours.reply == theirs.reply and unread(ours) <= NEW_TOKENS < unread(theirs)


def test_a_reply_is_prefetched_with_and_without_its_thought_and_the_likelier_form_first():
    reply = Message("assistant", "Yes", "Hmm")
    assert [echo.reasoning for echo in likely_echoes(reply)] == ["", "Hmm"]
    calling = replace(reply, tool_calls=(ToolCall("", "look", "{}"),))
    assert [echo.reasoning for echo in likely_echoes(calling)] == ["Hmm", ""]
    assert len(likely_echoes(replace(reply, reasoning=""))) == 1
