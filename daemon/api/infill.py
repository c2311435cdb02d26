"""llama.cpp's `/infill`, which editor plugins call on each pause in typing."""

from functools import reduce
from typing import Annotated, Any, ClassVar

from aiohttp import web
from msgspec.structs import replace
from pydantic import AliasChoices, Field

from ...protocol.events import Channel, Finished
from ...protocol.generation import Generation, Infill, SourceFile
from .body import Body, Items
from .fields import MAX_COUNT, MAX_INPUTS, NUMBER, REPLY_LIMIT_NAMES, ReplyLimit
from .openai.chunks import timings
from .openai.options import CompletionOptions
from .output import Output
from .relay import Writer, relay
from .wire import data_event

_MAX_FIELDS = 100


class ExtraFile(Body):
    filename: str = ""
    text: str


class InfillRequest(CompletionOptions):
    unsupported: ClassVar = CompletionOptions.unsupported | {"n": (1,), "n_cmpl": (1,), "n_probs": (0,)}

    input_prefix: str = ""
    input_suffix: str = ""
    input_extra: Items[ExtraFile] = Field(default=[], max_length=MAX_INPUTS)
    prompt: str = Field(default="", description="The end of the prefix: the line up to the cursor")
    max_tokens: ReplyLimit | Annotated[int, Field(ge=0, le=0), NUMBER] | None = Field(
        default=None,
        validation_alias=AliasChoices(*REPLY_LIMIT_NAMES),
        description="0: only bring the prompt into the cache",
    )
    n_indent: int = Field(default=0, ge=0, le=MAX_COUNT, description="End at a line with less indentation")
    response_fields: Items[str] = Field(
        default=[], max_length=_MAX_FIELDS, description="Such as `timings/prompt_n`"
    )

    def generation(self) -> Generation:
        files = tuple(SourceFile(file.filename, file.text) for file in self.input_extra)
        prompt = Infill(self.input_prefix + self.prompt, self.input_suffix, files, self.n_indent)
        generation = self._generation(prompt)
        return replace(generation, max_tokens=1) if self.max_tokens == 0 else generation


async def infill(request: web.Request, body: InfillRequest) -> web.StreamResponse:
    return await relay(request, body, [body.generation()], InfillWriter(body))


class InfillWriter(Writer):
    def __init__(self, body: InfillRequest) -> None:
        self._body = body

    def write(self, output: Output) -> bytes:
        text = self._text(output)
        data = data_event({"index": 0, "content": text, "stop": False}) if text else b""
        return data + data_event(self._result("", output.finished)) if output.finished else data

    def ping(self) -> bytes:
        return data_event({"index": 0, "content": "", "stop": False})

    def whole(self, outputs: list[Output]) -> dict[str, Any]:
        (output,) = outputs
        assert output.finished
        return self._result(self._text(output), output.finished)

    def _text(self, output: Output) -> str:
        return "" if self._body.max_tokens == 0 else output.text(Channel.CONTENT)

    def _result(self, content: str, finished: Finished) -> dict[str, Any]:
        usage, word = finished.usage, finished.stop_string
        result = {
            "index": 0,
            "content": content,
            "stop": True,
            "stop_type": "word" if word else "eos" if word is None and finished.reason == "stop" else "limit",
            "stopping_word": word or "",
            "model": self._body.model,
            "tokens_predicted": usage.completion_tokens,
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_cached": usage.cached_tokens,
            "truncated": False,
            "timings": timings(usage, 1),
        }
        if not self._body.response_fields:
            return result
        chosen = {path: reduce(_member, path.split("/"), result) for path in self._body.response_fields}
        return {path: value for path, value in chosen.items() if value is not None}


def _member(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None
