"""A model's chat templates, and what they show of how it writes."""

from collections.abc import Sequence

from ....protocol.errors import RequestError
from ....protocol.generation import Chat, Message, Tool
from ..formats.derive import Samples, derive
from ..formats.format import Format
from .chat import ChatRenderer
from .checkpoint import TextFiles
from .entries import Entries, ImageMarkup, find_shapes
from .escape import Escaper
from .template import Template
from .thinking import usual_switches
from .vocabulary import TURN_ENDS, possible_markers


class ChatTemplates:
    """Most models have one template. Some have a second, for conversations with tools."""

    def __init__(
        self, files: TextFiles, own_template: str | None = None, vision: ImageMarkup | None = None
    ) -> None:
        sources = {"default": own_template} if own_template else files.templates
        self.source = sources.get("default", "")
        self._tool_source = sources.get("tool_use", self.source)
        templates = (
            Template(source, files.named_tokens) for source in {self.source, self._tool_source} if source
        )
        self._templates = {
            template.source: (template, find_shapes(template, vision)) for template in templates
        }

        tokens = possible_markers(files.tokenizer)
        declared = {files.tokenizer.id_to_token(token) for token in files.declared_ends if token >= 0}
        source = " ".join([*self._templates, *map(str, files.named_tokens.values())])
        self.format = (
            derive(Samples(self._sample, source, tokens, tokens & (declared | TURN_ENDS)))
            if self._templates
            else Format()
        )
        images = (vision.placeholder, vision.image_token, *vision.markers) if vision else ()
        self.reserved = " ".join(
            [*self._templates, *self.format.texts, *self.format.ends, *self.format.starts, *images]
        )
        self.opening = self._find_opening(files)

    def renderers(self, escaper: Escaper) -> "Renderers":
        made = {source: ChatRenderer(*pair, self.format, escaper) for source, pair in self._templates.items()}
        tool_source = (self.format.tools_in_system and self.source) or self._tool_source
        return Renderers(made.get(self.source), made.get(tool_source), self.format)

    def _find_opening(self, files: TextFiles) -> list[int]:
        """BOS, if it starts a conversation. Some tokenizers leave it to the template, as Gemma 4's does."""
        bos = files.named_tokens.get("bos_token")
        if not (bos and self._templates):
            return []
        turns = [Message(role, "Hi") for role in ("user", "assistant", "user")]
        text = self._sample(turns, (), True, False) or ""
        token = files.tokenizer.token_to_id(bos)
        # A token that comes again starts a turn, whatever the tokenizer calls it.
        return [token] if token is not None and text.startswith(bos) and text.count(bos) == 1 else []

    def _sample(
        self, messages: Sequence[Message], tools: Sequence[Tool], prompt: bool, thinking: bool
    ) -> str | None:
        template, shapes = self._templates[self._tool_source if tools else self.source or self._tool_source]
        return Entries(shapes).sample(template, messages, tools, usual_switches(thinking), prompt)


class Renderers:
    def __init__(self, plain: ChatRenderer | None, with_tools: ChatRenderer | None, format: Format) -> None:
        self._plain, self._with_tools, self._format = plain, with_tools, format

    def describe(self) -> dict[str, str]:
        """What was found, for people."""
        found = self._format.describe()
        if self._with_tools is None:
            found["no_tools"] = "it has no chat template"
        if self._plain and self._plain.controls.levels:
            found["efforts"] = ", ".join(self._plain.controls.levels)
        return found

    def of(self, chat: Chat) -> ChatRenderer:
        has_calls = self._with_tools is not self._plain and any(
            message.tool_calls for message in chat.messages
        )
        renderer = self._with_tools if chat.template_tools or has_calls else self._plain
        if renderer is None:
            raise RequestError(
                "this model has no chat template: use /v1/completions, or set chat_template in the config"
            )
        return renderer
