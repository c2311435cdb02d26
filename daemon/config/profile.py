"""Fills what a request leaves open from the settings of the name that it asked for."""

import secrets
import time
from typing import Any, TypeVar, get_args

from msgspec import Struct
from msgspec.structs import replace

from ...protocol.generation import Chat, Effort, Generation, Message, Prompt, Sampling, Thinking
from .schema import ModelSettings

S = TypeVar("S", bound=Struct)


def with_defaults(generation: Generation, settings: ModelSettings) -> Generation:
    """The result has a seed and a date, so that a second worker would give the same reply."""
    prompt, thinking = prompt_defaults(generation.prompt, generation.thinking, settings)
    usual = settings.model_dump(include=set(Sampling.__struct_fields__))  # such as `top_k` and `seed`
    sampling = _fill(_fill(generation.sampling, **usual), seed=secrets.randbits(62))
    # A default that the client does not know of must not cut an answer short of its schema.
    stop = generation.stop or (() if generation.constraint else tuple(settings.stop))
    return _fill(
        replace(
            generation,
            prompt=prompt,
            sampling=sampling,
            thinking=thinking,
            thinks=bool(settings.thinking or settings.reasoning_effort or settings.thinking_budget),
            read_ahead=settings.read_ahead,
            stop=stop,
        ),
        max_tokens=settings.max_tokens,
        context=settings.context,
        speculate=None if settings.speculation else False,
    )


def prompt_defaults(prompt: Prompt, thinking: Thinking, settings: ModelSettings) -> tuple[Prompt, Thinking]:
    """The defaults that can change a prompt's tokens."""
    if not isinstance(prompt, Chat):
        return prompt, thinking
    if settings.system and not (prompt.messages and prompt.messages[0].role == "system"):
        prompt = replace(prompt, messages=(Message("system", settings.system), *prompt.messages))
    asked, own_kwargs = _with_kwargs(thinking, prompt.template_kwargs)
    usual, usual_kwargs = _with_kwargs(
        Thinking(settings.thinking, settings.reasoning_effort, settings.thinking_budget),
        settings.chat_template_kwargs,
    )
    thinking = _fill(
        _decide(asked, usual), steering=settings.thinking_steering, wrap_up=settings.thinking_wrap_up
    )
    return _fill(replace(prompt, template_kwargs=usual_kwargs | own_kwargs), date=time.time()), thinking


def _decide(asked: Thinking, usual: Thinking) -> Thinking:
    """Whether a reply thinks, and how much, is decided here alone. None leaves it to the template.

    A request that asks for thinking, or for an amount of it, takes nothing from its profile that prevents it.
    """
    if asked.effort is None and asked.budget is None and asked.enabled is not False:
        budget = None if asked.enabled and usual.budget == 0 else usual.budget
        asked = _fill(asked, enabled=usual.enabled, effort=usual.effort, budget=budget)
    is_on = asked.effort or (asked.budget and (usual.enabled or usual.effort))
    return _fill(asked, enabled=True if is_on else None)


def _with_kwargs(thinking: Thinking, kwargs: dict[str, Any]) -> tuple[Thinking, dict[str, Any]]:
    """Moves the template arguments that are other spellings of the switch and the effort to their fields."""
    rest = dict(kwargs)
    for name in ("thinking", "enable_thinking"):
        if isinstance(rest.get(name), bool):
            thinking = replace(thinking, enabled=rest.pop(name))
    if rest.get("reasoning_effort") in get_args(Effort):
        thinking = replace(thinking, effort=rest.pop("reasoning_effort"))
    elif rest.get("reasoning_effort") == "none":
        thinking = replace(thinking, enabled=False)
        del rest["reasoning_effort"]
    return thinking, rest


def _fill(record: S, **defaults: Any) -> S:
    return replace(record, **{key: value for key, value in defaults.items() if getattr(record, key) is None})
