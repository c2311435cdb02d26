"""A model's chat templates, and what they show of how it writes."""

from collections.abc import Sequence

from ....protocol.errors import RequestError
from ....protocol.generation import Chat, Message, Tool
from ..formats.derive import Samples, derive
from ..formats.format import Format
from .abilities import find_shapes
from .chat import ChatRenderer
from .checkpoint import TextFiles
from .entries import ImageMarkup, usual_switches
from .escape import Escaper
from .infill import INFILL_MARKERS
from .template import Template
from .vocabulary import TURN_ENDS, Vocabulary, possible_markers


class ChatTemplates:
    """Most models have one template. Some have a second, for conversations with tools.

    The templates decide which of the vocabulary's added tokens are control tokens, and so what is escaped.
    """

    def __init__(
        self, files: TextFiles, logits_width: int, own_template: str | None, vision: ImageMarkup | None
    ) -> None:
        sources = {"default": own_template} if own_template else files.templates
        self.source = sources.get("default", "")
        self._tool_source = sources.get("tool_use", self.source)
        used = filter(None, {self.source, self._tool_source})
        self._shaped = {source: find_shapes(Template(source, files.named_tokens), vision) for source in used}
        self.format = format = self._derive(files) if self._shaped else Format()
        if format.tools_in_system and self.source:
            self._tool_source = self.source
        self.opening = files.opening or self._find_opening(files)

        images = (vision.placeholder, vision.image_token, *vision.markers) if vision else ()
        reserved = [*self._shaped, *format.texts, *format.ends, *format.starts, *images, *INFILL_MARKERS]
        self.vocabulary = Vocabulary(files.tokenizer, logits_width, " ".join(reserved))
        self.escaper = Escaper({*self.vocabulary.controls, *format.tags})
        self._renderers = {
            source: ChatRenderer(shaped, format, self.escaper) for source, shaped in self._shaped.items()
        }

    def renderer(self, chat: Chat) -> ChatRenderer:
        has_tools = chat.template_tools or any(message.tool_calls for message in chat.messages)
        if renderer := self._renderers.get(self._tool_source if has_tools else self.source):
            return renderer
        raise RequestError(
            "this model has no chat template: use /v1/completions, or set chat_template in the config"
        )

    def describe(self) -> dict[str, str]:
        """What was found, for people."""
        found = self.format.describe()
        if not self._tool_source:
            found["no_tools"] = "it has no chat template"
        if self.source and (levels := self._renderers[self.source].controls.levels):
            found["efforts"] = ", ".join(levels)
        return found

    def _derive(self, files: TextFiles) -> Format:
        tokens = possible_markers(files.tokenizer)
        declared = {files.tokenizer.id_to_token(token) for token in files.declared_ends if token >= 0}
        source = " ".join([*self._shaped, *map(str, files.named_tokens.values())])
        return derive(Samples(self._sample, source, tokens, tokens & (declared | TURN_ENDS)))

    def _find_opening(self, files: TextFiles) -> list[int]:
        """BOS, if it starts a conversation. Some tokenizers leave it to the template, as Gemma 4's does."""
        bos = files.named_tokens.get("bos_token")
        if not (bos and self._shaped):
            return []
        text = self._sample([Message(role, "Hi") for role in ("user", "assistant", "user")], (), True, False)
        token = files.tokenizer.token_to_id(bos)
        # A token that comes again starts a turn, whatever the tokenizer calls it.
        return [token] if token is not None and text.startswith(bos) and text.count(bos) == 1 else []

    def _sample(
        self, messages: Sequence[Message], tools: Sequence[Tool], prompt: bool, thinking: bool
    ) -> str:
        shaped = self._shaped[self._tool_source if tools else self.source or self._tool_source]
        return shaped.sample(messages, tools, usual_switches(thinking), prompt)
