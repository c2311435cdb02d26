"""A step transcribes one window of one recording. Requests take turns, and a new one goes first."""

from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
import numpy as np
from msgspec.structs import replace

from ....protocol.commands import Cancel, Command, Load, SetBudget, Transcribe
from ....protocol.errors import RequestError
from ....protocol.events import ModelInfo, RequestEvent, Stats, Transcribed
from ...model.device import set_limits
from ...model.hooks.speech import LANGUAGES, RATE, WINDOW, load_transcriber
from ...runtime.link import failure
from .recording import Recording

# A window's temporaries are first taken to be this and half the weights. Whisper tiny's measure 120 MB,
# and more with the times of words. A higher peak raises what the worker asks for.
_BASE_WORKSPACE = 300_000_000
_SILENCE = 0.001  # -60 dB. A window that never gets louder is skipped, as Whisper would invent words for it
_SHORTEST_WINDOW = RATE // 10  # no word fits in less


@dataclass
class _Job:
    command: Transcribe  # its position moves on with each window
    recording: Recording
    last_step: int = 0


class TranscriptionService:
    def __init__(self, load: Load) -> None:
        self.events: list[RequestEvent] = []
        self._model, self._wire = load_transcriber(Path(load.folder)), load.wire_memory
        self._jobs: dict[int, _Job] = {}
        self._steps = 0
        mx.reset_peak_memory()  # from here on it shows what a window takes
        weights = mx.get_active_memory()
        least = weights + weights // 2 + _BASE_WORKSPACE
        self.info = ModelInfo(load.kind, 0, weights, min_budget=least, max_budget=least)
        assert load.memory_budget
        self._set_budget(load.memory_budget, load.memory_ceiling or load.memory_budget)
        if least > self._ceiling:
            raise ValueError(f"it needs {least:,} bytes, and the memory budget is {self._ceiling:,}")

    def handle(self, command: Command) -> None:
        match command:
            case Transcribe():
                self._jobs[command.id] = _Job(command, Recording(command.path))
            case Cancel():
                self._jobs.pop(command.id, None)
            case SetBudget():
                self._set_budget(command.memory_budget, command.memory_ceiling)
            case _ if not isinstance(command, Load):
                self.events.append(failure(command.id, RequestError("this model can only transcribe")))

    def step(self) -> bool:
        if not self._jobs or self._needed() > self._budget:
            return False
        job = min(self._jobs.values(), key=lambda job: job.last_step)
        self._steps = job.last_step = self._steps + 1
        try:
            event = self._transcribe_window(job)
        except Exception as error:
            event = failure(job.command.id, error)
        self.events.append(event)
        if not isinstance(event, Transcribed) or event.last:
            del self._jobs[event.id]
        return True

    def stats(self) -> Stats:
        needed = self._needed() if self._jobs else self.info.min_budget
        return Stats(
            self._budget,
            context=0,
            memory_used=self.info.weight_bytes,
            peak_memory=mx.get_peak_memory(),
            running=len(self._jobs),
            memory_needed=needed,
            memory_wanted=needed,
        )

    def close(self) -> None:
        self._jobs.clear()

    def _transcribe_window(self, job: _Job) -> Transcribed:
        command, start = job.command, job.command.position.sample
        self._model.check(command)
        samples = job.recording.read(start, WINDOW + 1)  # one more shows whether the recording goes on
        window = samples[:WINDOW]
        if len(window) < _SHORTEST_WINDOW or np.abs(window).max() < _SILENCE:
            segments, position = [], replace(command.position, sample=start + len(window))
        else:
            mx.random.seed(start)  # so that sampling gives the same words beside others, and after a crash
            segments, position = self._model.transcribe(window, command)
        for segment in segments:
            segment.seek = start * 100 // RATE
            for timed in (segment, *segment.words):  # a model may name a time past the end of the sound
                timed.start, timed.end = (
                    round(min(start / RATE + time, position.sample / RATE), 2)
                    for time in (timed.start, timed.end)
                )
        job.command = replace(command, position=position)
        return Transcribed(
            command.id,
            segments,
            position,
            LANGUAGES.get(position.language or "", "unknown"),
            position.sample / RATE,
            job.recording.seconds,
            last=position.sample == start + len(samples),
        )

    def _needed(self) -> int:
        return max(self.info.min_budget, min(mx.get_peak_memory(), self._ceiling))

    def _set_budget(self, budget: int, ceiling: int) -> None:
        self._budget, self._ceiling = budget, ceiling
        set_limits(budget, max(0, budget - self.info.weight_bytes), self._wire)
        mx.clear_cache()
