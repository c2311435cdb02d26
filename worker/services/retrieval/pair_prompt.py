"""The prompt in which a language model, such as Qwen3-Reranker, judges a document."""

import numpy as np

from ....protocol.errors import RequestError
from ...text.prompt.checkpoint import TextFiles
from ...text.prompt.encoder import PromptEncoder
from ...text.prompt.escape import Escaper
from ...text.prompt.template import Template
from ...text.prompt.vocabulary import Vocabulary
from .inputs import Row, share_room, too_long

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

    def row(
        self,
        instruction: str,
        query: str,
        document: str,
        what: str,
        context: int,
        truncate: bool,
        document_limit: int | None,
    ) -> Row:
        """Only the two texts are ever cut: the model answers at the end of the prompt."""
        instruction, query, document = (
            self._encoder.head(self._escaper.text(text), 2 * context)
            for text in (instruction, query, document)
        )
        if document_limit:
            document = _start(document, self._token_ends(document), document_limit)
        tokens = self._tokens(instruction, query, document)
        if len(tokens) > context:
            if not truncate:
                raise too_long(f"{what}, with the query,", len(tokens), context)
            query_ends, document_ends = self._token_ends(query), self._token_ends(document)
            room = len(query_ends) + len(document_ends)
            while len(tokens) > context:
                if (room := room - (len(tokens) - context)) < 2:
                    raise RequestError(f"the instruction leaves no room in a context of {context} tokens")
                first, second = share_room(len(query_ends), len(document_ends), room)
                kept = _start(query, query_ends, first), _start(document, document_ends, second)
                tokens = self._tokens(instruction, *kept)
        return Row(tokens, np.zeros(len(tokens), np.int8))

    def _tokens(self, instruction: str, query: str, document: str) -> np.ndarray:
        turns = [("system", instruction)] * bool(instruction) + [("query", query), ("document", document)]
        messages = [{"role": role, "content": content} for role, content in turns]
        asks = bool(self._variables.get("add_generation_prompt"))
        text = self._template.render(messages, None, self._variables, add_generation_prompt=asks)
        return np.array(self._encoder.rendered(text), np.int32)

    def _token_ends(self, text: str) -> list[int]:
        return [end for _, end in self._tokenizer.encode_batch([text], add_special_tokens=False)[0].offsets]


def _start(text: str, token_ends: list[int], tokens: int) -> str:
    return text if tokens >= len(token_ends) else text[: token_ends[tokens - 1] if tokens else 0]
