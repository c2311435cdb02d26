"""A conversation at the terminal."""

import sys
from dataclasses import dataclass, field
from typing import Any

import click
from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output

from ..config.file import suggestion
from ..home import Home
from .answer import Answer, aside, ask
from .client import Daemon
from .display import printable
from .question import read_typed_paths, user_message

_QUOTES = '"""'
_COMMANDS = {
    "/clear": "Start over",
    "/image": "With FILE after it, add that picture to your next message",
    "/system": "Show the system prompt, or with TEXT after it, set it",
    "/think": "Think before each answer",
    "/nothink": "Answer at once",
    "/help": "Show this",
    "/bye": "Leave. So does Ctrl-D",
}
_KEYS = f"""Enter sends, and Ctrl-C stops a reply. Up and Ctrl-R find earlier messages.
A pasted block is one message. To type several lines, use Alt-Enter or put them between {_QUOTES} marks."""


@dataclass
class ChatSession:
    daemon: Daemon
    request: dict[str, Any]
    system: str | None
    images: list[bytes]  # for the next message
    turns: list[dict[str, Any]] = field(default_factory=list)

    def run(self, keep_history: bool) -> None:
        session = PromptSession[str](
            ">>> ",
            prompt_continuation="... ",
            multiline=True,
            key_bindings=_key_bindings(),
            history=_stored_history() if keep_history else InMemoryHistory(),
            output=create_output(sys.stderr),
        )
        aside(f"{printable(self.request['model'])}. /help lists the commands, and Ctrl-D leaves.")
        while True:
            try:
                self._take(session.prompt())
            except EOFError:
                return
            except KeyboardInterrupt:
                pass
            except click.ClickException as error:
                error.show()

    def _take(self, text: str) -> None:
        match text.split(maxsplit=1):
            case []:
                pass
            case ["/bye" | "/exit" | "/quit"]:
                raise EOFError
            case ["/help" | "/?"]:
                aside("".join(f"{name:10}{meaning}\n" for name, meaning in _COMMANDS.items()) + _KEYS)
            case ["/clear"]:
                self.turns, self.images = [], []
            case ["/image", *paths]:
                self.images += read_typed_paths(paths[0]) if paths else []
                aside(f"Pictures for your next message: {len(self.images)}. /image FILE adds one.")
            case ["/system"]:
                aside(printable(self.system or "There is no system prompt."))
            case ["/system", prompt]:
                self.system = _unquoted(prompt)
            case ["/think" | "/nothink" as switch]:
                self.request["think"] = switch == "/think"
            case [word] if word.startswith("/") and word[1:].isalpha():
                aside(f"There is no command {word}{suggestion(word, _COMMANDS)}. /help lists them.")
            case _:
                self._ask(_unquoted(text))

    def _ask(self, text: str) -> None:
        answer, question = Answer(), user_message(text, self.images)
        self.images = []  # refused images are dropped too, or they would fail every later message
        try:
            ask(self.daemon, self.request, self.system, [*self.turns, question], answer, show=True)
            aside("{predicted_n} tokens, {predicted_per_second:.1f} a second".format_map(answer.timings))
        except KeyboardInterrupt:
            aside(
                "\nStopped." if answer.content else "\nStopped. That message is left out of the conversation."
            )
            if not answer.content:
                return
        said = {"role": "assistant", "content": answer.content, "reasoning_content": answer.reasoning}
        self.turns += [question, said]


def _key_bindings() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter")
    def send(event: KeyPressEvent) -> None:
        # Where the terminal does not mark a paste, its next line is already waiting.
        pasting = any(press.key != Keys.CPRResponse for press in event.key_processor.input_queue)
        text = event.current_buffer.text
        if pasting or (text.startswith(_QUOTES) and text.count(_QUOTES) % 2):
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def add_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return keys


def _unquoted(text: str) -> str:
    inner = text.strip()
    if inner.startswith(_QUOTES) and inner[3:].endswith(_QUOTES):
        return inner[3:-3].strip("\n")
    return text


def _stored_history() -> History:
    home = Home.find()
    home.create()
    home.history.touch(0o600)
    return FileHistory(home.history)
