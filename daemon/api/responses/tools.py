"""The tools of a Responses request, as the plain functions that templates know."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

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
    is_own = kind in ("function", "custom", "namespace") or (kind, fields.get("execution")) == (
        "tool_search",
        "client",
    )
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


@dataclass(frozen=True)
class Callee:
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    type: str = "function"
    deferred: bool = field(default=False, compare=False)


class Toolbox:
    """A namespaced tool keeps its own name in the prompt, unless another tool has that name too."""

    def __init__(self, specs: Iterable[ToolSpec]) -> None:
        members: dict[Callee, Tool] = {}
        for spec in specs:
            members.update(_members(spec))  # an input item may declare a tool again, and then replaces it
            if len(members) > MAX_TOOLS:
                raise RequestError(f"tools: there are more than {MAX_TOOLS}")
        uses = Counter(callee.name for callee in members)
        self._tools: dict[Callee, Tool] = {}
        self._callees: dict[str, Callee] = {}
        self._prompt_names: dict[tuple[str | None, str], str] = {}
        for callee, tool in members.items():
            name = (
                f"{callee.namespace}__{callee.name}"
                if callee.namespace and uses[callee.name] > 1
                else callee.name
            )
            self._tools[callee] = Tool(name, tool.description, tool.parameters, tool.strict)
            self._prompt_names[callee.namespace, callee.name] = name
            self._callees[name] = callee
            if callee.namespace:  # an agent's instructions may spell the name in full
                self._callees.setdefault(f"{callee.namespace}__{callee.name}", callee)
                self._callees.setdefault(f"{callee.namespace}.{callee.name}", callee)

    def tools(self, specs: Iterable[ToolSpec], deferred_too: bool = True) -> list[Tool]:
        callees = dict.fromkeys(callee for spec in specs for callee, _ in _members(spec))
        return [self._tools[callee] for callee in callees if deferred_too or not callee.deferred]

    def prompt_name(self, name: str, namespace: str | None) -> str:
        return self._prompt_names.get((namespace, name), name)

    def callee(self, prompt_name: str) -> Callee:
        return self._callees.get(prompt_name) or Callee(prompt_name)


def _callee(spec: FlatFunction | CustomTool | ToolSearch, namespace: str | None = None) -> Callee:
    deferred = not isinstance(spec, ToolSearch) and bool(spec.defer_loading)
    return Callee(spec.name, namespace, spec.type, deferred)


def _members(spec: ToolSpec) -> list[tuple[Callee, Tool]]:
    if isinstance(spec, HostedTool):
        return []
    if not isinstance(spec, Namespace):
        return [(_callee(spec), spec.tool())]
    members = []
    for index, member in enumerate(spec.tools):
        label = f"{spec.name}: {spec.description}" if spec.description and index == 0 else spec.name
        tool = member.tool()
        described = Tool(tool.name, f"[{label}] {tool.description}".rstrip(), tool.parameters, tool.strict)
        members.append((_callee(member, spec.name), described))
    return members
