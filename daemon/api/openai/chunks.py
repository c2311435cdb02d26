"""What chat and text completions have in common: the envelope, usage and llama.cpp's timings."""

import time
from typing import Any, ClassVar

from ....protocol.events import Finished, Usage
from ..output import Output
from ..relay import Writer
from ..wire import data_event, encode
from .options import CompletionOptions


class ChunkWriter(Writer):
    id_prefix: ClassVar[str]
    chunk_object: ClassVar[str]
    whole_object: ClassVar[str]

    def __init__(self, options: CompletionOptions, prompts: int = 1) -> None:
        self._options = options
        self._choice_count = prompts * options.n
        self._usages: dict[int, Usage] = {}
        self._envelope: dict[str, Any] = {}
        self._head = b""

    def start(self, request_id: str, prompt_tokens: int) -> bytes:
        self._envelope = {
            "id": f"{self.id_prefix}-{request_id}",
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": self._options.model,
        }
        no_usage = {"usage": None} if self._options.stream_options.include_usage else {}
        # Every chunk starts alike, so that part is encoded once.
        self._head = b'data: %b,"choices":[' % encode(self._envelope | no_usage)[:-1]
        return b""

    def chunk(self, choice: dict[str, Any]) -> bytes:
        return b"%b%b]}\n\n" % (self._head, encode(choice))

    def last_chunk(self, choice: dict[str, Any], finished: Finished) -> bytes:
        """The chunk that ends a choice. The last of them carries the timings."""
        self._usages[choice["index"]] = finished.usage
        if len(self._usages) < self._choice_count:
            return self.chunk(choice)
        return b'%b%b],"timings":%b}\n\n' % (self._head, encode(choice), encode(self._totals()["timings"]))

    def end(self) -> bytes:
        if not self._options.stream_options.include_usage:
            return b"data: [DONE]\n\n"
        return data_event(self._envelope | {"choices": []} | self._totals()) + b"data: [DONE]\n\n"

    def completion(self, choices: list[dict[str, Any]], outputs: list[Output]) -> dict[str, Any]:
        self._usages = {output.choice: output.finished.usage for output in outputs if output.finished}
        return self._envelope | {"object": self.whole_object, "choices": choices} | self._totals()

    def _totals(self) -> dict[str, Any]:
        n, usages = self._options.n, [self._usages[index] for index in range(self._choice_count)]
        total = Usage.of_choices(usages)
        # A prompt counts once however many choices share it.
        prompts = [Usage.of_choices(usages[start : start + n]) for start in range(0, len(usages), n)]
        total.prompt_tokens = sum(prompt.prompt_tokens for prompt in prompts)
        total.cached_tokens = sum(prompt.cached_tokens for prompt in prompts)
        return {"usage": _usage(total), "timings": timings(total, self._choice_count)}


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {
            "reasoning_tokens": usage.reasoning_tokens,
            "accepted_prediction_tokens": usage.accepted_prediction_tokens,
            "rejected_prediction_tokens": usage.rejected_prediction_tokens,
        },
    }


def timings(usage: Usage, choices: int) -> dict[str, Any]:
    read = usage.prompt_tokens - usage.cached_tokens
    decoded = max(0, usage.completion_tokens - choices)  # a first token's time is the prompt's
    return {
        "cache_n": usage.cached_tokens,
        "prompt_n": read,
        **_speed("prompt", read, usage.prompt_seconds),
        "predicted_n": usage.completion_tokens,
        **_speed("predicted", decoded, usage.decode_seconds),
        "draft_n": usage.drafted_tokens,
        "draft_n_accepted": usage.accepted_drafts,
    }


def _speed(phase: str, tokens: int, seconds: float) -> dict[str, float]:
    return {
        f"{phase}_ms": 1000 * seconds,
        f"{phase}_per_token_ms": 1000 * seconds / tokens if tokens else 0.0,
        f"{phase}_per_second": tokens / seconds if seconds else 0.0,
    }
