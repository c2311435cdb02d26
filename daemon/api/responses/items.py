"""The input items of a Responses request, and the conversation that they add up to."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ....protocol.generation import ToolCall
from ..body import Body, Items
from ..conversation import Conversation, Part
from ..fields import MAX_MESSAGES, MAX_TOOLS, ToolName
from ..openai.chat_request import FilePart, ImagePart, RefusalPart, parts_of
from ..sealed import unseal
from ..wire import encode
from .tools import Toolbox, ToolSpec

MAX_ITEMS = 2 * MAX_MESSAGES  # a thought, a text and each call are items of one message


class ItemText(Body):
    type: Literal["input_text", "output_text", "text", "summary_text", "reasoning_text"]
    text: str


class ItemMedia(Body):
    type: Literal["input_audio", "input_video"]


Content = (
    str
    | Items[Annotated[ItemText | RefusalPart | ImagePart | FilePart | ItemMedia, Field(discriminator="type")]]
)


class MessageItem(Body):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ReasoningItem(Body):
    type: Literal["reasoning"]
    content: Items[ItemText] = []
    summary: Items[ItemText] = []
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


class CallOutputItem(Body):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content


class ToolsItem(Body):
    type: Literal["additional_tools", "tool_search_output"]
    tools: Items[ToolSpec] = Field(default=[], max_length=MAX_TOOLS)


class HostedCallItem(Body):
    """A hosted tool's work, earlier in a conversation that began elsewhere."""

    type: Literal[
        "web_search_call",
        "file_search_call",
        "tool_search_call",
        "code_interpreter_call",
        "image_generation_call",
        "mcp_list_tools",
        "mcp_call",
        "mcp_approval_request",
        "mcp_approval_response",
    ]


class ItemReference(Body):
    type: Literal["item_reference"]
    id: str


def _with_type(item: Any) -> Any:
    if not isinstance(item, dict) or item.get("type") is not None:
        return item
    return item | {"type": "item_reference" if "id" in item and "role" not in item else "message"}


Item = Annotated[
    MessageItem | ReasoningItem | CallItem | CallOutputItem | ToolsItem | HostedCallItem | ItemReference,
    Field(discriminator="type"),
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
            conversation.assistant(self.parts, "".join(self.thoughts), self.calls)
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
            case MessageItem(role="user"):
                turn.move_to(conversation)
                conversation.user(parts_of(item.content))
            case MessageItem():
                turn.move_to(conversation)
                conversation.system(parts_of(item.content))
            case CallOutputItem():
                turn.move_to(conversation)
                conversation.tool_result(parts_of(item.output), item.call_id)
    turn.move_to(conversation)
