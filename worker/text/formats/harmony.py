"""Channels, as gpt-oss has them: each message has a header that names its channel and recipient.

Its template replays calls in another form than its model writes them, so this declaration fills in.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass

from ..steering.lark import ANY_TEXT, Lark
from .calls import Calls, Schemas
from .format import Format, Opening
from .json_calls import JsonArguments
from .markers import NAME

_THOUGHT = re.compile(r"(\S+)analysis(\S+)")
_CONSTRAIN = "<|constrain|>"


@dataclass(frozen=True)
class ChannelFormat(Format):
    channel: str = ""
    message: str = ""

    @classmethod
    def of(cls, format: Format) -> Format:
        """The format as channels, if that is what its thought and answer are."""
        match = format.thought and format.bridge and _THOUGHT.fullmatch(format.thought.open)
        if not match or format.answer.open != f"{match[1]}final{match[2]}":
            return format
        channel, message = match.groups()
        head = f" to=functions.{NAME}{channel}commentary json{message}"
        calls = Calls(JsonArguments(), head=head, bare=True)
        return cls(format.thought, format.answer, calls, format.bridge, channel=channel, message=message)

    @property
    def message_texts(self) -> tuple[str, ...]:
        return *super().message_texts, _CONSTRAIN

    def remark(self, text: str) -> str:
        return f"{self.channel}commentary{self.message}{text}{self.message_end}{self.bridge}"

    def _call_starts(self, tools: Collection[str]) -> list[str]:
        return [self.channel + "commentary"] if tools else []

    def answer_rule(self, lark: Lark, opening: Opening, value: str) -> str:
        if opening is Opening.ANSWER:
            return value
        kind = f'(" "? {lark.literal(_CONSTRAIN)} "json")?'
        return f"{lark.literal(self.channel + 'final')} {kind} {lark.literal(self.message)} {value}"

    def calls_rules(
        self, lark: Lark, opening: Opening, tools: Schemas, parallel: bool, optional: bool
    ) -> list[str]:
        commentary, text = lark.literal(self.channel + "commentary"), lark.text(ANY_TEXT) + "?"
        kind = f'(" "? {lark.literal(_CONSTRAIN)} "json" | " json")?'

        def call_rule(name: str) -> str:
            recipient = lark.quote(f" to=functions.{name}")
            header = f"({commentary} {recipient} | {recipient} {commentary}) {kind}"
            return f"{header} {lark.literal(self.message)} {lark.arguments(tools[name])}"

        call = lark.choice(map(call_rule, tools))
        if not optional:
            return [call]
        if opening is Opening.ANSWER:
            return [text]
        remark = (
            f"{commentary} {lark.literal(self.message)} {text} {lark.literal(self.message_end + self.bridge)}"
        )
        return [f"({remark})? ({call} | {self.answer_rule(lark, opening, text)})"]
