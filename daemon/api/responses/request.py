"""A Responses request, and the generation that it asks for."""

from itertools import takewhile
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from ....protocol.generation import Generation
from ..body import Body, Items
from ..content import READABLE_HISTORY
from ..conversation import Conversation, ToolChoice
from ..fields import (
    CHAT_ONLY_FIELDS,
    MAX_COUNT,
    MAX_TOOLS,
    REPLY_LIMIT_NAMES,
    GenerationFields,
    ReplyLimit,
    SamplingFields,
    ThinkingFields,
    ToolName,
    TopLogprobs,
)
from ..openai.options import ResponseFormat
from .items import MAX_ITEMS, ConfigurationUpdate, Item, MessageItem, ReasoningConfig, ToolsItem, add_items
from .tools import HostedTool, Toolbox, ToolSpec, without_hosted

# OpenAI's limits.
Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]], Field(max_length=16)
]


class NamedTool(Body):
    type: Literal["function", "custom"]
    name: ToolName
    namespace: str | None = None


class ToolSubset(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[Items[NamedTool], BeforeValidator(without_hosted)]


class TextFormat(ResponseFormat):
    name: str | None = None
    strict: bool | None = None


class TextConfig(Body):
    format: TextFormat | None = None


class ResponsesRequest(GenerationFields, SamplingFields, ThinkingFields):
    unsupported: ClassVar = CHAT_ONLY_FIELDS | {
        "background": (False,),
        "conversation": (),
        "prompt": (),
    }

    input: str | Annotated[Items[Item], Field(max_length=MAX_ITEMS), READABLE_HISTORY] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_tokens: ReplyLimit | None = Field(
        default=None, validation_alias=AliasChoices("max_output_tokens", *REPLY_LIMIT_NAMES)
    )
    tools: Items[ToolSpec] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | NamedTool | ToolSubset = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = Field(default_factory=TextConfig)
    reasoning: ReasoningConfig = Field(default_factory=ReasoningConfig)
    include: Items[str] = []
    top_logprobs: TopLogprobs = 0
    truncation: Literal["auto", "disabled"] = Field(
        default="disabled", description="Nothing is ever dropped: a prompt that does not fit is refused"
    )
    metadata: Metadata = {}

    def items(self) -> list[Item]:
        return [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    def toolbox(self, items: list[Item]) -> Toolbox:
        return Toolbox(self.tools + _specs_in(items))

    def generation(self, items: list[Item], toolbox: Toolbox) -> Generation:
        # Tools that come before any message are as good as those in `tools`.
        leading = [*takewhile(lambda item: item.type == "additional_tools", items)]
        specs = self.tools + _specs_in(leading)
        # A hosted tool search cannot run here, so the tools that it would find are all listed.
        hosted_search = any(isinstance(spec, HostedTool) and spec.type == "tool_search" for spec in specs)
        conversation = Conversation(toolbox.tools(specs), [] if hosted_search else toolbox.deferred(specs))
        conversation.add("system", [self.instructions] if self.instructions else [])
        add_items(conversation, items[len(leading) :], toolbox)
        effort = self.reasoning.effort
        for item in items:
            if isinstance(item, ConfigurationUpdate):
                effort = item.reasoning.effort or effort
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        return self.generation_for(
            conversation.chat(self._choice(toolbox), self.chat_template_kwargs),
            thinking=self._thinking(effort=effort),
            constraint=self.text.format.constraint() if self.text.format else None,
            top_logprobs=self.top_logprobs if wants_logprobs else None,
            speculate=self.speculation,
        )

    def echo(self) -> dict[str, Any]:
        """The settings that a response repeats. Its tools are those that the model was given."""
        repeated = {"model", "instructions", "previous_response_id", "store", "truncation", "metadata"}
        repeated |= {"temperature", "top_p", "top_logprobs", "tool_choice", "parallel_tool_calls"}
        tools = [tool for tool in self.tools if not isinstance(tool, HostedTool)]
        text_format = self.text.format or TextFormat(type="text")
        return self.model_dump(include=repeated) | {
            "tools": [tool.model_dump(exclude_none=True) for tool in tools],
            "text": {"format": text_format.model_dump(by_alias=True, exclude_none=True)},
            "reasoning": {"effort": self.reasoning.effort, "summary": self.summary},
            "max_output_tokens": None if self.max_tokens == MAX_COUNT else self.max_tokens,
        }

    @property
    def summary(self) -> str | None:
        return None if self.reasoning.summary == "none" else self.reasoning.summary

    def _choice(self, toolbox: Toolbox) -> ToolChoice:
        parallel = self.parallel_tool_calls
        match self.tool_choice:
            case NamedTool(name=name, namespace=namespace):
                return ToolChoice("required", toolbox.prompt_name(name, namespace), parallel)
            case ToolSubset(mode=mode, tools=allowed):
                names = [toolbox.prompt_name(tool.name, tool.namespace) for tool in allowed]
                return ToolChoice(mode, None, parallel, names)
            case mode:
                return ToolChoice(mode, None, parallel)


def _specs_in(items: list[Item]) -> list[ToolSpec]:
    return [tool for item in items if isinstance(item, ToolsItem) for tool in item.tools]
