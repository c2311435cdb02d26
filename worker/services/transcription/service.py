"""A step transcribes one window of one recording. Requests take turns, and a new one goes first."""

from pathlib import Path

import mlx.core as mx
import numpy as np
from msgspec.structs import replace

from ....protocol.commands import Cancel, Command, Load, SetBudget, Transcribe
from ....protocol.errors import RequestError
from ....protocol.events import ModelInfo, RequestEvent, Stats, Transcribed
from ....protocol.speech import Position, SpeechSegment
from ...model.device import set_limits
from ...model.hooks.speech import LANGUAGES, RATE, load_transcriber
from ...runtime.link import failure
from .recording import Recording

# A window's temporaries are first taken to be this and half the weights. Whisper tiny's measure 120 MB,
# and more with the times of words. A higher peak raises what the worker asks for.
_BASE_WORKSPACE = 300_000_000
_SILENCE = 0.001  # -60 dB. A window that never gets louder is skipped, as Whisper would invent words for it
_SHORTEST_WINDOW = RATE // 10  # no word fits in less
_WINDOW = 30 * RATE  # what Whisper reads at once
_PAUSE, _BREATH = RATE // 5, 6 * RATE  # a pause between words, and a span in which a speaker makes one
_CONTEXT_CHARACTERS = 100  # about a sentence, which leaves most of Whisper's 223 tokens to the user's prompt


class TranscriptionService:
    def __init__(self, load: Load) -> None:
        self.events: list[RequestEvent] = []
        self._model, self._wire = load_transcriber(Path(load.folder)), load.wire_memory
        self._jobs: dict[int, tuple[Transcribe, Recording]] = {}  # in the order of their turns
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
                self._jobs[command.id] = command, Recording(command.path)
            case Cancel():
                self._jobs.pop(command.id, None)
            case SetBudget():
                self._set_budget(command.memory_budget, command.memory_ceiling)
            case _ if not isinstance(command, Load):
                self.events.append(failure(command.id, RequestError("this model can only transcribe")))

    def step(self) -> bool:
        if not self._jobs or self._needed() > self._budget:
            return False
        command, recording = min(self._jobs.values(), key=lambda job: job[0].position.sample > 0)
        del self._jobs[command.id]
        try:
            self.events.append(window := self._transcribe_window(command, recording))
            if not window.last:
                self._jobs[command.id] = replace(command, position=window.position), recording
        except Exception as error:
            self.events.append(failure(command.id, error))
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

    def _transcribe_window(self, command: Transcribe, recording: Recording) -> Transcribed:
        self._model.check(command)
        start, segments, language = command.position.sample, [], None
        samples = recording.read(start, _WINDOW + 1)  # one more shows whether the recording goes on
        last = len(samples) <= _WINDOW
        window = samples if last else _until_pause(samples[:_WINDOW])
        if len(window) >= _SHORTEST_WINDOW and np.abs(window).max() >= _SILENCE:
            mx.random.seed(start)  # so that sampling gives the same words beside others, and after a crash
            segments, language = self._model.transcribe(window, command)
        position = Position(start + len(window), language or command.position.language, _context(segments))
        for segment in segments:
            segment.seek = start * 100 // RATE
            for timed in (segment, *segment.words):  # a model may name a time past the end of the sound
                timed.start, timed.end = (
                    round(min(start / RATE + time, position.sample / RATE), 2)
                    for time in (timed.start, timed.end)
                )
        name = LANGUAGES.get(position.language or "", "unknown")
        return Transcribed(
            command.id, segments, position, name, position.sample / RATE, recording.seconds, last
        )

    def _needed(self) -> int:
        return max(self.info.min_budget, min(mx.get_peak_memory(), self._ceiling))

    def _set_budget(self, budget: int, ceiling: int) -> None:
        self._budget, self._ceiling = budget, ceiling
        set_limits(budget, max(0, budget - self.info.weight_bytes), self._wire)
        mx.clear_cache()


def _until_pause(samples: np.ndarray) -> np.ndarray:
    """Cuts a window at the latest of its quietest moments. Every family loses words that an edge cuts."""
    energies = np.square(samples[-_BREATH:]).reshape(-1, _PAUSE).sum(axis=1)
    return samples[: len(samples) - int(energies[::-1].argmin()) * _PAUSE - _PAUSE // 2]


def _context(segments: list[SpeechSegment]) -> str:
    """By Whisper's own rule, a window that came out badly is not passed on, or its loop would last."""
    return "".join(each.text for each in segments if each.temperature <= 0.5)[-_CONTEXT_CHARACTERS:].strip()
