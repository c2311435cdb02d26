"""A Messages request, and the generation that it asks for."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from ....protocol.errors import RequestError
from ....protocol.generation import Chat, Effort, Generation, Thinking, ToolCall
from ..body import B, Body, Items
from ..content import READABLE_HISTORY, OrUnknown, TextPart, parts_of
from ..conversation import Conversation, Part, ToolChoice
from ..fields import (
    CHAT_ONLY_FIELDS,
    MAX_MESSAGES,
    MAX_TOOLS,
    GenerationFields,
    SamplingFields,
    Stops,
    ThinkingFields,
    ToolName,
)
from ..openai.chat_request import ThinkingSwitch
from ..openai.options import ResponseFormat
from ..sealed import unseal
from ..wire import encode
from .content import ContentBlock, Thought, ToolDefinition, ToolResult, ToolUse

# Claude Code starts its system prompt with this line, which differs between conversations.
_BILLING_LINE = "x-anthropic-billing-header:"


class MessageParam(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Items[ContentBlock]

    def blocks(self, kind: type[B]) -> list[B]:
        return [] if isinstance(self.content, str) else [b for b in self.content if isinstance(b, kind)]

    @model_validator(mode="after")
    def _check_roles(self) -> Self:
        if (self.blocks(ToolResult) and self.role != "user") or (
            self.blocks(ToolUse) and self.role != "assistant"
        ):
            raise ValueError("`tool_use` belongs in an assistant message, `tool_result` in a user's")
        return self


class ToolUseChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: ToolName | None = None
    disable_parallel_tool_use: bool = False

    def choice(self) -> ToolChoice:
        parallel = not self.disable_parallel_tool_use
        if self.type != "tool":
            return ToolChoice("required" if self.type == "any" else self.type, None, parallel)
        if self.name is None:
            raise RequestError("tool_choice.name: Field required")
        return ToolChoice("required", self.name, parallel)


class ThinkingConfig(ThinkingSwitch):
    budget_tokens: int | None = None
    display: str | None = Field(
        default=None, description="`omitted`: the thought travels in the signature only"
    )


class OutputConfig(Body):
    effort: Effort | None = None
    format: ResponseFormat | None = None


class CountTokensRequest(GenerationFields, ThinkingFields):
    unsupported: ClassVar = CHAT_ONLY_FIELDS | {"mcp_servers": ([],)}

    messages: Annotated[Items[MessageParam], Field(min_length=1, max_length=MAX_MESSAGES), READABLE_HISTORY]
    system: str | Items[OrUnknown[TextPart]] = ""
    tools: Items[ToolDefinition] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: ToolUseChoice = Field(default_factory=ToolUseChoice)
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)

    def chat(self) -> Chat:
        own = [tool for tool in self.tools if not tool.is_built_in]
        # Anthropic's own tool search cannot run here, so the tools that it would find are all listed.
        defers = not any(tool.type.startswith("tool_search") for tool in self.tools)
        deferred = [tool.name for tool in own if defers and tool.defer_loading]
        conversation = Conversation([tool.tool() for tool in own], deferred)
        _add_system(conversation, parts_of(self.system))
        for turn in self.messages:
            _add_turn(conversation, turn)
        choice = self.tool_choice.choice()
        return conversation.chat(choice, self.chat_template_kwargs, conversation.ends_with_prefill)

    def thinking_settings(self) -> Thinking:
        return self._thinking(self.thinking and self.thinking.enabled, effort=self.output_config.effort)


class MessagesRequest(CountTokensRequest, SamplingFields):
    stop: Stops = Field(default=[], validation_alias=AliasChoices("stop_sequences", "stop"))
    output_format: ResponseFormat | None = None

    def generation(self) -> Generation:
        output_format = self.output_config.format or self.output_format
        return self.generation_for(
            self.chat(),
            thinking=self.thinking_settings(),
            constraint=output_format and output_format.constraint(),
            speculate=self.speculation,
        )


def _add_system(conversation: Conversation, parts: list[Part]) -> None:
    conversation.add("system", [*filter(None, map(_without_billing_line, parts))])


def _without_billing_line(part: Part) -> Part:
    if isinstance(part, str) and part.startswith(_BILLING_LINE):
        return part.partition("\n")[2].lstrip("\n")
    return part


def _add_turn(conversation: Conversation, turn: MessageParam) -> None:
    parts, results, uses = parts_of(turn.content), turn.blocks(ToolResult), turn.blocks(ToolUse)
    match turn.role:
        case "system":
            _add_system(conversation, parts)
        case "user":
            for result in results:
                conversation.add("tool", result.result(), call_id=result.tool_use_id)
            if parts or not results:
                conversation.add("user", parts, from_agent=bool(results))
        case "assistant":
            reasoning = "".join(block.thinking or unseal(block.signature) for block in turn.blocks(Thought))
            calls = [ToolCall(use.id, use.name, encode(use.input).decode()) for use in uses]
            conversation.add("assistant", parts, reasoning=reasoning, calls=calls)
