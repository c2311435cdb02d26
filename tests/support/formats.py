"""A small frontend for each output format, and ways to play a reply through it."""

import asyncio
import json
import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mlxd.protocol.events import Channel
from mlxd.protocol.generation import Chat, Generation, Message, Thinking
from mlxd.protocol.validation import check
from mlxd.worker.text.frontend import Frontend

from .checkpoint import Family, make_tokenizer
from .styles import Style

WIDTH = 520  # wider than the vocabulary, as most models' logits are


def write_tokenizer(folder: Path, tokenizer, **config) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast"} | config
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def write_family(folder: Path, family: Family, template: str | None) -> Path:
    tokenizer = make_tokenizer(family)
    return write_tokenizer(
        folder, tokenizer, eos_token=family.eos[0], bos_token=family.bos, chat_template=template
    )


def tokenize(frontend: Frontend, prompt, thinking=Thinking()) -> list[int]:  # noqa: B008
    return frontend.packed_tokens(prompt, thinking).tolist()


@dataclass
class Outcome:
    reply: object
    tokens: list[int] = field(default_factory=list)
    pieces: list = field(default_factory=list)

    def push(self, token, confidence=0.0):
        self.tokens.append(token)
        self.pieces += self.reply.push(token, confidence)

    def text(self, channel):
        return "".join(piece.text for piece in self.pieces if piece.channel is channel)

    def check(self):
        """Runs the checks of finished values, as the daemon does."""
        checks = [piece for piece in self.pieces if piece.channel is Channel.CHECK]
        assert checks
        for piece in checks:
            asyncio.run(check(*json.loads(piece.text)))

    @property
    def content(self):
        return self.text(Channel.CONTENT)

    @property
    def reasoning(self):
        return self.text(Channel.REASONING)

    @property
    def finish(self):
        return self.reply.finish

    @property
    def calls(self):
        """The whole calls."""
        calls, name, arguments = [], None, ""
        for piece in self.pieces:
            if piece.channel is Channel.CALL_NAME:
                name, arguments = piece.text, ""
            elif piece.channel is Channel.CALL_ARGUMENTS:
                arguments += piece.text
            elif piece.channel is Channel.CALL_END:
                calls.append((name, json.loads(arguments)))
        return calls


def allowed_tokens(reply) -> np.ndarray:
    mask = reply.allowed()
    if mask is None:
        return np.arange(WIDTH)
    assert mask.dtype == np.int32 and len(mask) == -(-WIDTH // 32)
    tokens = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))
    assert len(tokens) and tokens[-1] < WIDTH
    return tokens


class Player:
    """Stands where the engine does: picks tokens, within the reply's mask, and pushes them."""

    def __init__(self, style: Style, folder: Path) -> None:
        self.style = style
        self.frontend = Frontend(write_family(folder, style.family, style.template), WIDTH)
        self.tokenizer = make_tokenizer(style.family)
        self._marker = re.compile("(" + "|".join(map(re.escape, style.family.markers)) + ")")
        self._by_bytes = {self.frontend.token_bytes(token): token for token in range(WIDTH)}

    def ids(self, script: str, random=None) -> list[int]:
        """The usual tokens of a script, or any that spell it. "\\x1b" is a "<" that starts no marker."""
        tokens = []
        for index, part in enumerate(self._marker.split(script)):
            if index % 2:
                tokens.append(self.tokenizer.token_to_id(part))
            elif random is None:
                tokens += self.frontend.encode_text(part.replace("\x1b", "<"))
            else:
                data = part.replace("\x1b", "<").encode()
                while data:
                    size = random.choice([n for n in (1, 2, 3, 4) if data[:n] in self._by_bytes])
                    tokens.append(self._by_bytes[data[:size]])
                    data = data[size:]
        return tokens

    def start(
        self,
        thinking=Thinking(True),  # noqa: B008
        constraint=None,
        stop=(),
        messages=None,
        thinks=False,
        **chat,
    ) -> Outcome:
        chat = Chat(messages or (Message("user", "Hi"),), **chat)
        generation = Generation(chat, thinking=thinking, constraint=constraint, stop=stop, thinks=thinks)
        return Outcome(self.frontend.prepare(generation, 100_000).new_reply())

    def play(self, script: str, random=None, limit=None, confidence=0.0, **request) -> Outcome:
        """Follows the script. Where a mask forbids it, takes a forced token if any, or else skips ahead."""
        outcome, wanted = self.start(**request), self.ids(script, random)[::-1]
        while not outcome.finish and wanted and len(outcome.tokens) != limit:
            allowed = allowed_tokens(outcome.reply)
            if wanted[-1] in allowed:
                outcome.push(wanted.pop(), confidence)
            elif len(allowed) <= 2:
                outcome.push(int(allowed[0]), confidence)
            else:
                wanted.pop()
        outcome.pieces += outcome.reply.cut()
        return outcome

    def babble(self, seed: int, limit: int = 600, **request) -> Outcome:
        """A model that knows nothing, and leans towards the tokens that close things."""
        random, outcome = np.random.default_rng(seed), self.start(**request)
        weights = np.ones(WIDTH)
        weights[[self._by_bytes[bytes([byte])] for byte in b'"}],']] = 40
        weights[[self.tokenizer.token_to_id(marker) for marker in self.style.family.markers]] = 40
        weights[self.tokenizer.token_to_id(self.style.end)] = 400
        closers = [b"\n</parameter>", b"</think>", b"<tool_call>", *self.style.spelt_closers]
        pending = b""
        while not outcome.finish and len(outcome.tokens) < limit:
            allowed = allowed_tokens(outcome.reply)
            if not pending and len(allowed) > 300 and random.random() < 0.3:
                pending = closers[random.integers(len(closers))]
            if pending and self._by_bytes[pending[:1]] in allowed:
                token, pending = self._by_bytes[pending[:1]], pending[1:]
            else:
                odds = weights[allowed].cumsum()
                token, pending = int(allowed[odds.searchsorted(random.random() * odds[-1])]), b""
            outcome.push(token)
        outcome.pieces += outcome.reply.cut()
        return outcome
