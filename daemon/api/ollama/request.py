"""Ollama's chat and generate requests, and the generations that they ask for."""

import math
import re
from abc import abstractmethod
from collections import defaultdict, deque
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field

from ....protocol.errors import RequestError
from ....protocol.generation import Chat, Constraint, Generation, Image, Infill, Prompt, RawText, ToolCall
from ..body import Body, Items
from ..content import READABLE_HISTORY
from ..conversation import Conversation, Part, ToolChoice
from ..fields import (
    ANY_JSON_OBJECT,
    CHAT_ONLY_FIELDS,
    FOREIGN_FIELDS,
    MAX_COUNT,
    MAX_MESSAGES,
    MAX_TOOLS,
    NUMBER,
    REPLY_LIMIT_NAMES,
    EffortOrNone,
    GenerationFields,
    SamplingFields,
    ThinkingFields,
    TopLogprobs,
    schema_constraint,
)
from ..openai.chat_request import Function, PastCall
from .context import Context, unpack

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_TERM = re.compile(r"([0-9]+\.?[0-9]*|\.[0-9]+)(ns|us|µs|ms|s|m|h|$)")


def _seconds(value: Any) -> Any:
    """A Go duration such as "1h30m", or a bare number of seconds."""
    if not isinstance(value, str):
        return value
    digits = value.removeprefix("-")
    terms = _TERM.findall(digits) if len(digits) <= 64 else []
    if not terms or "".join(number + unit for number, unit in terms) != digits:
        raise ValueError('give seconds or a duration such as "5m"')
    seconds = math.fsum(float(number) * _SECONDS[unit or "s"] for number, unit in terms)
    return seconds if digits == value else -seconds


KeepAlive = Annotated[
    float,
    Field(allow_inf_nan=False),
    BeforeValidator(_seconds, json_schema_input_type=float | str),
    Field(description='Seconds, or a duration such as "5m". Negative: for ever'),
]


def _reply_limit(num_predict: int) -> int | None:
    return MAX_COUNT if num_predict < 0 else num_predict or None


class Options(SamplingFields):
    """Options that size Ollama's runner (`num_ctx`, `num_gpu` and their like) are ignored."""

    unsupported: ClassVar = CHAT_ONLY_FIELDS

    max_tokens: Annotated[int, Field(le=MAX_COUNT), NUMBER, AfterValidator(_reply_limit)] | None = Field(
        default=None,
        validation_alias=AliasChoices("num_predict", *REPLY_LIMIT_NAMES),
        description="Below 0: no limit",
    )


class OllamaFields(GenerationFields, ThinkingFields):
    unsupported: ClassVar = FOREIGN_FIELDS

    stream: bool = True
    think: bool | EffortOrNone | None = None
    format: Literal["", "json"] | dict[str, Any] = ""
    options: Options = Field(default_factory=Options)
    keep_alive: KeepAlive | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0

    @abstractmethod
    def prompt(self) -> Prompt | None:
        """None where the request only loads or unloads the model."""

    def generation(self, prompt: Prompt) -> Generation:
        think = self.think
        return self.options.generation_for(
            prompt,
            thinking=self._thinking(effort=think) if isinstance(think, str) else self._thinking(think),
            constraint=self._constraint(),
            top_logprobs=self.top_logprobs if self.logprobs else None,
            speculate=self.speculation,
        )

    def _constraint(self) -> Constraint | None:
        if isinstance(self.format, dict):
            return schema_constraint(self.format)
        return ANY_JSON_OBJECT if self.format else None


def _lower(role: Any) -> Any:
    return role.lower() if isinstance(role, str) else role


class OllamaMessage(Body):
    role: Annotated[
        Literal["system", "developer", "user", "assistant", "tool", "thinking"], BeforeValidator(_lower)
    ]
    content: str = ""
    thinking: str = ""
    images: Items[str] = []
    tool_calls: Items[PastCall] = []
    tool_name: str | None = None
    tool_call_id: str | None = None


class OllamaTool(Body):
    function: Function  # Ollama does not read `type`, and Go clients leave it empty


class OllamaChatRequest(OllamaFields):
    messages: Annotated[Items[OllamaMessage], Field(max_length=MAX_MESSAGES), READABLE_HISTORY] = []
    tools: Items[OllamaTool] = Field(default=[], max_length=MAX_TOOLS)

    def prompt(self) -> Chat | None:
        if not self.messages:
            return None
        conversation = Conversation([tool.function.tool() for tool in self.tools])
        unanswered, thought = _OpenCalls([]), ""
        for turn, message in enumerate(self.messages):
            parts = _parts(message.content, message.images)
            match message.role:
                case "system" | "developer" | "user":
                    conversation.add(message.role, parts)
                case "assistant":
                    past = enumerate(message.tool_calls)
                    calls = [call.function.call(call.id or f"call_{turn}_{index}") for index, call in past]
                    conversation.add("assistant", parts, reasoning=message.thinking or thought, calls=calls)
                    unanswered = _OpenCalls(calls)
                case "tool":
                    call_id = message.tool_call_id or unanswered.answer(message.tool_name)
                    conversation.add("tool", parts, message.tool_name, call_id)
            # Continue sends a thought as a message of its own, before the answer.
            thought = thought + message.content if message.role == "thinking" else ""
        return conversation.chat(ToolChoice(), self.chat_template_kwargs, conversation.ends_with_prefill)


class OllamaGenerateRequest(OllamaFields):
    unsupported: ClassVar = FOREIGN_FIELDS | {"template": ("",)}

    text: str = Field(default="", alias="prompt")
    suffix: str = Field(default="", description="The text after the gap that the model is to fill")
    system: str = ""
    raw: bool = False
    images: Items[str] = []
    context: Items[int] = Field(default=[], description="From the last line of the reply to continue")

    @cached_property
    def _earlier(self) -> Context:
        context = unpack(self.context)
        return Context(self.system or context.system, context.turns)

    def prompt(self) -> Prompt | None:
        if self.suffix:
            if self.system or self.context or self.images:
                raise RequestError(
                    "`suffix` uses no template, so it cannot take `system`, `context` or `images`"
                )
            return Infill(self.text, self.suffix)
        if not self.text and not self.images:
            return None
        if self.raw and self.images:
            raise RequestError("Could not process image: `raw` uses no template, so it has no place for one")
        if self.raw and (self.system or self.context):
            raise RequestError("`raw` uses no template, so it cannot take `system` or `context`")
        if self.raw:
            return RawText(self.text)
        conversation = Conversation()
        conversation.add("system", [self._earlier.system] if self._earlier.system else [])
        for prompt, response in self._earlier.turns:
            conversation.add("user", [prompt])
            conversation.add("assistant", [response])
        conversation.add("user", _parts(self.text, self.images))
        return conversation.chat(ToolChoice(), self.chat_template_kwargs)

    def context_after(self, response: str) -> list[int]:
        return Context(self._earlier.system, (*self._earlier.turns, (self.text, response))).pack()


class _OpenCalls:
    """Ollama's results name their tool at most, and templates want the call's id."""

    def __init__(self, calls: list[ToolCall]) -> None:
        self._ids: defaultdict[str | None, deque[str]] = defaultdict(deque)
        for call in calls:
            self._ids[None].append(call.id)
            self._ids[call.name].append(call.id)

    def answer(self, tool_name: str | None) -> str | None:
        ids = self._ids[tool_name or None]
        return ids.popleft() if ids else None


def _parts(text: str, images: list[str]) -> list[Part]:
    return [*map(Image, images), text]  # Ollama's order, and the one that most models were trained on
