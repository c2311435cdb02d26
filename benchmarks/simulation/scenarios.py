"""What is measured in simulation. The report prints these figures, and the tests hold them to targets."""

from bisect import bisect_right
from dataclasses import replace
from itertools import accumulate
from operator import mul
from typing import Any

from mlxd.worker.plan.budget import SHORTEST_CONTEXT, context_for
from mlxd.worker.plan.spec import DrafterSpec

from .mac import Client, Mac
from .models import CURVES, HELD_OUT, MODELS, Architecture, working_set
from .runner import HEAD_SHARE

FIXED_CHUNK = 2048  # mlx-lm's
MTP = DrafterSpec("mtp", weight_share=0.1)


def on_curve(name: str) -> Architecture:
    """A model with plain attention, and the costs of that curve."""
    model = replace(MODELS["Qwen3-Coder-30B"], curve=(CURVES | HELD_OUT)[name])
    if name == "tiny":
        return replace(model, weights=0.001, vocabulary=512, heads=2, head_size=32, full=(1, 64))
    return model


def context(model: Architecture, gigabytes: int) -> int:
    length = context_for(model.spec().footprint, working_set(gigabytes), model.context)
    return length if length >= SHORTEST_CONTEXT else 0


def mlx_lm_context(model: Architecture, gigabytes: int) -> int:
    """The longest prompt that fits the working set when it is read in fixed chunks, with nothing cached."""
    footprint = model.spec().footprint

    def peak(length: int) -> int:
        workspace = model.workspace(1, min(length, FIXED_CHUNK), length, 1)
        return footprint.weight_bytes + footprint.row_bytes(length) + workspace

    return bisect_right(range(1, model.context + 1), working_set(gigabytes), key=peak)


def fixed_chunk_seconds(model: Architecture, tokens: int) -> float:
    ends = [*range(FIXED_CHUNK, tokens, FIXED_CHUNK), tokens]
    return sum(model.curve.seconds(1, (end - 1) % FIXED_CHUNK + 1, end) for end in ends)


def prefill_ratio(model: Architecture, gigabytes: int, tokens: int, full: bool, seed: int = 0) -> float:
    """The time of one long prompt, over that of fixed chunks with no limit on memory."""
    mac = Mac(model, gigabytes, seed=seed).warm_up()
    if full:
        mac.fill_prefix_cache()
    return mac.ask(mac.text(tokens), 1).seconds / fixed_chunk_seconds(model, tokens)


def start_stream(mac: Mac, prompt_tokens: int) -> Client:
    stream = mac.submit(mac.text(prompt_tokens), None)
    mac.run_until(lambda: len(stream.times) > 3)
    return stream


def seconds_for(mac: Mac, prompts: list[list[int]], max_tokens: int) -> float:
    """Until all of these, sent at once, are answered."""
    clients = [mac.submit(prompt, max_tokens) for prompt in prompts]
    mac.run_until(lambda: all(client.ended for client in clients))
    return max(client.seconds for client in clients)


def chats_beside_a_long_stream(model: Architecture, tokens: int, seed: int = 0, **settings: Any) -> float:
    """The seconds that 15 short chats take."""
    mac = Mac(model, seed=seed, **settings)
    start_stream(mac, tokens)
    return seconds_for(mac, [mac.text(40) for _ in range(15)], 60)


def streams_after_a_pair(model: Architecture, seed: int = 0, **settings: Any) -> float:
    """The seconds that 200 tokens take beside seven streams, once a pass of two rows has been timed."""
    mac = Mac(model, seed=seed, **settings).warm_up()
    for _ in range(3):
        mac.ask(mac.text(100), 60)
        seconds_for(mac, [mac.text(100), mac.text(100)], 60)
    for _ in range(7):
        start_stream(mac, 100)
    return mac.ask(mac.text(100), 200).seconds


def beside_a_stream(
    model: Architecture, tokens: int, seed: int = 0, noise: float = 0.02
) -> tuple[float, float]:
    """The ratio of `prefill_ratio` while a reply streams, and that stream's longest gap."""
    mac = Mac(model, seed=seed, noise=noise).warm_up()
    stream = start_stream(mac, 15)
    prompt = mac.ask(mac.text(tokens), 1)
    count = len(stream.times)
    mac.run_until(lambda: len(stream.times) > count)
    return prompt.seconds / fixed_chunk_seconds(model, tokens), stream.longest_gap


def draft_speed_ups(
    model: Architecture,
    acceptance: float,
    rows: int = 1,
    seed: int = 0,
    compile_seconds: float = 0.0,
    fading: float = 1.0,
) -> tuple[float, float]:
    """Over plain decoding with no head: the scheduler's speed, and that of the best fixed depth or none."""
    prompt, reply, curve = 2000, 2500, model.curve
    mac = Mac(model, drafter=MTP, seed=seed)
    mac.runner.acceptance, mac.runner.fading, mac.runner.compile_seconds = acceptance, fading, compile_seconds
    mac.warm_up()
    clients = [mac.submit(mac.text(prompt), reply) for _ in range(rows)]
    mac.run_until(lambda: all(client.times for client in clients))
    began, before = mac.runner.now, sum(len(client.tokens[0]) for client in clients)
    mac.run_until(lambda: any(client.ended for client in clients))
    speed = (sum(len(client.tokens[0]) for client in clients) - before) / (mac.runner.now - began)

    def fixed(depth: int) -> float:
        tokens = rows * sum(accumulate((acceptance * fading**at for at in range(depth)), mul, initial=1.0))
        drafting = depth * MTP.weight_share * curve.seconds(rows, 1, 0)
        verifying = curve.seconds(rows, depth + 1, prompt + reply // 2) * (1 + HEAD_SHARE * bool(depth))
        return tokens / (verifying + drafting + Mac.HOST_SECONDS)

    return speed / fixed(0), max(map(fixed, range(MTP.max_depth + 1))) / fixed(0)
