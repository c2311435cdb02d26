"""Each race's work. A figure is seconds, so less is better."""

import random
import statistics
import string
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any, NamedTuple

from mlxd.daemon.cli.bench.workloads import Target, document

Work = Callable[[Target], float]


def digits(tokens: int) -> str:
    return "".join(random.choices(string.digits, k=tokens))


def timed(clients: int, work: Callable[[int], object]) -> float:
    def client(index: int) -> None:
        time.sleep(0.004 * index)  # a burst can overflow a server's listen queue
        work(index)

    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as threads:
        list(threads.map(client, range(clients)))
    return time.perf_counter() - began


def streams(count: int, tokens: int, prompt: Callable[[int], int] = lambda _: 30, **sampling: Any) -> Work:
    settings = {"max_tokens": tokens, "temperature": 1.0} | sampling
    return lambda target: timed(count, lambda index: target.ask(digits(prompt(index)), **settings))


def beside_a_stream(prompt: Callable[[], str], tokens: int, gap: bool) -> Work:
    """The time of the prompt, or else the stream's longest gap meanwhile."""

    def work(target: Target) -> float:
        times: list[float] = []
        with ThreadPoolExecutor(1) as threads:
            story = threads.submit(
                target.ask, "Write a long story.", None, times, max_tokens=tokens, temperature=0.7
            )
            while len(times) < 4 and not story.done():
                time.sleep(0.01)
            seconds = timed(1, lambda _: target.ask(prompt(), max_tokens=1))
            story.result()
        return max(later - earlier for earlier, later in pairwise(times)) if gap else seconds

    return work


def under_one_system_prompt(count: int, system: Callable[[], str], tokens: int) -> Work:
    def work(target: Target) -> float:
        shared = system()
        return timed(count, lambda index: target.ask(digits(10 + 7 * (index % 6)), shared, max_tokens=tokens))

    return work


def converse(target: Target, messages: list[dict[str, str]], question: str, tokens: int) -> None:
    messages.append({"role": "user", "content": question})
    reply = target.ask("", messages=messages, max_tokens=tokens, temperature=0.7, top_k=20)
    messages.append({"role": "assistant", "content": reply.text})


def team(target: Target) -> float:
    system = digits(8000)

    def agent(index: int) -> None:
        messages = [{"role": "system", "content": system}]
        for turn in range(4):
            converse(
                target, messages, digits(300 + 700 * ((index + turn) % 4)), 60 + 30 * ((3 * index + turn) % 4)
            )

    return timed(4, agent)


def follow_up(target: Target) -> float:
    messages: list[dict[str, str]] = []
    converse(target, messages, digits(100), 200)
    time.sleep(3)
    return timed(1, lambda _: converse(target, messages, "Why?", 1))


def second_client(target: Target) -> float:
    """The mean wait of short questions, asked one after the other while a long prompt is read."""
    waits = []
    with ThreadPoolExecutor(1) as threads:
        long = threads.submit(target.ask, digits(30_000), max_tokens=1)
        while time.sleep(random.uniform(0.2, 1)) or not long.done():
            waits.append(timed(1, lambda _: target.ask(digits(30), max_tokens=1)))
        long.result()
    return statistics.mean(waits)


def after_a_pause(target: Target) -> float:
    time.sleep(5)
    return timed(1, lambda _: target.ask("Hi", max_tokens=1))


def churn(target: Target) -> float:
    """The time of 1,000 tokens, at the rate of all requests together."""
    times: list[list[float]] = [[], [], []]
    with ThreadPoolExecutor(len(times)) as threads:
        streams = [
            threads.submit(target.ask, digits(2000), None, each, max_tokens=200, temperature=1.0)
            for each in times
        ]
        while not all(times) and not any(stream.done() for stream in streams):
            time.sleep(0.002)
        began, tokens = time.perf_counter(), -sum(map(len, times))
        while not all(stream.done() for stream in streams):
            tokens += target.ask(digits(25), max_tokens=6, temperature=1.0).tokens
        tokens += sum(stream.result().tokens for stream in streams)
    return 1000 * (time.perf_counter() - began) / tokens


class Race(NamedTuple):
    model: str
    title: str
    work: Work
    restart: bool = False  # the figure is that of a second server, which finds the first one's disk cache
    second_model: str | None = None  # the work is asked of this one, which is not loaded yet


def _words(count: int) -> Callable[[], str]:
    return lambda: document(count, 0)


RACES = {
    "stall": Race(
        "trained", "A stream's longest gap while 1,000 words arrive", beside_a_stream(_words(1000), 48, True)
    ),
    "agents": Race(
        "trained",
        "Four requests share a cold 600-word system prompt",
        under_one_system_prompt(4, _words(600), 1),
    ),
    "restart": Race(
        "trained",
        "1,000 words that were seen before a restart",
        lambda t: timed(1, lambda _: t.ask(document(1000, 0), max_tokens=1)),
        restart=True,
    ),
    "overhead": Race("letters-512", "32 streams of 512 tokens", streams(32, 512)),
    "sampler": Race("letters-151936", "8 streams with top-k and top-p", streams(8, 32, top_k=20, top_p=0.95)),
    "penalty": Race(
        "letters-151936",
        "8 streams with top-k and a presence penalty",
        streams(8, 48, top_k=20, presence_penalty=1.5),
    ),
    "logprobs": Race(
        "letters-151936",
        "4 greedy streams with five log probabilities a token",
        streams(4, 48, temperature=0, logprobs=True, top_logprobs=5),
    ),
    "churn": Race("large-cache", "1,000 tokens, as short requests join and leave three long streams", churn),
    "swap": Race(
        "trained", "First token of a second model, checked at an earlier load", after_a_pause, False, "copy"
    ),
    "swap-unseen": Race("trained", "The same for a model's first load ever", after_a_pause, False, "unseen"),
    "mac-prefill": Race("experts", "A prompt of 20,000 tokens", streams(1, 1, lambda _: 20_000)),
    "mac-dense": Race("dense", "A prompt of 3,000 tokens", streams(1, 1, lambda _: 3000)),
    "mac-latent": Race("latent", "A prompt of 14,000 tokens", streams(1, 1, lambda _: 14_000)),
    "mac-beside": Race(
        "experts", "20,000 tokens beside a stream", beside_a_stream(lambda: digits(20_000), 200, False)
    ),
    "mac-second": Race(
        "experts", "First token of a short question while 30,000 tokens are read", second_client
    ),
    "mac-team": Race("experts", "Four agents take four turns under an 8,000-token system prompt", team),
    "mac-labels": Race(
        "experts",
        "64 short prompts under one instruction",
        under_one_system_prompt(64, lambda: digits(200), 2),
    ),
    "mac-one": Race("experts", "One stream of 500 tokens that no draft helps", streams(1, 500)),
    "mac-eight": Race(
        "experts", "Eight such streams of 200 tokens", streams(8, 200, lambda index: 20 + 60 * index)
    ),
    "mac-follow": Race("dense", "First token of a chat's next turn, 3 s after a 200-token reply", follow_up),
}
