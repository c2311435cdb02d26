"""The content blocks of a Messages request, and what each one gives the model."""

from typing import Annotated, Any, Literal

from pydantic import Field

from ....protocol.generation import Image
from ..body import Body, Items
from ..conversation import File, Part
from ..fields import ToolName


class Text(Body):
    type: Literal["text"]
    text: str

    def parts(self) -> list[Part]:
        return [self.text]


class ImageSource(Body):
    data: str = Field(default="", description="Base64. The file's own bytes decide its format")
    url: str = ""


class ImageBlock(Body):
    type: Literal["image"]
    source: ImageSource = Field(default_factory=ImageSource)

    def parts(self) -> list[Part]:
        return [Image(self.source.data or self.source.url)]


class DocumentSource(Body):
    type: str
    data: str = ""
    url: str = ""
    content: str | Items[Annotated[Text | ImageBlock, Field(discriminator="type")]] = ""


class Document(Body):
    type: Literal["document"]
    source: DocumentSource
    title: str = ""
    context: str = ""

    def parts(self) -> list[Part]:
        heading: list[Part] = [line for line in (self.title, self.context) if line]
        match self.source.type:
            case "text":
                return [*heading, self.source.data]
            case "content":
                return heading + parts_of(self.source.content)
            case _:
                return [
                    *filter(None, [self.context]),
                    File(self.source.data or self.source.url, name=self.title, kind="PDF"),
                ]


class SearchResult(Body):
    type: Literal["search_result"]
    source: str
    title: str
    content: Items[Text]

    def parts(self) -> list[Part]:
        return [f"{self.title} ({self.source})", *parts_of(self.content)]


class ToolReference(Body):
    type: Literal["tool_reference"]
    tool_name: str

    def parts(self) -> list[Part]:
        return [f"The tool {self.tool_name} is available."]


class ToolResult(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: (
        str
        | Items[
            Annotated[
                Text | ImageBlock | Document | SearchResult | ToolReference, Field(discriminator="type")
            ]
        ]
    ) = ""
    is_error: bool = False

    def result(self) -> list[Part]:
        # No template has a place for the flag.
        return ["Error:", *parts_of(self.content)] if self.is_error else parts_of(self.content)


class ToolUse(Body):
    type: Literal["tool_use"]
    id: str
    name: ToolName
    input: dict[str, Any] = {}


class Thought(Body):
    type: Literal["thinking"]
    thinking: str = ""
    signature: str = ""


class Foreign(Body):
    """What Anthropic's own servers wrote earlier in the conversation, and only they can read."""

    type: Literal[
        "redacted_thinking",
        "server_tool_use",
        "web_search_tool_result",
        "web_fetch_tool_result",
        "code_execution_tool_result",
        "bash_code_execution_tool_result",
        "text_editor_code_execution_tool_result",
        "tool_search_tool_result",
    ]


Readable = Text | ImageBlock | Document | SearchResult | ToolReference
ContentBlock = Annotated[Readable | ToolResult | ToolUse | Thought | Foreign, Field(discriminator="type")]


def parts_of(content: str | list[Any]) -> list[Part]:
    if isinstance(content, str):
        return [content]
    return [part for block in content if isinstance(block, Readable) for part in block.parts()]
