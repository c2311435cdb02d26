"""A conversation at the terminal."""

import os
import re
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
from .answer import Answer, ask
from .client import Daemon
from .display import aside
from .locate import served_name
from .question import Part, attach_named_files, is_dropped, read_typed_paths, user_message
from .ready import load_model

_QUOTES = '"""'
_COMMANDS = {
    "/clear": "Start over",
    "/image": "With FILE after it, add that image, PDF or text file to your next message",
    "/system": "Show the system prompt, or with TEXT after it, set it",
    "/think": "Think before each answer",
    "/nothink": "Answer at once",
    "/set": "With `parameter NAME VALUE` after it, set temperature, top_p, seed, stop or the like",
    "/show": "Show the model and the settings",
    "/load": "With MODEL after it, start over with that model",
    "/help": "Show this",
    "/bye": "Leave. So does Ctrl-D",
}
_PARAMETERS = ("temperature", "top_k", "top_p", "min_p", "seed", "stop", "num_predict")  # as in Ollama
_PARAMETERS += ("repeat_penalty", "repeat_last_n", "presence_penalty", "frequency_penalty")
_KEYS = f"""Enter sends, and Ctrl-C stops a reply. Up and Ctrl-R find earlier messages.
A pasted block is one message. To type several lines, use Alt-Enter or put them between {_QUOTES} marks."""


@dataclass
class ChatSession:
    daemon: Daemon
    request: dict[str, Any]
    system: str | None
    files: list[Part]  # for the next message
    turns: list[dict[str, Any]] = field(default_factory=list)
    _pasted: list[str] = field(default_factory=list)  # into the message that is being typed

    def run(self, keep_history: bool) -> None:
        session = PromptSession[str](
            ">>> ",
            prompt_continuation="... ",
            multiline=True,
            key_bindings=_key_bindings(self._pasted),
            history=_stored_history() if keep_history else InMemoryHistory(),
            output=create_output(sys.stderr),
        )
        aside(f"{self.request['model']}. /help lists the commands, and Ctrl-D leaves.")
        if self.files:
            self._keep(self.files)
        while True:
            try:
                self._pasted.clear()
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
            case ["/bye" | "/exit" | "/quit", *_]:
                raise EOFError
            case ["/help" | "/?", *_]:
                aside("".join(f"{name:10}{meaning}\n" for name, meaning in _COMMANDS.items()) + _KEYS)
            case ["/clear", *_]:
                self.turns, self.files = [], []
            case ["/image", *paths]:
                self._keep(self.files + (read_typed_paths(paths[0]) if paths else []))
            case ["/system"]:
                aside(self.system or "There is no system prompt.")
            case ["/system", prompt]:
                self.system = _unquoted(prompt)
            case ["/think" | "/nothink" as switch, *_]:
                self.request["think"] = switch == "/think"
            case ["/set" | "/show", rest] if rest.split()[0] in ("system", "think", "nothink"):
                self._take(f"/{rest}")
            case ["/set", rest] if rest.startswith("parameter "):
                self._set(*re.findall(r'"[^"]*"|\S+', rest)[1:])
            case ["/show", *_]:
                aside("\n".join(f"{key}: {value}" for key, value in self.request.items()))
            case ["/load", model]:
                self._load(model.strip())
            case [word, *_] if word in _COMMANDS:
                aside(f"{word}: {_COMMANDS[word]}.")
            case [word, *_] if re.fullmatch(r"/[\w-]+", word) and not os.path.exists(word):
                aside(f"There is no command {word}{suggestion(word, _COMMANDS)}. /help lists them.")
            case _:
                self._ask(_unquoted(text))

    def _keep(self, files: list[Part]) -> None:
        # To count tokens the server reads the files, so it refuses now what it would refuse later.
        self.daemon.post("/tokenize", {"model": self.request["model"], "messages": [user_message("", files)]})
        self.files = files
        aside(f"Files for your next message: {len(files)}. /image FILE adds one.")

    def _set(self, name: str = "", *values: str) -> None:
        if name not in _PARAMETERS or not values:
            raise click.ClickException(f"Give a value for one of {', '.join(_PARAMETERS)}.")
        number = int if values[0].lstrip("-").isdigit() else float
        try:
            value = [each.strip('"') for each in values] if name == "stop" else number(values[0])
        except ValueError:
            raise click.ClickException(f"{name} takes a number.") from None
        if name == "num_predict":  # of which -1 means no limit
            self.request["max_tokens"] = None if value == -1 else value
        else:
            self.request[name] = value
        aside(f"Set {name} to {value}.")

    def _load(self, reference: str) -> None:
        name = load_model(self.daemon, served_name(reference, self.daemon))["name"]
        self.request["model"], self.turns = self.daemon.choose_model(name)["id"], []
        aside(f"Starting over with {name}.")

    def _ask(self, text: str) -> None:
        vision = self.daemon.choose_model(self.request["model"])["vision"]
        named = attach_named_files(text, vision, self._pasted)
        answer, question = Answer(), user_message(text, self.files + named)
        self.files = []  # refused files are dropped too, or they would fail every later message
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


def _key_bindings(pasted: list[str]) -> KeyBindings:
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

    @keys.add(Keys.BracketedPaste)
    def paste(event: KeyPressEvent) -> None:
        if not is_dropped(text := re.sub(r"\r\n?", "\n", event.data)):
            pasted.append(text)
        elif text.startswith("/") and event.current_buffer.document.char_before_cursor.strip():
            text = f" {text}"  # or the path would run on from the word before it
        event.current_buffer.insert_text(text)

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
