"""Reads a request's images, one at a time and as seldom as it can.

A few bytes of a file can cost Pillow any time or memory, even in the header. So only a child process opens
one, and the worker sees just the resized pixels.

An agent sends every earlier screenshot again with each turn. What was learnt of an image is therefore
remembered, and its pixels are made again only if the tower turns out to need them.
"""

import hashlib
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from ....protocol.child.process import ChildFailed, ChildProcess, Limits
from ....protocol.errors import context_overflow
from ....protocol.files import BadFile
from ....protocol.generation import Image
from ....protocol.lru_cache import LruCache
from ....protocol.vision import image_error, image_note
from ...plan.spans import Layout, PreparedImage
from .decoding import Size, decode, read_size
from .processors import Processor, Tiles

# Several times what the largest ordinary file takes, and more memory than the limits on pixels allow.
_DECODING = Limits(cpu_seconds=10, max_bytes=340_000_000)
_HEADER = _DECODING._replace(cpu_seconds=1)  # a file that fills the body takes 0.2 s
# The request has been accepted by then, so an image that just kept within the limits must not fail.
_DECODING_AGAIN = Limits(cpu_seconds=100, max_bytes=680_000_000)
_REMEMBERED_IMAGES = 4096
_WAITING_TILE_BYTES = 64 << 20

_Key = tuple[bytes, bool]  # a hash of the file, and whether low detail was asked for

_child = ChildProcess(*_DECODING)


class ImageReader:
    def __init__(self, processor: Processor) -> None:
        self.processor = processor
        self._tower_thread = ThreadPoolExecutor(1, "tiles")
        # Where an image cannot be read, these two hold the cause.
        self._sizes: LruCache[_Key, Size | str] = LruCache(_REMEMBERED_IMAGES)  # once resized
        self._decoded: LruCache[_Key, tuple[bytes, Layout] | str] = LruCache(_REMEMBERED_IMAGES)
        self._tiles: LruCache[bytes, Tiles] = LruCache(_WAITING_TILE_BYTES)  # by digest

    def read(self, images: Sequence[Image], context: int | None = None) -> list[PreparedImage | str]:
        """Each image, or the note for an optional one that cannot be read.

        The headers come first, since they are enough to refuse an image or a prompt that is too large.
        """
        keys = [(hashlib.sha256(image.source.encode()).digest(), image.low_detail) for image in images]
        sizes: list[Size | str] = []
        for number, (image, key) in enumerate(zip(images, keys, strict=True), 1):
            sizes.append(size := self._sizes.get(key) or self._read_header(image))
            self._sizes.put(key, size)
            _refuse_unreadable(number, image, size)
        tokens = sum(self.processor.layout(size).tokens for size in sizes if not isinstance(size, str))
        if context and tokens >= context:
            raise context_overflow(tokens, context)

        read: list[PreparedImage | str] = []
        for number, (image, key, size) in enumerate(zip(images, keys, sizes, strict=True), 1):
            found = size if isinstance(size, str) else self._decoded.get(key) or self._decode(image, size)
            self._decoded.put(key, found)
            _refuse_unreadable(number, image, found)
            if isinstance(found, str):
                read.append(image_note(found))
            else:
                read.append(PreparedImage(*found, image.source, image.low_detail))
        return read

    def tiles(self, image: PreparedImage) -> Future[Tiles]:
        if (tiles := self._tiles.pop(image.digest)) is None:
            return self._tower_thread.submit(self._decode_again, image)
        ready: Future[Tiles] = Future()
        ready.set_result(tiles)
        return ready

    def drop_tiles(self) -> None:
        """Call when no request is left to need them."""
        self._tiles = LruCache(_WAITING_TILE_BYTES)

    def _read_header(self, image: Image) -> Size | str:
        try:
            size = _child.run(read_size, image.source, limits=_HEADER)
        except BadFile as error:
            return str(error)
        except ChildFailed as error:
            return f"reading its header {error}"
        return self.processor.resized(size, image.low_detail)

    def _decode(self, image: Image, size: Size) -> tuple[bytes, Layout] | str:
        try:
            layout, tiles = self._pixels(image.source, size, _DECODING)
        except BadFile as error:
            return str(error)
        except ChildFailed as error:
            return f"decoding it {error}. Scale it down"
        # The disk cache outlives a change of the processor's settings, so they are part of the digest.
        hashed = hashlib.sha256(repr((layout, self.processor.normalization)).encode())
        hashed.update(tiles.data)
        self._tiles.put(hashed.digest(), tiles, tiles.nbytes)
        return hashed.digest(), layout

    def _decode_again(self, image: PreparedImage) -> Tiles:
        size = _child.run(read_size, image.source, limits=_DECODING_AGAIN)
        return self._pixels(image.source, self.processor.resized(size, image.low_detail), _DECODING_AGAIN)[1]

    def _pixels(self, source: str, size: Size, limits: Limits) -> tuple[Layout, Tiles]:
        resample = int(self.processor.settings.resample)
        upright, data = _child.run(decode, [source], size, resample, limits=limits)
        pixels = np.frombuffer(data, np.uint8).reshape(upright[1], upright[0], 3)
        return self.processor.layout(upright), self.processor.tiles(pixels)


def _refuse_unreadable(number: int, image: Image, found: object) -> None:
    if isinstance(found, str) and not image.optional:
        raise image_error(number, found)
