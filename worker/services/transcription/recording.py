"""An uploaded file as 16 kHz mono samples, of which only one window is in memory."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, groupby
from typing import BinaryIO

import av
import numpy as np
from av.error import FFmpegError, InvalidDataError

from ....protocol.errors import Fault, RequestError
from ...model.hooks.speech import RATE

_MAX_HOURS = 10
_MIN_RATE = 4000  # too low for speech. Far below it, one frame would resample to gigabytes
# By default FFmpeg also reads playlists, in which an upload could name any file or address.
_ONLY_MEDIA = {
    "format_whitelist": "aac,aiff,amr,asf,avi,caf,flac,flv,matroska,mov,mp3,mpeg,mpegts,ogg,wav",
    "protocol_whitelist": "none",
}
# FFmpeg takes one track of a field recorder's three or six for a subwoofer's, which it would leave out.
_EVERY_CHANNEL = {"lfe_mix_level": "1"}


class Recording:
    def __init__(self, path: str) -> None:
        self.seconds: float | None = None  # as the file declares. A browser's recording does not
        self._chunks = self._decode(path)
        self._held, self._end = np.empty(0, np.int16), 0  # the last samples that were read, and their end

    def read(self, start: int, count: int) -> np.ndarray:
        """Fewer samples only at the end of the recording. `start` never moves back."""
        chunks = [self._held]
        while self._end < start + count and (chunk := next(self._chunks, None)) is not None:
            # Seeking is not exact in most formats, so a resumed request decodes what it skips.
            chunks = [*chunks, chunk] if self._end > start else [chunk]
            self._end += len(chunk)
            _check_length(self._end / RATE)
        if not self._end:
            raise RequestError("the file holds no sound")
        held = np.concatenate(chunks)
        self._held = held[len(held) - (self._end - start) :]
        return self._held[:count].astype(np.float32) / 2**15

    def _decode(self, path: str) -> Iterator[np.ndarray]:
        try:
            with open(path, "rb") as file:
                # A resampler takes one form of input, and files that were joined may hold several.
                for (rate, *_), frames in groupby(self._frames(file), _form):
                    if rate < _MIN_RATE:
                        raise RequestError(f"the file's sample rate, {rate} Hz, is too low for speech")
                    resampler = av.AudioResampler("s16", "mono", RATE, options=_EVERY_CHANNEL)
                    for frame in chain(frames, [None]):  # None flushes it
                        yield from (each.to_ndarray()[0] for each in resampler.resample(frame))
        except FFmpegError:
            raise RequestError(
                "the file is damaged, or is not a recording: send wav, mp3, m4a, ogg, webm, flac or a video"
            ) from None

    def _frames(self, file: BinaryIO) -> Iterator[av.AudioFrame]:
        with av.open(file, "r", options=_ONLY_MEDIA) as container:
            if container.duration:
                self.seconds = seconds = container.duration / av.time_base
                _check_length(seconds)
            if not container.streams.audio:
                return
            for packet in container.demux(audio=0):
                with suppress(InvalidDataError):  # as players do, since recordings are often cut off
                    yield from packet.decode()


def _form(frame: av.AudioFrame) -> tuple[int, str, str]:
    return frame.sample_rate, frame.format.name, frame.layout.name


def _check_length(seconds: float) -> None:
    if seconds > _MAX_HOURS * 3600:
        raise RequestError(f"the recording is over the limit of {_MAX_HOURS} hours", Fault.TOO_LARGE)
