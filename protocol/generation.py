"""The neutral request that every dialect translates to. `None` means "use the default"."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

Effort = Literal["minimal", "low", "medium", "high", "xhigh", "max"]


class ToolCall(Struct, frozen=True):
    id: str
    name: str
    arguments: str  # JSON text


class Image(Struct, frozen=True):
    source: (
        str  # its file in base64 or as a `data:` URL. Any other address is fetched before a worker sees it
    )
    low_detail: bool = False
    at: int = 0  # where it lies in its message's content
    optional: bool = False  # if it cannot be read, a note takes its place


class Message(Struct, frozen=True):
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    name: str | None = None
    images: tuple[Image, ...] = ()

    def parts(self) -> list[str | Image]:
        """Its images, and the texts that are not empty, in order."""
        parts: list[str | Image] = []
        start = 0
        for image in self.images:
            parts += (self.content[start : image.at], image)
            start = image.at
        return [part for part in (*parts, self.content[start:]) if part != ""]

    def with_parts(self, parts: Iterable[str | Image], separator: str = "\n") -> "Message":
        """The separator goes between neighbouring texts. What goes around an image is up to the template."""
        texts, images, length = [], [], 0
        for are_images, run in groupby(parts, lambda part: isinstance(part, Image)):
            if are_images:
                images += [replace(image, at=length) for image in run if isinstance(image, Image)]
            else:
                texts.append(separator.join(map(str, run)))
                length += len(texts[-1])
        return replace(self, content="".join(texts), images=tuple(images))

    def with_images(self, replacements: Iterable[str | Image]) -> "Message":
        """Each image gives way to the next replacement, which may be a note."""
        if not self.images:
            return self
        others = iter(replacements)
        return self.with_parts(part if isinstance(part, str) else next(others) for part in self.parts())


class Tool(Struct, frozen=True):
    name: str
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False


class Chat(Struct, frozen=True, tag=True):
    """A conversation, rendered by the model's template."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()  # those that the model may call
    tool_choice: Literal["auto", "none", "required"] = "auto"
    required_tool: str | None = None  # narrows "required" to one tool
    parallel_tool_calls: bool = True
    continue_last: bool = False  # the reply carries on from the last, assistant, message
    template_kwargs: dict[str, Any] = {}
    date: float | None = None  # Unix time for templates that print it; fixed so a resumed prompt is the same
    listed_tools: tuple[Tool, ...] | None = None  # for the template, if messages have loaded or removed some

    @property
    def template_tools(self) -> tuple[Tool, ...]:
        return self.tools if self.listed_tools is None else self.listed_tools

    def with_images(self, replacements: Iterable[str | Image]) -> "Chat":
        others = iter(replacements)
        return replace(self, messages=tuple(message.with_images(others) for message in self.messages))


class RawText(Struct, frozen=True, tag=True):
    """A prompt with no template. Control tokens in it count as tokens, and all output is content."""

    text: str
    add_special_tokens: bool = True


class RawTokens(Struct, frozen=True, tag=True):
    tokens: list[int]


class SourceFile(Struct, frozen=True):
    name: str
    text: str


class Infill(Struct, frozen=True, tag=True):
    """A gap in a file for the model to fill. All output is content."""

    prefix: str
    suffix: str
    files: tuple[SourceFile, ...] = ()  # others of the project
    min_indent: int = 0  # the reply ends at a line with less


Prompt = Chat | RawText | RawTokens | Infill


class Sampling(Struct, frozen=True):
    temperature: float | None = None
    top_k: int | None = None  # 0 keeps every token
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] = {}
    seed: int | None = None  # the daemon picks one before a worker sees the request
    repetition_window: int | None = None  # the last tokens that the repetition penalty counts; None for all
    min_tokens: int = 0  # before this many, neither an end token nor a stop string ends the reply
    ignore_eos: bool = False  # no end token is ever sampled


class Thinking(Struct, frozen=True):
    enabled: bool | None = None
    effort: Effort | None = None
    budget: int | None = None
    steering: bool | None = None
    wrap_up: str | None = None  # said just before a forced close


class Constraint(Struct, frozen=True):
    """What the answer must match: a JSON schema as JSON text, a pattern, a JSON list or a grammar."""

    kind: Literal["json_schema", "regex", "choice", "lark"]
    source: str


class Sent(Struct, frozen=True):
    """What a choice had produced when its worker died."""

    tokens: list[int] = []
    confidences: list[float] = []


class Generation(Struct, frozen=True):
    prompt: Prompt
    sampling: Sampling = Sampling()
    thinking: Thinking = Thinking()
    constraint: Constraint | None = None
    max_tokens: int | None = None
    choices: int = 1
    stop: tuple[str, ...] = ()
    top_logprobs: int | None = None  # None: no log probabilities; 0: only the chosen token's
    prediction: str | None = None
    context: int | None = None  # a profile's limit, where it is below the worker's
    speculate: bool | None = None
    adapter: str | None = None  # the folder of one of `Load.adapters`. Only a profile sets it
    thinks: bool = False  # the profile says that the model thinks, whatever its template shows
    traced: bool = False  # report the prompt and the reply as raw text too
    read_ahead: bool = False  # the worker may prepare this chat's next turn
    sibling: bool = False  # a later prompt of one client request, which has no claim of its own to time
    resume: tuple[Sent, ...] = ()  # one per choice; replayed, and not sent again
