"""Fills what a request leaves open from the settings of the name that it asked for."""

import secrets
import time
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from ...protocol.generation import Chat, Generation, Prompt, Thinking
from .schema import ModelSettings

S = TypeVar("S", bound=Struct)


def with_defaults(generation: Generation, settings: ModelSettings) -> Generation:
    """The result has a seed and a date, so that a second worker would give the same reply."""
    prompt, thinking = prompt_defaults(generation.prompt, generation.thinking, settings)
    sampling = _fill(
        generation.sampling,
        temperature=settings.temperature,
        top_k=settings.top_k,
        top_p=settings.top_p,
        min_p=settings.min_p,
        repetition_penalty=settings.repetition_penalty,
        presence_penalty=settings.presence_penalty,
        frequency_penalty=settings.frequency_penalty,
        seed=secrets.randbits(62),
    )
    return _fill(
        replace(generation, prompt=prompt, sampling=sampling, thinking=thinking),
        max_tokens=settings.max_tokens,
        context=settings.context,
        speculate=None if settings.speculation else False,
    )


def prompt_defaults(prompt: Prompt, thinking: Thinking, settings: ModelSettings) -> tuple[Prompt, Thinking]:
    """The defaults that can change a prompt's tokens."""
    if not isinstance(prompt, Chat):
        return prompt, thinking
    own = prompt.template_kwargs
    # Switch, effort and budget are one wish: a request's effort must not meet the name's "off" or budget.
    has_amount = thinking.effort is not None or thinking.budget is not None or "reasoning_effort" in own
    switch = own.get("enable_thinking", thinking.enabled)
    if not has_amount and switch is None:
        thinking = _fill(thinking, enabled=settings.thinking)
    if not has_amount and switch is not False:
        thinking = _fill(thinking, effort=settings.reasoning_effort, budget=settings.thinking_budget)
    thinking = _fill(thinking, steering=settings.thinking_steering, wrap_up=settings.thinking_wrap_up)
    prompt = replace(prompt, template_kwargs=settings.chat_template_kwargs | own)
    return _fill(prompt, date=time.time()), thinking


def _fill(record: S, **defaults: Any) -> S:
    return replace(record, **{key: value for key, value in defaults.items() if getattr(record, key) is None})
