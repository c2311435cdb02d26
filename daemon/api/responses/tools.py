"""The tools of a Responses request, as the plain functions that templates know."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from msgspec.structs import replace
from pydantic import Discriminator, Field, Tag

from ....protocol.errors import RequestError
from ....protocol.generation import Tool
from ..body import Body, Items
from ..fields import MAX_TOOLS, ToolName
from ..openai.chat_request import Function


class FlatFunction(Function):
    type: Literal["function"]
    defer_loading: bool | None = None


class InputFormat(Body):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class CustomTool(Body):
    """Takes free text. The model sees a function with one string argument."""

    type: Literal["custom"]
    name: ToolName
    description: str = ""
    format: InputFormat | None = None
    defer_loading: bool | None = None

    def tool(self) -> Tool:
        about = "The whole input, as plain text."
        if self.format and self.format.type == "grammar":
            about += f" It must match this {self.format.syntax} grammar:\n{self.format.definition}"
        argument = {"input": {"type": "string", "description": about}}
        return Tool(
            self.name, self.description, {"type": "object", "properties": argument, "required": ["input"]}
        )


class ToolSearch(Function):
    """Finds deferred tools. The client runs it, and the model sees a function."""

    type: Literal["tool_search"]
    execution: Literal["client"]
    name: ToolName = Field(default="tool_search", exclude=True)
    defer_loading: ClassVar = False


class Namespace(Body):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Items[Annotated[FlatFunction | CustomTool, Discriminator("type")]] = Field(max_length=MAX_TOOLS)


class HostedTool(Body):
    """Web search and the other tools that are built into OpenAI's models. They are left out of the prompt."""

    type: str


def _kind(tool: Any) -> str:
    fields = tool if isinstance(tool, dict) else getattr(tool, "__dict__", {})
    kind = fields.get("type")
    is_client_search = kind == "tool_search" and fields.get("execution") == "client"
    is_own = is_client_search or kind in ("function", "custom", "namespace")
    return f"{kind} tool" if is_own else "hosted tool"


def without_hosted(tools: Any) -> Any:
    if not isinstance(tools, list):
        return tools
    return [tool for tool in tools if not isinstance(tool, dict) or _kind(tool) != "hosted tool"]


ToolSpec = Annotated[
    Annotated[FlatFunction, Tag("function tool")]
    | Annotated[CustomTool, Tag("custom tool")]
    | Annotated[ToolSearch, Tag("tool_search tool")]
    | Annotated[Namespace, Tag("namespace tool")]
    | Annotated[HostedTool, Tag("hosted tool")],
    Discriminator(_kind),
]


class Callee(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    type: str = "function"


class Toolbox:
    """A namespaced tool keeps its own name in the prompt, unless another tool has that name too."""

    def __init__(self, specs: Iterable[ToolSpec]) -> None:
        self._tools: dict[Callee, Tool] = {}
        for callee, tool, _ in _members(specs):
            self._tools[callee] = tool  # an input item may declare a tool again, and then replaces it
            if len(self._tools) > MAX_TOOLS:
                raise RequestError(f"tools: there are more than {MAX_TOOLS}")
        uses = Counter(callee.name for callee in self._tools)
        self._qualified = {(each.name, each.namespace) for each in self._tools if uses[each.name] > 1}
        for callee, tool in self._tools.items():
            self._tools[callee] = replace(tool, name=self.prompt_name(callee.name, callee.namespace))

    def prompt_name(self, name: str, namespace: str | None) -> str:
        return f"{namespace}__{name}" if namespace and (name, namespace) in self._qualified else name

    def tools(self, specs: Iterable[ToolSpec]) -> list[Tool]:
        return list({callee: self._tools[callee] for callee, _, _ in _members(specs)}.values())

    def deferred(self, specs: list[ToolSpec]) -> list[str]:
        """A tool that is declared twice is deferred only if both declarations say so."""
        loaded = {callee for callee, _, is_deferred in _members(specs) if not is_deferred}
        return [self._tools[callee].name for callee, _, _ in _members(specs) if callee not in loaded]

    def callee(self, called: str) -> Callee:
        """The model may also spell a name in full, as an agent's instructions do."""
        in_full = Callee(called)
        for callee, tool in self._tools.items():
            if called == tool.name:
                return callee
            if callee.namespace and called in (callee.namespace + mark + callee.name for mark in ("__", ".")):
                in_full = callee
        return in_full


def _members(specs: Iterable[ToolSpec]) -> Iterator[tuple[Callee, Tool, bool | None]]:
    """Each tool that the client runs, and whether it is deferred."""
    for spec in specs:
        if isinstance(spec, Namespace):
            for index, member in enumerate(spec.tools):
                label = f"{spec.name}: {spec.description}" if spec.description and index == 0 else spec.name
                tool = replace(member.tool(), description=f"[{label}] {member.description}".rstrip())
                yield Callee(member.name, spec.name, member.type), tool, member.defer_loading
        elif not isinstance(spec, HostedTool):
            yield Callee(spec.name, None, spec.type), spec.tool(), spec.defer_loading
