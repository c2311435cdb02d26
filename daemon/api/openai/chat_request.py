"""A chat completion request, and the generation that it asks for."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, AliasPath, Field

from ....protocol.errors import RequestError
from ....protocol.generation import Chat, Generation, Image, Thinking, Tool, ToolCall
from ...config.schema import ReasoningFormat
from ..body import Body, Items
from ..content import READABLE_HISTORY, Content, OrUnknown, TextPart, parts_of
from ..conversation import Conversation, File, Part, Role, ToolChoice
from ..fields import MAX_MESSAGES, MAX_TOOLS, EffortOrNone, JsonObject, ThinkingFields, ToolName, TopLogprobs
from ..wire import encode
from .options import CompletionOptions


class ImageUrl(Body):
    url: str = Field(default="", description="A `data:` URL, or an address on one of `image_hosts`")
    detail: str = Field(default="auto", description="`low`: one small tile")


# The last two are Anthropic's, for programs that forward its blocks unchanged.
_IMAGE_KEYS = AliasChoices(
    "image_url", "image", "url", AliasPath("source", "data"), AliasPath("source", "url")
)


class ImagePart(Content):
    """Chat completions nest the address and the detail in `image_url`, and Responses does not."""

    type: Literal["image_url", "input_image", "image"]
    image_url: ImageUrl | str = Field(default="", validation_alias=_IMAGE_KEYS)
    detail: str = "auto"

    def parts(self) -> list[Part]:
        if isinstance(self.image_url, str):
            return [Image(self.image_url, self.detail == "low")]
        return [Image(self.image_url.url, "low" in (self.detail, self.image_url.detail))]


def _file_keys(*names: str) -> AliasChoices:
    """Chat completions nest a file's fields in `file`, and Responses does not."""
    return AliasChoices(*names, *(AliasPath("file", name) for name in names))


class FilePart(Content):
    type: Literal["file", "input_file"]
    file_data: str = Field(
        default="",
        validation_alias=_file_keys("file_data", "file_url"),
        description="Text, a PDF or an image: a `data:` URL, base64, or an address on one of `image_hosts`",
    )
    filename: str = Field(default="", validation_alias=_file_keys("filename"))

    def parts(self) -> list[Part]:
        return [File(self.file_data, name=self.filename)]


MessageContent = str | Items[OrUnknown[TextPart | ImagePart | FilePart]]


class CalledFunction(Body):
    name: ToolName
    arguments: str | dict[str, Any] = "{}"

    def call(self, call_id: str) -> ToolCall:
        arguments = self.arguments if isinstance(self.arguments, str) else encode(self.arguments).decode()
        return ToolCall(call_id, self.name, arguments or "{}")


class PastCall(Body):
    id: str = ""
    function: CalledFunction


class ChatMessage(Body):
    unsupported: ClassVar = {"function_call": ()}

    role: Role
    content: MessageContent = ""
    reasoning_content: str = Field(
        default="", validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: Items[PastCall] = []
    tool_call_id: str | None = None
    name: str | None = None
    images: Items[str | ImagePart] = Field(
        default=[], description="Ollama's and OpenRouter's field. They come before `content`"
    )

    def parts(self) -> list[Part]:
        images = [Image(image) if isinstance(image, str) else image.parts()[0] for image in self.images]
        return [*images, *parts_of(self.content)]


class Function(Body):
    name: ToolName
    description: str = ""
    parameters: JsonObject = {"type": "object", "properties": {}}
    strict: bool = False

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


class FunctionTool(Body):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Body):
    mode: Literal["auto", "required"]
    tools: Items[FunctionTool]


class AllowedToolsChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class Reasoning(Body):
    """OpenRouter's field."""

    enabled: bool | None = None
    effort: EffortOrNone | None = None
    exclude: bool = False


class ThinkingSwitch(Body):
    """Anthropic's field, which DeepSeek and GLM also take in chat completions."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]

    @property
    def enabled(self) -> bool:
        return self.type != "disabled"


class ChatPrompt(ThinkingFields):
    """The fields that decide the prompt."""

    messages: Annotated[Items[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES), READABLE_HISTORY]
    tools: Items[FunctionTool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | FunctionTool | AllowedToolsChoice = "auto"
    parallel_tool_calls: bool = True
    continue_final_message: bool = Field(
        default=False, description="Carry on from the last, assistant, message"
    )
    add_generation_prompt: bool = True
    reasoning_effort: EffortOrNone | None = None
    reasoning: Reasoning = Field(default_factory=Reasoning)
    thinking: ThinkingSwitch | None = None
    think: bool | None = None

    def chat(self) -> Chat:
        conversation = Conversation([tool.function.tool() for tool in self.tools])
        for message in self.messages:
            calls = [past.function.call(past.id) for past in message.tool_calls]
            conversation.add(
                message.role,
                message.parts(),
                message.name,
                message.tool_call_id,
                message.reasoning_content,
                calls,
            )
        if self.continue_final_message and not conversation.ends_with_prefill:
            raise RequestError(
                "`continue_final_message` needs a last message from the assistant, with no calls"
            )
        if not self.add_generation_prompt and not self.continue_final_message:
            raise RequestError(
                "`add_generation_prompt: false` is supported only with `continue_final_message`"
            )
        return conversation.chat(self._choice(), self.chat_template_kwargs, self.continue_final_message)

    def thinking_settings(self) -> Thinking:
        switches = (self.thinking.enabled if self.thinking else None, self.think, self.reasoning.enabled)
        return self._thinking(*switches, effort=self.reasoning_effort or self.reasoning.effort)

    def _choice(self) -> ToolChoice:
        parallel = self.parallel_tool_calls
        match self.tool_choice:
            case FunctionTool(function=function):
                return ToolChoice("required", function.name, parallel)
            case AllowedToolsChoice(allowed_tools=allowed):
                names = [tool.function.name for tool in allowed.tools]
                return ToolChoice(allowed.mode, None, parallel, names)
            case mode:
                return ToolChoice(mode, None, parallel)


class ChatRequest(CompletionOptions, ChatPrompt):
    unsupported: ClassVar = CompletionOptions.unsupported | {
        "audio": (),
        "chat_template": (),
        "documents": ([],),
        "echo": (False,),
        "function_call": ("none",),
        "functions": ([],),
        "modalities": (["text"],),
        "web_search_options": (),
    }

    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    reasoning_format: ReasoningFormat | None = None
    include_reasoning: bool = True

    def generation(self) -> Generation:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs: true`")
        top_logprobs = self.top_logprobs if self.logprobs else None
        return self._generation(self.chat(), thinking=self.thinking_settings(), top_logprobs=top_logprobs)

    def chosen_reasoning_format(self) -> ReasoningFormat | None:
        return "hidden" if self.reasoning.exclude or not self.include_reasoning else self.reasoning_format
