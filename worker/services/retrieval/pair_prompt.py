"""The prompt in which a language model, such as Qwen3-Reranker, judges a document."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from ....protocol.commands import Rerank
from ....protocol.errors import RequestError
from ...text.prompt.checkpoint import TextFiles
from ...text.prompt.encoder import PromptEncoder
from ...text.prompt.escape import Escaper
from ...text.prompt.template import Template
from ...text.prompt.vocabulary import Vocabulary
from ...text.prompt.windows import WINDOW
from .inputs import Row, pair_windows, text_name, tokens_needed, too_long
from .recipe import Recipe

_LEAST_ROOM = 8  # for a character of each text, which may take four tokens

# What Qwen3-Reranker was trained on. Its early revisions and their conversions ship a chat template instead.
_QWEN3_TEMPLATE = (
    "{% set usual = 'Given a web search query, retrieve relevant passages that answer the query' %}"
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: {{ messages[0].content if messages | length == 3 else usual }}\n"
    "<Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n\n"
)


def _template_source(recipe: Recipe, files: TextFiles, configured: str | None) -> str:
    """One that renders the roles `query` and `document`, which a chat template skips or refuses."""
    source = configured or files.templates.get("default", "")
    messages = [{"role": role, "content": f"[the {role}]"} for role in ("query", "document")]
    with suppress(RequestError):
        text = Template(source, files.named_tokens).render(messages)
        if all(message["content"] in text for message in messages):
            return source
    if recipe.config.get("architectures") == ["Qwen3ForCausalLM"] and not (recipe.stages or configured):
        return _QWEN3_TEMPLATE
    raise ValueError(
        "this reranker needs a template that renders messages with the roles `query` and `document`: "
        "set chat_template in its config table"
    )


class PairPrompt:
    def __init__(self, recipe: Recipe, files: TextFiles, configured_template: str | None) -> None:
        source = _template_source(recipe, files, configured_template)
        self._template, self._recipe = Template(source, files.named_tokens), recipe
        self._tokenizer = files.tokenizer
        vocabulary = Vocabulary(files.tokenizer, recipe.config["vocab_size"], source)
        self._escaper = Escaper(vocabulary.controls)
        self._encoder = PromptEncoder(files.tokenizer, vocabulary, self._escaper)

    def pair_rows(self, command: Rerank, context: int) -> Iterator[Iterator[Row]]:
        """The rows of each document. Only the two texts are ever cut: the model answers at the end."""

        def head(text: str) -> str:
            return self._encoder.head(self._escaper.text(text), tokens_needed(context, command.truncate))

        def fitted(query: str, document: str, what: str) -> Iterator[Row]:
            tokens = self._tokens(instruction, query, document)
            if len(tokens) <= context:
                yield Row(tokens, np.zeros(len(tokens), np.int8))
                return
            if command.truncate is False:
                raise too_long(f"{what}, with the query,", len(tokens), context)
            in_query, in_document = self._token_starts(query), self._token_starts(document)
            if (room := len(in_query) + len(in_document) - (len(tokens) - context)) < _LEAST_ROOM:
                raise RequestError(f"the instruction leaves no room in a context of {context} tokens")
            # A window can gain a token where it was cut, so each is fitted in its turn.
            for first, second in pair_windows(len(in_query), len(in_document), room, command.truncate):
                yield from fitted(_cut(query, in_query, first), _cut(document, in_document, second), what)

        instruction = head(self._recipe.prompt if command.instruction is None else command.instruction)
        query = head(command.query)
        for number, document in enumerate(map(head, command.documents)):
            if limit := command.max_document_tokens:
                document = _cut(document, self._token_starts(document), slice(0, limit))
            yield fitted(query, document, text_name(command, number))

    def _tokens(self, instruction: str, query: str, document: str) -> np.ndarray:
        turns = [("system", instruction)] * bool(instruction) + [("query", query), ("document", document)]
        messages = [{"role": role, "content": content} for role, content in turns]
        variables = self._recipe.template_variables
        asks = bool(variables.get("add_generation_prompt"))
        text = self._template.render(messages, None, variables, add_generation_prompt=asks)
        return np.array(self._encoder.rendered(text), np.int32)

    def _token_starts(self, text: str) -> list[int]:
        """Read in pieces, since a tokenizer takes hundreds of bytes for each token that it is given."""
        starts: list[int] = []
        for at in range(0, len(text), WINDOW):
            (piece,) = self._tokenizer.encode_batch([text[at : at + WINDOW]], add_special_tokens=False)
            starts += [at + start for start, _ in piece.offsets]
        return starts


def _cut(text: str, token_starts: list[int], window: slice) -> str:
    start = token_starts[window.start] if window.start else 0
    return text[start : token_starts[window.stop] if window.stop < len(token_starts) else None]
