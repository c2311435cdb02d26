"""Everything between text and token ids. It imports no MLX, and its methods may run on many threads."""

from array import array
from dataclasses import dataclass, field
from functools import partial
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
from .prompt.infill import InfillPrompts
from .prompt.overflow import refuse_overflow
from .prompt.templates import ChatTemplates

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
        vision = reader and reader.processor
        self._templates = templates = ChatTemplates(files, logits_width, chat_template, vision)
        self._vocabulary, format = templates.vocabulary, templates.format
        self._encoder = PromptEncoder(files.tokenizer, self._vocabulary, templates.escaper, templates.opening)
        self._expander = reader and ImageExpander(reader, self._vocabulary.controls, self._encoder.rendered)
        self._infills = InfillPrompts(self._vocabulary, self._encoder, templates.escaper)
        self._planner = Planner(self._vocabulary, self._encoder, format, files.declared_ends)
        self.supports_tools = format.calls is not None
        self.supports_thinking = format.thought is not None
        self.supports_infill = self._infills.supported
        self.template, self.format = templates.source, templates.describe()
        thought = format.thought.open + format.thought.close if format.thought and not format.bridge else ""
        self._anchors = {token for name, token in self._vocabulary.controls.items() if name not in thought}

    def token_bytes(self, token: int) -> bytes:
        return self._vocabulary.bytes[token]

    def encode_text(self, text: str, limit: int | None = None) -> list[int]:
        """The tokens that the model would write for this text, or the first `limit` of them."""
        head = text if limit is None else self._encoder.head(text, limit)
        return self._encoder.exact(head.encode())[:limit]

    def packed_tokens(self, prompt: Prompt, thinking: Thinking) -> "array[int]":
        if isinstance(prompt, Chat):
            _, _, expanded = self._encode_chat(prompt, thinking, context=None)
            return expanded.tokens
        tokens, _ = self._encode_raw(prompt, context=None)
        return tokens

    def detokenize(self, tokens: list[int]) -> str:
        return self._vocabulary.decode(_checked(array("i", tokens), len(self._vocabulary.bytes)).tolist())

    def prepare(self, generation: Generation, context: int) -> Prepared:
        prompt, thinking = generation.prompt, generation.thinking
        if not isinstance(prompt, Chat):
            tokens, shared = self._encode_raw(prompt, context)
            return Prepared(self._fitting(tokens, context), shared, self._planner.completion(generation))

        chat, rendered, expanded = self._encode_chat(prompt, thinking, context)
        renderer = self._templates.renderer(chat)
        tokens = self._fitting(expanded.tokens, context)
        try:
            plan = self._planner.plan(generation, chat, rendered, renderer.controls.budget(thinking))
        except RecursionError:
            raise RequestError("the schema is nested too deeply") from None
        boundaries = {
            self._preamble_end(renderer.preamble(chat, thinking), expanded.tokens),
            self._history_end(tokens, chat.continue_last),
            *(span.end for span in expanded.spans[-1:]),  # for another question about the same image
        }
        inside = sorted(at for at in boundaries if 0 < at < len(tokens))
        return Prepared(tokens, inside, plan, expanded.spans, expanded.by_digest)

    def _encode_raw(
        self, prompt: RawTokens | RawText | Infill, context: int | None
    ) -> tuple["array[int]", list[int]]:
        """Also returns the lengths of the prefixes that later prompts are likely to share."""
        if isinstance(prompt, RawTokens):
            return _checked(array("i", prompt.tokens), self._vocabulary.width), []
        if isinstance(prompt, RawText):
            self._encoder.refuse_oversized(prompt.text, context)
            return self._encoder.raw(prompt.text, prompt.add_special_tokens), []
        texts = [prompt.prefix, prompt.suffix, *(file.name + file.text for file in prompt.files)]
        self._encoder.refuse_oversized("".join(texts), context)
        return self._infills.encode(prompt)

    def _encode_chat(
        self, chat: Chat, thinking: Thinking, context: int | None
    ) -> tuple[Chat, Rendered, Expanded]:
        """Returns the conversation as the model is shown it, its text, and its tokens."""
        # Tools that may not be called stay in the prompt where a mask can hold, so its prefix is kept.
        if chat.tool_choice == "none" and not self._planner.can_forbid_calls:
            chat = replace(chat, tools=(), listed_tools=None)
        # Rendering holds the GIL, so what every template keeps is measured before it as well.
        kept = [message.content for message in chat.messages if message.role != "assistant"]
        kept += [call.arguments for message in chat.messages for call in message.tool_calls]
        self._encoder.refuse_oversized("".join([*kept, *(tool.description for tool in chat.tools)]), context)
        images: list[PreparedImage] = []
        if any(message.images for message in chat.messages):
            if not self._expander:
                raise image_error(None, "this model reads only text")
            chat, images = self._expander.read(chat, context)
        renderer = self._templates.renderer(chat)
        when_slow = (
            partial(refuse_overflow, renderer, self._encoder, chat, thinking, context) if context else None
        )
        try:
            rendered = renderer.render(chat, thinking, when_slow)
        except RecursionError:
            raise RequestError("a tool, call or template argument is nested too deeply") from None
        self._encoder.refuse_oversized(rendered.text, context)
        if images and self._expander:
            return chat, rendered, self._expander.expand(rendered.text, renderer.images(chat), images)
        return chat, rendered, Expanded(self._encoder.rendered(rendered.text))

    def _fitting(self, tokens: "array[int]", context: int) -> list[int]:
        if not tokens:
            raise RequestError("the prompt is empty")
        if len(tokens) >= context:
            raise context_overflow(len(tokens), context)
        return _checked(tokens, self._vocabulary.width).tolist()

    def _preamble_end(self, preamble: str, tokens: "array[int]") -> int:
        other = self._encoder.rendered(preamble)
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
