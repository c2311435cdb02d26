"""Each of the scheduler's heuristics, how to switch it off, and a scenario in which it should gain.

A heuristic is switched off by replacing a constant or a method, so the scheduler has no flags. A scenario
takes a seed and gives seconds. Its docstring is its cell in the report.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import mean
from unittest.mock import patch

from mlxd.worker.engine.scheduler.costs import Shape
from mlxd.worker.engine.scheduler.drafters import DraftSource, Offer
from mlxd.worker.engine.sequence import Sequence

from . import scenarios
from .mac import Mac
from .models import CURVES, MODELS
from .runner import extend, next_token
from .scenarios import MTP, on_curve, seconds_for, start_stream

_SEEDS = 4
_EXPERTS, _DENSE, _CPU = on_curve("experts"), on_curve("dense"), on_curve("cpu")


def latent_prompt(seed: int) -> float:
    """A prompt of 14,000 tokens on `latent`"""
    mac = Mac(on_curve("latent"), seed=seed).warm_up()
    return mac.ask(mac.text(14_000), 1).seconds


def latent_prompt_beside_a_stream(seed: int) -> float:
    """A prompt of 12,000 tokens beside a stream, on GLM-4.7-Flash"""
    mac = Mac(MODELS["GLM-4.7-Flash"], seed=seed).warm_up()
    start_stream(mac, 15)
    return mac.ask(mac.text(12_000), 1).seconds


def noisy_gap(seed: int) -> float:
    """A stream's longest gap beside a prompt, on `cpu` with dear attention and 10% noise"""
    model = replace(_CPU, curve=replace(_CPU.curve, pair=6e-6))
    return scenarios.beside_a_stream(model, 1000, seed, noise=0.1)[1]


def prompts_beside_a_stream(seed: int) -> float:
    """Ten prompts of 2,000 to 3,000 tokens, one by one beside a stream, on `experts`"""
    mac = Mac(_EXPERTS, seed=seed).warm_up()
    start_stream(mac, 15)
    return sum(mac.ask(mac.text(mac.random.randrange(2000, 3000)), 1).seconds for _ in range(10))


def burst(seed: int) -> float:
    """48 short prompts at once, on `experts`"""
    mac = Mac(_EXPERTS, seed=seed).warm_up()
    return seconds_for(mac, [mac.text(20 + 5 * (index % 9)) for index in range(48)], 2)


def long_prompt_among_short_ones(seed: int) -> float:
    """A prompt of 8,000 tokens and 40 of 3,000 at once, on `experts`"""
    mac = Mac(_EXPERTS, seed=seed).warm_up()
    long = mac.submit(mac.text(8000), 1)
    for _ in range(40):
        mac.submit(mac.text(3000), 1)
    mac.run_until(lambda: long.ended)
    return long.seconds


def reply_beside_a_prompt(seed: int) -> float:
    """Eight replies of 20 tokens beside a prompt of 40,000, on `experts`"""
    mac = Mac(_EXPERTS, seed=seed).warm_up()
    mac.submit(mac.text(40_000), 1)
    return seconds_for(mac, [mac.text(20) for _ in range(8)], 20)


def chats_beside_a_long_stream(seed: int) -> float:
    """15 short chats beside a stream of 30,000 tokens, on `experts`"""
    return scenarios.chats_beside_a_long_stream(_EXPERTS, 30_000, seed)


def padded_chats(seed: int) -> float:
    """15 short chats beside a first padded stream of 13,000 tokens, on `tiny` with 25% noise"""
    settings = {"noise": 0.25, "lacks": ["can_group"]}
    return scenarios.chats_beside_a_long_stream(on_curve("tiny"), 13_000, seed, **settings)


def streams_past_a_step(seed: int) -> float:
    """Eight padded streams on `step`, where two rows cost more than two passes"""
    return scenarios.streams_after_a_pair(on_curve("step"), seed, lacks=["can_group"])


def churn(seed: int) -> float:
    """20 short requests, one by one beside three padded streams of 6,000 tokens, on `experts`"""
    mac = Mac(_EXPERTS, seed=seed, lacks=["can_group"]).warm_up()
    for _ in range(3):
        start_stream(mac, 6000)
    return sum(mac.ask(mac.text(50), 8).seconds for _ in range(20))


def _reply(curve: str, seed: int, tokens: int, **runner: float) -> float:
    mac = Mac(on_curve(curve), drafter=MTP, seed=seed)
    for name, value in runner.items():
        setattr(mac.runner, name, value)
    return mac.warm_up().ask(mac.text(2000), tokens).seconds


def drafts_on_a_dip(seed: int) -> float:
    """1,500 tokens after 2,000 with 80% of drafts accepted, on `dip`"""
    return _reply("dip", seed, 1500, acceptance=0.8)


class _Guesser(DraftSource):
    """A drafter that needs no network, and knows how often it is right."""

    name = "guesser"

    def __init__(self, rate: float, seed: int) -> None:
        self._rate, self._random = rate, random.Random(seed)

    def draft(self, sequence: Sequence, depth: int) -> Offer | None:
        digest, drafts = extend(0, sequence.tokens.tolist())[-1], []
        for _ in range(depth):
            right = next_token(digest, sequence.sample_request(None).noise_stream)
            drafts.append(right + (self._random.random() >= self._rate))
            (digest,) = extend(digest, drafts[-1:])
        return self._offer(drafts, [self._rate] * depth)


def carried_drafts(seed: int, rate: float = 0.6, speculation: bool = True) -> float:
    """600 tokens with 60% accepted by a model that cannot replay, on `experts`"""
    mac = Mac(_EXPERTS, seed=seed, lacks=["can_undo"]).warm_up()
    mac.scheduler.speculator.drafters[:] = [_Guesser(rate, seed)] * speculation
    return mac.ask(mac.text(100), 600).seconds


def fading_drafts(seed: int) -> float:
    """1,500 tokens with 90%, then 27%, 8%... accepted, on `dense`"""
    return _reply("dense", seed, 1500, acceptance=0.9, fading=0.3)


def easy_and_hard_replies(seed: int) -> float:
    """Six replies of 200 tokens with 95% and 20% accepted by turns, on `experts`"""
    mac, seconds = Mac(_EXPERTS, drafter=MTP, seed=seed).warm_up(), 0.0
    for mac.runner.acceptance in (0.95, 0.2) * 3:
        seconds += mac.ask(mac.text(100), 200).seconds
    return seconds


def drafts_after_a_stall(seed: int) -> float:
    """300 tokens with 70% accepted, after a step stalled for a minute, on `dense`"""
    mac = Mac(_DENSE, drafter=MTP, seed=seed).warm_up()
    stream = start_stream(mac, 100)
    mac.run_until(lambda: len(stream.times) > 3)
    mac.runner.stall = 60
    mac.ask(mac.text(100), 1)
    mac.cancel(stream)
    return mac.ask(mac.text(100), 300).seconds


def gap_on_a_busy_machine(seed: int) -> float:
    """A stream's longest gap beside a prompt, once `dense` has become half as fast"""
    mac = Mac(_DENSE, seed=seed).warm_up()
    mac.ask(mac.text(2000), 200)
    slower = tuple((tokens, 2 * ms) for tokens, ms in _DENSE.curve.pass_ms)
    mac.runner._model = replace(_DENSE, curve=replace(_DENSE.curve, pass_ms=slower))
    stream = start_stream(mac, 15)
    mac.run_until(lambda: len(stream.times) > 50)
    mac.ask(mac.text(1000), 1)
    return stream.longest_gap


def drafts_on_a_changed_curve(seed: int) -> float:
    """1,000 tokens with 85% accepted, once `experts` has become `dip`"""
    mac = Mac(_EXPERTS, drafter=MTP, seed=seed).warm_up()
    mac.runner.acceptance = 0.85
    mac.ask(mac.text(100), 2000)
    mac.runner._model = replace(_EXPERTS, curve=CURVES["dip"])
    return mac.ask(mac.text(100), 1000).seconds


def _no_spare(host: object, group: tuple[object, int, int]) -> tuple[int, int]:
    return group[1:]


@dataclass(frozen=True)
class Heuristic:
    what: str
    target: str  # a constant or a method, under mlxd.worker.engine
    off: object  # what takes its place
    scenario: Callable[[int], float]

    def compare(self, seeds: int = _SEEDS) -> tuple[float, float]:
        """The scenario's mean seconds with the heuristic, and without it."""
        on = mean(map(self.scenario, range(seeds)))
        with patch(f"mlxd.worker.engine.{self.target}", self.off):
            return on, mean(map(self.scenario, range(seeds)))


HEURISTICS = {
    "widening": Heuristic("Widening a chunk alone", "scheduler.chunk_size._GAIN_ALONE", 1e9, latent_prompt),
    "latent-widening": Heuristic(
        "Widening beside streams",
        "scheduler.chunk_size._GAIN_BESIDE_STREAMS",
        1e9,
        latent_prompt_beside_a_stream,
    ),
    "overrun": Heuristic(
        "The standard error in a chunk beside streams", "scheduler.chunk_size._OVERRUN", math.inf, noisy_gap
    ),
    "whole-prompt": Heuristic(
        "Stretching a chunk to a whole prompt",
        "scheduler.chunk_size._WHOLE_PROMPT",
        1.1,
        prompts_beside_a_stream,
    ),
    "shared-prefill": Heuristic(
        "Prompts that share a pass",
        "scheduler.prefill.PrefillPlanner._best_merge",
        lambda _, first, *__: ([first], None),
        burst,
    ),
    "oldest-prompt": Heuristic(
        "Chunks for the oldest prompt",
        "scheduler.time_sharing._OLDEST_EVERY",
        math.inf,
        long_prompt_among_short_ones,
    ),
    "stream-share": Heuristic(
        "More than one step between chunks", "scheduler.time_sharing._STREAM_SHARE", 0, reply_beside_a_prompt
    ),
    "spare-slots": Heuristic("Spare rows in a group", "cache_manager.groups._with_spare", _no_spare, churn),
    "groups": Heuristic(
        "Groups of like length", "cache_manager.groups._MOST_PADDING", math.inf, chats_beside_a_long_stream
    ),
    "merge-doubt": Heuristic(
        "The standard error in a padded merge", "scheduler.costs._MOSTLY_PADDING", math.inf, padded_chats
    ),
    "merge-floor": Heuristic(
        "A merge's least saving", "scheduler.costs._LEAST_SAVING", -math.inf, streams_past_a_step
    ),
    "table": Heuristic(
        "The table, for a straight line", "scheduler.costs._TOKENS", (1, 2**32), drafts_on_a_dip
    ),
    "clipping": Heuristic("Clipping a timing's error", "scheduler.kalman._SLOW", 99, drafts_after_a_stall),
    "scale-drift": Heuristic(
        "Following the machine's load", "scheduler.kalman._SCALE_DRIFT", 0, gap_on_a_busy_machine
    ),
    "weight-drift": Heuristic(
        "Ageing the table", "scheduler.kalman._WEIGHT_DRIFT", 0, drafts_on_a_changed_curve
    ),
    "exploration": Heuristic(
        "Trying drafts that seem worse",
        "scheduler.speculator.Speculator._due",
        lambda *_: False,
        drafts_on_a_dip,
    ),
    "first-try": Heuristic("Trying a new width early", "scheduler.speculator._FIRST_TRY", 0, drafts_on_a_dip),
    "carry-price": Heuristic(
        "The price of carried tokens",
        "scheduler.speculator.Speculator._with_carry",
        lambda self, batch, offer, depth: self._costs.seconds(Shape(1, 1 + depth, batch.context)),
        carried_drafts,
    ),
    "depth-rates": Heuristic(
        "An acceptance rate for each depth", "scheduler.network_drafter._DEEPER_PRIOR", 1e9, fading_drafts
    ),
    "sequence-rates": Heuristic(
        "An acceptance factor for each sequence",
        "scheduler.network_drafter._SEQUENCE_PRIOR",
        1e9,
        easy_and_hard_replies,
    ),
}
