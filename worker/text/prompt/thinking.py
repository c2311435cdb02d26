"""Asks a template for thinking, for none, or for an effort, in its own terms."""

import re
from functools import partial
from typing import Any, get_args

from ....protocol.generation import Effort, Message, Thinking
from ..formats.format import Format
from .entries import ShapedTemplate, usual_switches

QUESTION = Message("user", "Hi")

_LEVELS: tuple[Effort, ...] = get_args(Effort)
_ON, _OFF = (True, "enabled", "on", "high"), (0, False, "disabled", "off", "none", "no_think")
_NO_LEVEL = "zqlevel"
# Tokens of thought for an effort that is lower than any level the template has. Higher ones have no limit.
_BUDGETS = {"minimal": 512, "low": 2048, "medium": 8192}


class ThinkingControls:
    """The template's switch for thinking and its levels of effort, found by trying its variables."""

    def __init__(self, shaped: ShapedTemplate, format: Format) -> None:
        self._template = shaped.template
        self._prompt = partial(shaped.sample, [QUESTION], ())
        self._switches = {on: usual_switches(on) for on in (True, False)}
        self.has_switch = self._prompt(self._switches[True]) != self._prompt(self._switches[False])
        if format.thought and not self.has_switch:
            self._find_switch(format)
        self._effort_variable, self.levels = self._find_levels()
        if self.levels and not self.has_switch:
            none = {self._effort_variable: "none"}
            takes_none = re.search("""["']none["']""", self._template.source) and self._prompt(none)
            self._switches[False] |= none if takes_none else self._effort_variables("low")

    def variables(self, thinking: Thinking) -> dict[str, Any]:
        if thinking.enabled is False:
            return self._switches[False]
        switches = self._switches[True] if thinking.enabled else {}
        return switches | self._effort_variables(thinking.effort)

    def budget(self, thinking: Thinking) -> int | None:
        """The most tokens that a thought may have."""
        if thinking.enabled is False:
            return 0  # not every template has a switch, and not every model heeds it
        if thinking.budget is not None or thinking.effort is None:
            return thinking.budget
        reach = max(_LEVELS.index(thinking.effort), _LEVELS.index("low"))
        has_level = any(level in self.levels for level in _LEVELS[: reach + 1])
        return None if has_level else _BUDGETS.get(thinking.effort)

    def _effort_variables(self, effort: Effort | None) -> dict[str, Any]:
        """The nearest level that the template has, or the higher of two."""
        if effort is None or not self.levels:
            return {}
        place = _LEVELS.index(effort)
        level = min(reversed(self.levels), key=lambda level: abs(_LEVELS.index(level) - place))
        return {self._effort_variable: level}

    def _find_switch(self, format: Format) -> None:
        """A variable that moves the end of the prompt to the other side of a thought."""

        def may_think(variables: dict[str, Any]) -> bool | None:
            prompt = self._prompt(variables)
            return format.may_think(format.opening(prompt)) if prompt else None

        usual = may_think({})
        for name in sorted(filter(re.compile("think|reason").search, self._template.variables)):
            for value in _OFF if usual else _ON:
                if may_think({name: value}) is (not usual):
                    self._switches[not usual][name] = value
                    self.has_switch = True
                    return

    def _find_levels(self) -> tuple[str, tuple[Effort, ...]]:
        on = self._switches[True]
        named = {level for level in _LEVELS if re.search(rf"""["']{level}["']""", self._template.source)}
        for name in sorted(filter(re.compile("effort|strength|level").search, self._template.variables)):
            unknown = self._prompt(on | {name: _NO_LEVEL})
            prompts = {level: self._prompt(on | {name: level}) for level in _LEVELS}
            if not unknown:
                levels = {level for level, prompt in prompts.items() if prompt}
            elif _NO_LEVEL in unknown.lower():
                levels = named | {"low", "medium", "high"}
            elif levels := {level for level, prompt in prompts.items() if prompt not in (unknown, "")}:
                # What the template does for any other word is a level too.
                usual = {level for level in named if prompts[level] == unknown}
                levels |= usual or {"medium" if "high" in levels else "high"}
            if levels:
                return name, tuple(level for level in _LEVELS if level in levels)
        return "", ()
