"""The prompt in which a language model, such as Qwen3-Reranker, judges a document."""

from collections.abc import Iterator

import numpy as np

from ....protocol.errors import RequestError
from ...text.prompt.checkpoint import TextFiles
from ...text.prompt.encoder import PromptEncoder
from ...text.prompt.escape import Escaper
from ...text.prompt.template import Template
from ...text.prompt.vocabulary import Vocabulary
from ...text.prompt.windows import WINDOW
from .inputs import Row, pair_windows, tokens_needed, too_long

_LEAST_ROOM = 8  # for a character of each text, which may take four tokens

# What Qwen3-Reranker was trained on. Its early revisions and their conversions ship a chat template instead.
QWEN3_TEMPLATE = (
    "{% set usual = 'Given a web search query, retrieve relevant passages that answer the query' %}"
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: {{ messages[0].content if messages | length == 3 else usual }}\n"
    "<Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n\n"
)


def shows_pairs(source: str, files: TextFiles) -> bool:
    """Whether a template renders the roles `query` and `document`, which a chat template skips or refuses."""
    messages = [{"role": role, "content": f"[the {role}]"} for role in ("query", "document")]
    try:
        text = Template(source, files.named_tokens).render(messages)
    except RequestError:
        return False
    return all(message["content"] in text for message in messages)


class PairPrompt:
    def __init__(self, source: str, files: TextFiles, width: int, variables: dict[str, object]) -> None:
        self._template, self._variables = Template(source, files.named_tokens), variables
        self._tokenizer = files.tokenizer
        vocabulary = Vocabulary(files.tokenizer, width, source)
        self._escaper = Escaper(vocabulary.controls)
        self._encoder = PromptEncoder(files.tokenizer, vocabulary, self._escaper)

    def rows(
        self,
        instruction: str,
        query: str,
        document: str,
        what: str,
        context: int,
        truncate: bool | None,
        document_limit: int | None,
    ) -> Iterator[Row]:
        """Only the two texts are ever cut: the model answers at the end of the prompt."""
        instruction, query, document = (
            self._encoder.head(self._escaper.text(text), tokens_needed(context, truncate))
            for text in (instruction, query, document)
        )
        if document_limit:
            document = _cut(document, self._token_starts(document), slice(0, document_limit))

        def fitted(query: str, document: str) -> Iterator[Row]:
            tokens = self._tokens(instruction, query, document)
            if len(tokens) <= context:
                yield Row(tokens, np.zeros(len(tokens), np.int8))
                return
            if truncate is False:
                raise too_long(f"{what}, with the query,", len(tokens), context)
            in_query, in_document = self._token_starts(query), self._token_starts(document)
            if (room := len(in_query) + len(in_document) - (len(tokens) - context)) < _LEAST_ROOM:
                raise RequestError(f"the instruction leaves no room in a context of {context} tokens")
            # A window can gain a token where it was cut, so each is fitted in its turn.
            for first, second in pair_windows(len(in_query), len(in_document), room, truncate):
                yield from fitted(_cut(query, in_query, first), _cut(document, in_document, second))

        return fitted(query, document)

    def _tokens(self, instruction: str, query: str, document: str) -> np.ndarray:
        turns = [("system", instruction)] * bool(instruction) + [("query", query), ("document", document)]
        messages = [{"role": role, "content": content} for role, content in turns]
        asks = bool(self._variables.get("add_generation_prompt"))
        text = self._template.render(messages, None, self._variables, add_generation_prompt=asks)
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
