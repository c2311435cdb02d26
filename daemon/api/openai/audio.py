"""Transcriptions and translations."""

import html
import math
import re
from collections.abc import AsyncGenerator
from typing import Any, ClassVar, Literal

import msgspec
from aiohttp import web
from pydantic import Field

from ....protocol.commands import Transcribe
from ....protocol.errors import Fault, RequestError
from ....protocol.events import Transcribed
from ....protocol.speech import SpeechSegment
from ...catalog.architectures import why_no_speech
from ...catalog.live import LIVE_CONFIG, LiveConfig
from ...pool import POOL
from ...pool.requests.transcript import Transcript
from ..errors import openai_error_event
from ..fields import ModelFields
from ..route import REQUEST_ID, send_stream
from ..upload import read_upload
from ..wire import EVENT_STREAM, data_event, json_response

_OPENAI_NAME = re.compile(r"whisper-1|gpt-.*transcribe.*")


class AudioForm(ModelFields):
    unsupported: ClassVar = {"include": (), "known_speaker_names": ()}

    file: str = Field(json_schema_extra={"format": "binary"})
    language: str | None = Field(default=None, max_length=100, description="If absent, it is detected")
    languages: list[str] = Field(default=[], max_length=1)
    prompt: str = ""
    keywords: list[str] = []
    temperature: float = Field(default=0, ge=0, le=1)
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    timestamp_granularities: list[Literal["word", "segment"]] = []
    stream: bool = False


async def transcribe(request: web.Request, translate: bool = False) -> web.StreamResponse:
    async with read_upload(request, AudioForm) as form:
        if form.stream and form.response_format not in ("json", "text"):
            raise RequestError(f"a stream holds only text, and cannot be {form.response_format}")
        command = Transcribe(
            0,
            form.file,
            translate,
            language=form.language or next(iter(form.languages), None),
            prompt=f"{', '.join(form.keywords)} {form.prompt}".strip(),
            temperature=form.temperature,
            words="word" in form.timestamp_granularities,
        )
        model = await _choose_model(request.app[LIVE_CONFIG], form.model)
        with request.app[POOL].transcribe(model, command) as transcript:
            request[REQUEST_ID] = transcript.id
            if form.stream:
                return await send_stream(request, EVENT_STREAM, _events(transcript), openai_error_event)
            return _whole([window async for window in transcript], form.response_format, command)


async def translate(request: web.Request) -> web.StreamResponse:
    return await transcribe(request, translate=True)


async def _choose_model(live: LiveConfig, name: str) -> str:
    if not name or (_OPENAI_NAME.fullmatch(name) and live.catalog.resolve(name) != name):
        if "transcribe" not in live.catalog.kinds.values():
            await live.look_for_models()
        if not (names := [each for each, kind in live.catalog.kinds.items() if kind == "transcribe"]):
            advice = why_no_speech() or "try `mlxd pull openai/whisper-large-v3-turbo`"
            raise RequestError(f"no model that transcribes is on offer: {advice}", Fault.UNKNOWN_MODEL)
        if (name := live.catalog.resolve(None, "transcribe") or "") not in names:
            raise RequestError(f"model: name one of those that transcribe: {', '.join(names)}")
    await live.check_files(name)
    return name


async def _events(transcript: Transcript) -> AsyncGenerator[bytes, None]:
    text = ""
    async for window in transcript:
        delta = _text(window.segments) if text else _text(window.segments).lstrip()
        text += delta
        progress = {"seconds": window.seconds, "duration": window.duration}
        yield data_event({"type": "transcript.text.delta", "delta": delta} | progress)
    yield data_event({"type": "transcript.text.done", "text": text})


def _whole(windows: list[Transcribed], form: str, command: Transcribe) -> web.Response:
    segments, last = [segment for window in windows for segment in window.segments], windows[-1]
    text = _text(segments).lstrip()
    if form == "text":
        return web.Response(text=text + "\n")
    if form == "srt":
        return web.Response(text="".join(f"{n}\n{_cue(each, ',')}" for n, each in enumerate(segments, 1)))
    if form == "vtt":
        return web.Response(text="WEBVTT\n\n" + "".join(_cue(each, ".") for each in segments))
    reply: dict[str, Any] = {"text": text, "usage": {"type": "duration", "seconds": math.ceil(last.seconds)}}
    if form == "verbose_json":
        listed = [{"id": index, **msgspec.structs.asdict(each)} for index, each in enumerate(segments)]
        words = [word for each in listed for word in each.pop("words")]
        task, language = ("translate", "english") if command.translate else ("transcribe", last.language)
        reply |= {"task": task, "language": language, "duration": last.seconds, "segments": listed}
        reply |= {"words": words} if command.words else {}
    return json_response(reply)


def _text(segments: list[SpeechSegment]) -> str:
    return "".join(segment.text for segment in segments)


def _cue(segment: SpeechSegment, decimal_mark: str) -> str:
    """One subtitle. A blank line or an arrow in its text would start another."""
    start, end = (
        f"{time // 3600:02.0f}:{time // 60 % 60:02.0f}:{time % 60:06.3f}".replace(".", decimal_mark)
        for time in (segment.start, segment.end)
    )
    text = " ".join(segment.text.split())
    text = html.escape(text, quote=False) if decimal_mark == "." else re.sub("-+>", "->", text)
    return f"{start} --> {end}\n{text}\n\n"
