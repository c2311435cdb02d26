"""The content blocks of a Messages request, and what each one gives the model."""

from typing import Any, Literal

from pydantic import AliasChoices, AliasPath, Field

from ....protocol.errors import RequestError
from ....protocol.generation import Image, Tool
from ..body import Body, Items
from ..content import Content, OrUnknown, TextPart, parts_of
from ..conversation import Attachment, File, Part, ToolChange
from ..fields import JsonObject, ToolName


class ImageSource(Body):
    data: str = Field(default="", description="Base64. The file's own bytes decide its format")
    url: str = ""


class ImageBlock(Content):
    type: Literal["image"]
    source: ImageSource = Field(default_factory=ImageSource)

    def parts(self) -> list[Part]:
        return [Image(self.source.data or self.source.url)]


class DocumentSource(ImageSource):
    type: str
    content: str | Items[OrUnknown[TextPart | ImageBlock]] = ""


class Document(Content):
    type: Literal["document"]
    source: DocumentSource
    title: str = ""
    context: str = ""

    def parts(self) -> list[Part]:
        heading: list[Part] = [line for line in (self.title, self.context) if line]
        if self.source.type in ("text", "content"):
            return heading + parts_of(self.source.data or self.source.content)
        file = File(self.source.data or self.source.url, name=self.title, kind="PDF")
        return [self.context, file] if self.context else [file]


class SearchResult(Content):
    type: Literal["search_result"]
    source: str
    title: str
    content: Items[TextPart]

    def parts(self) -> list[Part]:
        return [f"{self.title} ({self.source})", *parts_of(self.content)]


class Upload(Content):
    """A file for the container in which Anthropic runs code."""

    type: Literal["container_upload"]

    def parts(self) -> list[Part]:
        return [Attachment("uploaded file").note]


class ToolDefinition(Body):
    type: str = Field(default="custom", description="Anthropic's own types have no schema, and are left out")
    name: ToolName | None = None
    description: str = ""
    input_schema: JsonObject | None = None
    strict: bool = False
    defer_loading: bool = False

    @property
    def is_built_in(self) -> bool:
        return self.input_schema is None and self.type not in ("custom", "function")

    def tool(self) -> Tool:
        if self.name is None or self.input_schema is None:
            raise RequestError("tools: a tool needs a `name` and an `input_schema`")
        return Tool(self.name, self.description, self.input_schema, self.strict)


class ToolUpdate(Content):
    type: Literal["tool_reference", "tool_addition", "tool_removal"]
    name: str = Field(default="", validation_alias=AliasChoices("tool_name", AliasPath("tool", "name")))
    definition: ToolDefinition | None = Field(default=None, validation_alias=AliasPath("tool", "definition"))

    def parts(self) -> list[Part]:
        if self.definition and self.definition.name and self.definition.input_schema is not None:
            return [ToolChange(self.definition.name, self.definition.tool())]
        # With no name either, it is one of the tools that only Anthropic's servers run.
        return [ToolChange(self.name, removed=self.type == "tool_removal")] if self.name else []


class Compaction(Content):
    """A summary of earlier turns, with the changes that they made to the tools."""

    type: Literal["compaction"]
    content: str = ""
    tool_changes: Items[ToolUpdate] = []

    def parts(self) -> list[Part]:
        return [self.content + "\n", *parts_of(self.tool_changes)]


Readable = TextPart | ImageBlock | Document | SearchResult | Upload | ToolUpdate | Compaction


class ToolResult(Content):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[OrUnknown[Readable]] = ""
    is_error: bool = False

    def result(self) -> list[Part]:
        # No template has a place for the flag.
        return ["Error:", *parts_of(self.content)] if self.is_error else parts_of(self.content)


class ToolUse(Content):
    type: Literal["tool_use"]
    id: str
    name: ToolName
    input: dict[str, Any] = {}


class Thought(Content):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""


ContentBlock = OrUnknown[Readable | ToolResult | ToolUse | Thought]
