"""A small frontend for each output format, how its models write, and ways to play a reply through it."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mlxd.protocol.events import Channel
from mlxd.protocol.generation import Chat, Generation, Message, Thinking
from mlxd.worker.frontend import Frontend

from .checkpoint import FAMILIES, Family, make_tokenizer

WIDTH = 520  # wider than the vocabulary, as most models' logits are
_TEMPLATES = Path(__file__).parent / "templates"


def _dumps(value) -> str:
    return json.dumps(value, ensure_ascii=False)


def _unquoted(value) -> str:
    return value if isinstance(value, str) else _dumps(value)


def _gemma(value) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else _dumps(value)


def _json_call(name, arguments) -> str:
    return f"<tool_call>\n{_dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def _xml_call(name, arguments) -> str:
    inner = "".join(f"<parameter={k}>\n{_unquoted(v)}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{inner}</function>\n</tool_call>"


def _glm_call(gap):
    def write(name, arguments):
        pairs = (
            f"<arg_key>{k}</arg_key>{gap}<arg_value>{_unquoted(v)}</arg_value>" for k, v in arguments.items()
        )
        return f"<tool_call>{name}{gap}{''.join(pair + gap for pair in pairs)}</tool_call>"

    return write


def _template(mentions: str, suffix: str = "") -> str:
    """Plain turns. `mentions` is what the format is told by."""
    return (
        "{# " + mentions + " #}{{ tools | tojson if tools }}"
        "{% for m in messages %}{{ m.role }}: {{ m.content }}"
        "{{ m.tool_calls | tojson if m.tool_calls }};{% endfor %}"
        "assistant:" + suffix
    )


@dataclass(frozen=True)
class Style:
    family: Family
    template: str
    call: Callable[[str, dict], str]
    thought: str = ""  # with {} for its text, through to the start of the answer
    answer: str = "{}"
    between_calls: str = "\n"

    @property
    def end(self) -> str:
        return self.family.eos[0]


def _own(name: str) -> str:
    return (_TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


_THINK = "<think>\n{}\n</think>\n\n"
GLM = Family(
    ("<|endoftext|>", "[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"),
    (*FAMILIES["qwen3"].plain, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    ("<|endoftext|>",),
)
LLAMA = Family(
    (
        "<|begin_of_text|>",
        "<|start_header_id|>",
        "<|end_header_id|>",
        "<|eot_id|>",
        "<|eom_id|>",
        "<|python_tag|>",
    ),
    (),
    ("<|eot_id|>",),
    "<|begin_of_text|>",
)
MISTRAL = Family(
    (
        *("<s>", "</s>", "[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[THINK]", "[/THINK]"),
        *("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CONTENT]"),
        *("[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    ),
    (),
    ("</s>",),
    "<s>",
)
NO_MARKERS = Family(FAMILIES["qwen3"].special, (), ("<|im_end|>",))

STYLES = {
    "qwen3": Style(FAMILIES["qwen3"], _own("qwen3"), _json_call, _THINK),
    "qwen3-spelt": Style(NO_MARKERS, _own("qwen3"), _json_call, _THINK),
    "qwen3.6": Style(FAMILIES["qwen3"], _own("qwen3.6"), _xml_call, "{}\n</think>\n\n"),
    "qwen3.6-spelt": Style(NO_MARKERS, _own("qwen3.6"), _xml_call, "{}\n</think>\n\n"),
    "glm4.5": Style(
        GLM, _template("<think> <arg_key></arg_key>\n"), _glm_call("\n"), "\n<think>{}</think>\n"
    ),
    "glm4.7": Style(GLM, _template("<arg_key>", "<think>"), _glm_call(""), "{}</think>", between_calls=""),
    "gemma4": Style(
        FAMILIES["gemma4"],
        _own("gemma4"),
        lambda name, arguments: f"<|tool_call>call:{name}{_gemma(arguments)}<tool_call|>",
        "<|channel>thought\n{}\n<channel|>",
        between_calls="",
    ),
    "harmony": Style(
        FAMILIES["harmony"],
        _own("harmony"),
        lambda name, arguments: (
            f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{_dumps(arguments)}"
        ),
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        "<|channel|>final<|message|>{}",
        "<|end|><|start|>assistant",
    ),
    "llama": Style(
        LLAMA,
        _template("<|start_header_id|>"),
        lambda name, arguments: _dumps({"name": name, "parameters": arguments}),
        between_calls="; ",
    ),
    "mistral": Style(
        MISTRAL,
        _template("[TOOL_CALLS] [CALL_ID] [ARGS]"),
        lambda name, arguments: f"[TOOL_CALLS]{name}[CALL_ID]abcdefgh0[ARGS]{_dumps(arguments)}",
        between_calls="",
    ),
    "ministral": Style(
        MISTRAL,
        _template("[TOOL_CALLS] [ARGS] [THINK]"),
        lambda name, arguments: f"[TOOL_CALLS]{name}[ARGS]{_dumps(arguments)}",
        "[THINK]{}[/THINK]",
        between_calls="",
    ),
    "mistral-list": Style(
        MISTRAL,
        _template("[TOOL_CALLS]"),
        lambda name, arguments: "[TOOL_CALLS]" + _dumps([{"name": name, "arguments": arguments}]),
        between_calls="",
    ),
}
THINKERS = [name for name, style in STYLES.items() if style.thought]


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

    def start(self, thinking=Thinking(True), constraint=None, stop=(), messages=None, **chat) -> Outcome:  # noqa: B008
        chat = Chat(messages or (Message("user", "Hi"),), **chat)
        generation = Generation(chat, thinking=thinking, constraint=constraint, stop=stop)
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
        closers = [b"\n</parameter>", b"</think>", b"<tool_call>"]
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
