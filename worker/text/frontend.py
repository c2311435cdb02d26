"""Everything between text and token ids. It imports no MLX, and its methods may run on many threads."""

from array import array
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from ...protocol.errors import RequestError, context_overflow
from ...protocol.generation import Chat, Generation, Infill, Prompt, RawText, RawTokens, Thinking
from ...protocol.vision import image_error
from ..plan.spans import ImageSpan, PreparedImage
from .images.prompt import Expanded, ImageExpander, image_reader
from .output.planner import Planner
from .output.reply import Reply, ReplyPlan
from .prompt.chat import Rendered
from .prompt.checkpoint import read_text_files
from .prompt.encoder import PromptEncoder
from .prompt.escape import Escaper
from .prompt.infill import INFILL_MARKERS, InfillPrompts
from .prompt.templates import ChatTemplates
from .prompt.vocabulary import Vocabulary

_LONGEST_SUFFIX = 24  # the tokens that a template may add to ask for a reply


@dataclass(frozen=True)
class Prepared:
    tokens: list[int]
    boundaries: list[int]  # lengths of the prefixes that later prompts are likely to share, ascending
    plan: ReplyPlan
    spans: tuple[ImageSpan, ...] = ()
    by_digest: dict[bytes, PreparedImage] = field(default_factory=dict)

    def new_reply(self) -> Reply:
        return Reply(self.plan)


class Frontend:
    def __init__(
        self,
        folder: Path,
        logits_width: int,
        *,
        trust_remote_code: bool = False,
        chat_template: str | None = None,
    ) -> None:
        files = read_text_files(folder, trust_remote_code)
        self.image_reader = reader = image_reader(folder)
        templates = ChatTemplates(files, chat_template, reader.processor if reader else None)
        self.template, format = templates.source, templates.format
        self._vocabulary = Vocabulary(
            files.tokenizer, logits_width, " ".join([templates.reserved, *INFILL_MARKERS])
        )
        escaper = Escaper({*self._vocabulary.controls, *format.tags})
        self._encoder = PromptEncoder(
            files.tokenizer, self._vocabulary, escaper, files.opening or templates.opening
        )
        self._expander = reader and ImageExpander(reader, self._vocabulary.controls, self._encoder.rendered)
        self._infills = InfillPrompts(self._vocabulary, self._encoder, escaper)
        self._planner = Planner(self._vocabulary, self._encoder, format, files.declared_ends)
        self._renderers = templates.renderers(escaper)
        self.supports_tools = format.calls is not None
        self.supports_thinking = format.thought is not None
        self.supports_infill = self._infills.supported
        self.format = self._renderers.describe()
        thought = (
            f"{format.thought.open}{format.thought.close}" * (not format.bridge) if format.thought else ""
        )
        self._anchors = frozenset(
            token for name, token in self._vocabulary.controls.items() if name not in thought
        )

    def token_bytes(self, token: int) -> bytes:
        return self._vocabulary.bytes[token]

    def encode_text(self, text: str, limit: int | None = None) -> list[int]:
        """The tokens that the model would write for this text, or the first `limit` of them."""
        return self._encoder.exact((text if limit is None else self._encoder.head(text, limit)).encode())[
            :limit
        ]

    def tokenize(self, prompt: Prompt, thinking: Thinking) -> list[int]:
        return self.packed_tokens(prompt, thinking).tolist()

    def packed_tokens(self, prompt: Prompt, thinking: Thinking) -> "array[int]":
        if isinstance(prompt, Chat):
            chat, images = self._read_images(self._offered(prompt))
            return self._expand(self._render(chat, thinking).text, chat, images).tokens
        if isinstance(prompt, Infill):
            return array("i", self._infills.encode(prompt)[0])
        if isinstance(prompt, RawText):
            return self._encoder.raw(prompt.text, prompt.add_special_tokens)
        return _checked(array("i", prompt.tokens), self._vocabulary.width)

    def detokenize(self, tokens: list[int]) -> str:
        return self._vocabulary.decode(_checked(array("i", tokens), len(self._vocabulary.bytes)).tolist())

    def prepare(self, generation: Generation, context: int) -> Prepared:
        prompt, thinking = generation.prompt, generation.thinking
        if isinstance(prompt, Infill):
            texts = [prompt.prefix, prompt.suffix, *(file.name + file.text for file in prompt.files)]
            self._encoder.refuse_oversized("".join(texts), context)
            tokens, shared = self._infills.encode(prompt)
            plan = self._planner.completion(generation, self._infills.ends, prompt.min_indent)
            return Prepared(self._fitting(array("i", tokens), context), sorted(set(shared) - {0}), plan)
        if not isinstance(prompt, Chat):
            if not isinstance(prompt, RawTokens):
                self._encoder.refuse_oversized(prompt.text, context)
            tokens = self._fitting(self.packed_tokens(prompt, thinking), context)
            return Prepared(tokens, [], self._planner.completion(generation))

        chat = self._offered(prompt)
        # Rendering holds the GIL, so what every template keeps is measured before it as well.
        kept = [message.content for message in chat.messages if message.role != "assistant"]
        kept += [call.arguments for message in chat.messages for call in message.tool_calls]
        self._encoder.refuse_oversized("".join([*kept, *(tool.description for tool in chat.tools)]), context)
        chat, images = self._read_images(chat, context)
        renderer, rendered = self._renderers.of(chat), self._render(chat, thinking)
        self._encoder.refuse_oversized(rendered.text, context)
        expanded = self._expand(rendered.text, chat, images)
        tokens = self._fitting(expanded.tokens, context)
        try:
            plan = self._planner.chat(generation, chat, rendered, renderer.controls.budget(thinking))
        except RecursionError:
            raise RequestError("the schema is nested too deeply") from None
        boundaries = {
            self._preamble_end(chat, thinking, expanded.tokens),
            self._history_end(tokens, chat.continue_last),
            *(span.end for span in expanded.spans[-1:]),  # for another question about the same image
        }
        inside = sorted(at for at in boundaries if 0 < at < len(tokens))
        return Prepared(tokens, inside, plan, expanded.spans, expanded.by_digest)

    def _read_images(self, chat: Chat, context: int | None = None) -> tuple[Chat, list[PreparedImage]]:
        if not any(message.images for message in chat.messages):
            return chat, []
        if not self._expander:
            raise image_error(None, "this model reads only text")
        return self._expander.read(chat, context)

    def _expand(self, text: str, chat: Chat, images: list[PreparedImage]) -> Expanded:
        if not (images and self._expander):
            return Expanded(self._encoder.rendered(text))
        return self._expander.expand(text, self._renderers.of(chat).images(chat), images)

    def _offered(self, chat: Chat) -> Chat:
        """The conversation with the tools that the model is shown."""
        # Tools that may not be called stay in the prompt where a mask can hold, so its prefix is kept.
        hidden = chat.tool_choice == "none" and not self._planner.can_forbid_calls
        return replace(chat, tools=(), listed_tools=None) if hidden else chat

    def _render(self, chat: Chat, thinking: Thinking) -> Rendered:
        try:
            return self._renderers.of(chat).render(chat, thinking)
        except RecursionError:
            raise RequestError("a tool, call or template argument is nested too deeply") from None

    def _fitting(self, tokens: "array[int]", context: int) -> list[int]:
        if not tokens:
            raise RequestError("the prompt is empty")
        if len(tokens) >= context:
            raise context_overflow(len(tokens), context)
        return _checked(tokens, self._vocabulary.width).tolist()

    def _preamble_end(self, chat: Chat, thinking: Thinking, tokens: "array[int]") -> int:
        if not chat.tools and chat.messages[0].role != "system":
            return 0
        other = self._encoder.rendered(self._renderers.of(chat).preamble(chat, thinking))
        return int(np.not_equal(tokens[: len(other)], other[: len(tokens)]).argmax()) if other else 0

    def _history_end(self, tokens: list[int], continued: bool) -> int:
        """The last control token that is not about thinking: the next turn may rewrite what follows it."""
        earliest = 0 if continued else max(0, len(tokens) - _LONGEST_SUFFIX)
        return next(
            (at for at in range(len(tokens) - 1, earliest, -1) if tokens[at] in self._anchors), earliest
        )


def _checked(tokens: "array[int]", size: int) -> "array[int]":
    ids = np.asarray(tokens)
    if len(wrong := ids[(ids < 0) | (ids >= size)]):
        raise RequestError(f"token id {wrong[0]} is outside the model's vocabulary of {size}")
    return tokens
