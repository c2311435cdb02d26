"""A generation whose rendered prompt and raw reply the owner is watching."""

from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct

from ....protocol.events import Accepted, Delta, RequestEvent
from .stream import Stream


class Trace(Struct, frozen=True):
    id: str
    model: str
    part: Literal["prompt", "reply", "end"]
    choice: int
    text: bytes  # a token can end in the middle of a character


class WatchedStream(Stream):
    def __init__(self, watchers: list[Callable[[Trace], None]], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._watchers = watchers

    def deliver(self, event: RequestEvent) -> None:
        if isinstance(event, Accepted) and not self.prompt_tokens:  # a resumed reply is accepted again
            self._tell("prompt", event.prompt or b"")
        elif isinstance(event, Delta):
            self._tell("reply", event.raw or b"", event.choice)
        super().deliver(event)

    def close(self) -> None:
        super().close()
        error = f"\n{self._error.message}" if self._error else ""
        self._tell("end", (self.record().log_line() + error).encode(errors="replace"))

    def _tell(self, part: Literal["prompt", "reply", "end"], text: bytes, choice: int = 0) -> None:
        for watcher in self._watchers:
            watcher(Trace(self.id, self.model.name, part, choice, text))
