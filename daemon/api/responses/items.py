"""The input items of a Responses request, and the conversation that they add up to."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ....protocol.generation import ToolCall
from ..body import Body, Items
from ..content import OrUnknown, TextPart, Unknown, parts_of
from ..conversation import Conversation, Part, ToolChange
from ..fields import MAX_MESSAGES, MAX_TOOLS, EffortOrNone, ToolName
from ..openai.chat_request import MessageContent
from ..sealed import unseal
from ..wire import encode
from .tools import Toolbox, ToolSpec

MAX_ITEMS = 2 * MAX_MESSAGES  # a thought, a text and each call are items of one message


class MessageItem(Body):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: MessageContent


class AgentMessage(Body):
    type: Literal["agent_message"]
    author: str = "another agent"
    content: MessageContent = ""


class ReasoningItem(Body):
    type: Literal["reasoning"]
    content: Items[OrUnknown[TextPart]] = []
    summary: Items[OrUnknown[TextPart]] = []
    encrypted_content: str = ""

    def thought(self) -> str:
        content, summary = ("\n".join(part.text for part in parts) for parts in (self.content, self.summary))
        return content or unseal(self.encrypted_content) or summary


class CallItem(Body):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: ToolName
    namespace: str | None = None
    arguments: str = ""
    input: str = ""

    def call(self, toolbox: Toolbox) -> ToolCall:
        custom = self.type == "custom_tool_call"
        arguments = encode({"input": self.input}).decode() if custom else self.arguments or "{}"
        return ToolCall(self.call_id, toolbox.prompt_name(self.name, self.namespace), arguments)


class SearchCallItem(Body):
    type: Literal["tool_search_call"]
    call_id: str = ""
    arguments: Any = {}


class CallOutputItem(Body):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    name: str | None = None
    output: MessageContent = ""


class ToolsItem(Body):
    type: Literal["additional_tools", "tool_search_output"]
    call_id: str | None = None
    tools: Items[ToolSpec] = Field(default=[], max_length=MAX_TOOLS)


class ReasoningConfig(Body):
    effort: EffortOrNone | None = None
    summary: Literal["auto", "concise", "detailed", "none"] | None = Field(
        default=None, description="A summary is the whole thought"
    )


class ConfigurationUpdate(Body):
    type: Literal["configuration_update"]
    reasoning: ReasoningConfig = Field(default_factory=ReasoningConfig)


class ItemReference(Body):
    type: Literal["item_reference"]
    id: str


def _with_type(item: Any) -> Any:
    if not isinstance(item, dict) or item.get("type") is not None:
        return item
    return item | {"type": "item_reference" if "id" in item and "role" not in item else "message"}


Item = Annotated[
    OrUnknown[
        MessageItem
        | AgentMessage
        | ReasoningItem
        | CallItem
        | SearchCallItem
        | CallOutputItem
        | ToolsItem
        | ConfigurationUpdate
        | ItemReference
    ],
    BeforeValidator(_with_type),
]


@dataclass
class _AssistantTurn:
    """A template wants one message where this API has an item for the thought, the text and each call."""

    thoughts: list[str] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)

    def move_to(self, conversation: Conversation) -> None:
        if any(self.thoughts) or self.parts or self.calls:
            conversation.add("assistant", self.parts, reasoning="".join(self.thoughts), calls=self.calls)
        self.thoughts, self.parts, self.calls = [], [], []


def add_items(conversation: Conversation, items: Iterable[Item], toolbox: Toolbox) -> None:
    turn = _AssistantTurn()
    for item in items:
        match item:
            case ReasoningItem():
                turn.thoughts.append(item.thought())
            case MessageItem(role="assistant"):
                turn.parts += parts_of(item.content)
            case CallItem():
                turn.calls.append(item.call(toolbox))
            case SearchCallItem():
                turn.calls.append(ToolCall(item.call_id, "tool_search", encode(item.arguments).decode()))
            case Unknown() if turn.calls or item.kind.endswith("_call"):  # such as a hosted tool's work
                turn.parts += item.parts()
            case ConfigurationUpdate():
                pass
            case _:
                turn.move_to(conversation)
                _add_input(conversation, item, toolbox)
    turn.move_to(conversation)


def _add_input(conversation: Conversation, item: Item, toolbox: Toolbox) -> None:
    match item:
        case MessageItem():
            conversation.add(item.role, parts_of(item.content))
        case CallOutputItem():
            conversation.add("tool", parts_of(item.output), item.name, item.call_id)
        case ToolsItem():
            loaded = [ToolChange(tool.name, tool) for tool in toolbox.tools(item.tools)]
            if item.type == "tool_search_output":
                conversation.add("tool", loaded or ["No tools were found."], call_id=item.call_id)
            else:
                conversation.add("system", loaded)
        case AgentMessage():
            parts = [f"Message from {item.author}:", *parts_of(item.content)]
            conversation.add("user", parts, from_agent=True)
        case Unknown():  # text of unknown origin must not have a system message's weight
            conversation.add("user" if item.text else "system", item.parts())
