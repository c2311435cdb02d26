"""`/v1/completions`: prompts with no template."""

from typing import Annotated, Any

from aiohttp import web
from msgspec import Raw
from pydantic import Field

from ....protocol.commands import Detokenize
from ....protocol.errors import RequestError
from ....protocol.events import Channel, Detokenized, Logprob
from ....protocol.generation import Generation, Infill, RawText, RawTokens
from ..body import Items
from ..fields import MAX_CHOICES, Tokens, TopLogprobs
from ..output import Output, finite
from ..relay import relay
from ..route import ask
from ..wire import encode
from .chunks import ChunkWriter
from .options import CompletionOptions


class CompletionRequest(CompletionOptions):
    prompt: (
        str
        | Annotated[Items[str], Field(min_length=1)]
        | Tokens
        | Annotated[Items[Tokens], Field(min_length=1)]
    )
    suffix: str = Field(default="", description="The text after the gap that the model is to fill")
    add_special_tokens: bool = True
    logprobs: TopLogprobs | None = None
    echo: bool = False
    best_of: int | None = None

    def prompts(self) -> list[RawText | RawTokens]:
        given: Any = self.prompt
        batch = [given] if isinstance(given, str) or isinstance(given[0], int) else given
        if len(batch) * self.n > MAX_CHOICES:
            raise RequestError(f"the number of prompts times `n` is over the limit of {MAX_CHOICES}")
        return [
            RawText(one, self.add_special_tokens) if isinstance(one, str) else RawTokens(one) for one in batch
        ]

    def generation(self, prompt: RawText | RawTokens) -> Generation:
        if self.best_of not in (None, 1, self.n):
            raise RequestError("`best_of` is not supported")
        if self.echo and self.logprobs is not None:
            raise RequestError("`echo` with `logprobs` is not supported: prompts are not scored")
        if not self.suffix:
            return self._generation(prompt, top_logprobs=self.logprobs)
        if isinstance(prompt, RawTokens):
            raise RequestError("`suffix` needs a prompt of text, not token ids")
        return self._generation(Infill(prompt.text, self.suffix), top_logprobs=self.logprobs)


async def completions(request: web.Request, body: CompletionRequest) -> web.StreamResponse:
    prompts = body.prompts()
    generations = [body.generation(prompt) for prompt in prompts]
    echoes = [await _text_of(request, body.model, prompt) if body.echo else "" for prompt in prompts]
    return await relay(request, body, generations, CompletionWriter(body, echoes))


async def _text_of(request: web.Request, model: str, prompt: RawText | RawTokens) -> str:
    if isinstance(prompt, RawText):
        return prompt.text
    return (await ask(request, model, Detokenize(0, prompt.tokens), Detokenized)).text


class CompletionWriter(ChunkWriter):
    id_prefix = "cmpl"
    chunk_object = whole_object = "text_completion"

    def __init__(self, body: CompletionRequest, echoes: list[str]) -> None:
        super().__init__(body, prompts=len(echoes))
        self._wants_logprobs = body.logprobs is not None
        self._unsent_echoes = dict(enumerate(echo for echo in echoes for _ in range(body.n)))
        self._offsets = [0] * len(self._unsent_echoes)

    def write(self, output: Output) -> bytes:
        if output.finished:
            return self.last_chunk(self._choice(output), output.finished)
        return self.chunk(self._choice(output)) if output.text(Channel.CONTENT) or output.logprobs else b""

    def ping(self) -> bytes:
        return self.chunk({"index": 0, "text": "", "logprobs": None, "finish_reason": None})

    def whole(self, outputs: list[Output]) -> dict[str, Any]:
        return self.completion([self._choice(output) for output in outputs], outputs)

    def _choice(self, output: Output) -> dict[str, Any]:
        return {
            "index": output.choice,
            "text": self._unsent_echoes.pop(output.choice, "") + output.text(Channel.CONTENT),
            "logprobs": self._logprobs(output) if self._wants_logprobs else None,
            "finish_reason": output.finished.reason if output.finished else None,
        }

    def _logprobs(self, output: Output) -> dict[str, Any]:
        entries = [entry for entry in output.logprobs if entry.channel is not None]
        offsets = []
        for entry in entries:
            offsets.append(self._offsets[output.choice])
            self._offsets[output.choice] += _characters_started(entry.token)
        return {
            "tokens": [_spell(entry.token) for entry in entries],
            "token_logprobs": [finite(entry.logprob) for entry in entries],
            "top_logprobs": list(map(_alternatives, entries)),
            "text_offset": offsets,
        }


def _alternatives(entry: Logprob) -> Raw:
    """The sampled token is always among them, so there may be one more than was asked for."""
    pairs = (*entry.top, (entry.token, entry.logprob))
    return Raw(encode({_spell(token): finite(value) for token, value in pairs}))


def _characters_started(token: bytes) -> int:
    return sum(byte & 0xC0 != 0x80 for byte in token)


def _spell(token: bytes) -> str:
    """Parts of characters are spelt as OpenAI does, which keeps them apart as keys."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)
