"""What is measured. Each workload speaks plain OpenAI chat, so it can time any server."""

import random
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import click

from ..client import Daemon

_SAMPLED = {"temperature": 0.7, "top_p": 0.9}
_HARMONY_HEADER = re.compile(r"(<\|end\|><\|start\|>assistant)?<\|channel\|>\w*(<\|message\|>)?")
_SUBJECTS = ("a beekeeper", "a train", "a map", "a glacier", "a violin", "a spy", "a fox", "a mill")
_WORDS = ("boat", "field", "letter", "night", "road", "bread", "school", "bird", "door", "rain", "town")
_CODE = """def restock(shelves, deliveries, minimum=5):
    for delivery in deliveries:
        if delivery["damaged"]:
            continue
        shelves[delivery["item"]] = shelves.get(delivery["item"], 0) + delivery["count"]
    low = sorted(item for item, count in shelves.items() if count < minimum)
    empty = sorted(item for item, count in shelves.items() if count == 0)
    return {"items": len(shelves), "low": low, "empty": empty}
"""
_PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "story": {"type": "string"}},
    "required": ["name", "age", "story"],
    "additionalProperties": False,
}
_CAST = {
    "type": "object",
    "properties": {"people": {"type": "array", "items": _PERSON, "minItems": 30}},
    "required": ["people"],
    "additionalProperties": False,
}


@dataclass(frozen=True)
class TimedReply:
    prompt_tokens: int
    tokens: int
    sent: float
    first_token: float
    ended: float
    text: str  # thoughts too


@dataclass(frozen=True)
class Target:
    """A running server, and how much to ask of it."""

    server: Daemon
    model: str
    prompt_words: int
    reply_tokens: int

    def ask(
        self, prompt: str, system: str | None = None, times: list[float] | None = None, **settings: Any
    ) -> TimedReply:
        """`times` gets the arrival of each piece of text."""
        messages = [{"role": "system", "content": system}] if system else []
        body = {
            "model": self.model,
            "messages": [*messages, {"role": "user", "content": prompt}],
            "max_tokens": self.reply_tokens,
            "temperature": 0,
            "chat_template_kwargs": {"enable_thinking": False},
        }
        sent, usage, text, times = time.perf_counter(), {}, "", [] if times is None else times
        for chunk in self.server.chat(body | settings):
            usage = chunk.get("usage") or usage
            for delta in (choice["delta"] for choice in chunk["choices"]):
                thought = delta.get("reasoning_content") or delta.get("reasoning") or ""
                if piece := thought + (delta.get("content") or ""):
                    text += piece
                    times.append(time.perf_counter())
        ended = time.perf_counter()
        first_token = times[0] if times else ended
        return TimedReply(usage["prompt_tokens"], usage["completion_tokens"], sent, first_token, ended, text)

    def greedy_text(self) -> str:
        """Thinking is on, since only mlxd can turn it off in a model whose template has no switch.

        White space is left out, as servers keep different amounts around a thought. So are gpt-oss's headers,
        which the peer passes on as text.
        """
        prompt, thinking = "Explain how a bicycle works.", {"enable_thinking": True}
        reply = self.ask(prompt, max_tokens=min(self.reply_tokens, 48), chat_template_kwargs=thinking)
        return "".join(_HARMONY_HEADER.sub("", reply.text).split())

    def warm_up(self) -> None:
        """Loads the model and compiles its kernels, so that no figure includes that time."""
        self.ask("Count to ten.", max_tokens=4)
        self.ask_all(["Count to ten.", "Name ten fruits."], max_tokens=4, **_SAMPLED)

    def ask_all(self, prompts: list[str], **settings: Any) -> list[TimedReply]:
        def ask(index: int) -> TimedReply:
            time.sleep(0.005 * index)  # a burst can overflow a server's listen queue
            return self.ask(prompts[index], **settings)

        with ThreadPoolExecutor(len(prompts)) as threads:
            return list(threads.map(ask, range(len(prompts))))


def _decode_rate(replies: list[TimedReply]) -> float:
    """Tokens per second after each stream's first token, summed over the streams."""
    if any(reply.tokens < 2 or reply.ended == reply.first_token for reply in replies):
        raise click.ClickException("the model ended a reply at once, or wrote no text")
    return sum((reply.tokens - 1) / (reply.ended - reply.first_token) for reply in replies)


def document(words: int, seed: int) -> str:
    return " ".join(random.Random(seed).choices(_WORDS, k=words))


def _prefill(target: Target) -> float:
    reply = target.ask(document(target.prompt_words, 0), max_tokens=1)
    return reply.prompt_tokens / (reply.ended - reply.sent)


def _cached(target: Target) -> float:
    system = document(target.prompt_words, 1)
    target.ask("Which word comes first?", system, max_tokens=1)
    reply = target.ask("Name the last word.", system, max_tokens=1)
    return 1000 * (reply.ended - reply.sent)


def _decode(target: Target) -> float:
    return _decode_rate([target.ask("Write a long story about a clockmaker who cannot sleep.")])


def _edit(target: Target) -> float:
    return _decode_rate([target.ask(f"Rename this function to refill.\n```python\n{_CODE}```")])


def _batch(target: Target) -> float:
    # The rate is over the whole batch's time, since a server may run the streams one after another.
    replies = target.ask_all([f"Write a long story about {s}." for s in _SUBJECTS], **_SAMPLED)
    seconds = max(reply.ended for reply in replies) - min(reply.sent for reply in replies)
    return sum(reply.tokens for reply in replies) / seconds


def _cast(target: Target, **settings: Any) -> float:
    prompts = [f"Invent 30 people for a novel about {s}. Give each a name, age and story." for s in _SUBJECTS]
    target.ask_all(prompts, max_tokens=1, **settings)  # so that the figure holds no prefill
    return _decode_rate(target.ask_all(prompts, **_SAMPLED, **settings))


def _cast_in_schema(target: Target) -> float:
    schema = {"name": "cast", "strict": True, "schema": _CAST}
    return _cast(target, response_format={"type": "json_schema", "json_schema": schema})


@dataclass(frozen=True)
class Workload:
    title: str
    measure: Callable[[Target], float]
    unit: str = "tokens/s"
    needs_schemas: bool = False  # a server that ignores a schema would post a figure for other work


WORKLOADS = {
    "prefill": Workload("Prefill, one long prompt", _prefill),
    "cached": Workload("First token, long prefix seen before", _cached, "ms"),
    "decode": Workload("Decode, one stream of prose", _decode),
    "edit": Workload("Decode, one code edit", _edit),
    "batch": Workload(f"Batch of {len(_SUBJECTS)} streams", _batch),
    "no-schema": Workload(f"Decode, {len(_SUBJECTS)} streams, no schema", _cast, needs_schemas=True),
    "schema": Workload(f"Decode, {len(_SUBJECTS)} streams, JSON schema", _cast_in_schema, needs_schemas=True),
}
