"""Reads a request's images, on threads of its own and as seldom as it can.

An agent sends every earlier screenshot again with each turn. What was learnt of an image is therefore
remembered, and its pixels are made again only if the tower turns out to need them.
"""

import hashlib
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from PIL.Image import Image as Opened

from ...protocol.generation import Image
from ...protocol.vision import image_error, image_note
from ..plan.spans import Layout, PreparedImage
from ..remembered import Remembered
from .decoding import BadImage, decode, open_image
from .processors import Processor, Tiles

_THREADS = 2  # each may hold a few copies of the largest image
_REMEMBERED_IMAGES = 4096
_REMEMBERED_TILE_BYTES = 64 << 20

_Known = tuple[bytes, Layout] | str  # an image's digest and layout, or why it cannot be read


class ImageReader:
    def __init__(self, processor: Processor) -> None:
        self.processor = processor
        self._threads = ThreadPoolExecutor(_THREADS, "images")
        self._known: Remembered[tuple[bytes, bool], _Known] = Remembered(_REMEMBERED_IMAGES)
        self._tiles: Remembered[bytes, Tiles] = Remembered(_REMEMBERED_TILE_BYTES)  # by the image's digest

    def read(self, images: Sequence[Image]) -> Iterator[PreparedImage | str]:
        """Each image, or the note for an optional one that cannot be read.

        Every header is checked first. An image is then decoded only when the caller asks for it.
        """
        keys = [(hashlib.sha256(image.source.encode()).digest(), image.low_detail) for image in images]
        found: dict[tuple[bytes, bool], _Known | Opened] = {}
        for number, (image, key) in enumerate(zip(images, keys, strict=True), 1):
            found[key] = found.get(key) or self._known.get(key) or _opened(image)
            _refuse_unreadable(number, image, found[key])
        for number, (image, key) in enumerate(zip(images, keys, strict=True), 1):
            if isinstance(known := found[key], Opened):
                found[key] = known = self._threads.submit(self._learn, known, image.low_detail).result()
            self._known.put(key, known)
            _refuse_unreadable(number, image, known)
            yield (
                image_note(known)
                if isinstance(known, str)
                else PreparedImage(*known, image.source, image.low_detail)
            )

    def tiles(self, image: PreparedImage) -> Future[Tiles]:
        if (tiles := self._tiles.pop(image.digest)) is None:
            return self._threads.submit(
                lambda: self.processor.prepare(decode(open_image(image.source)), image.low_detail)[1]
            )
        ready: Future[Tiles] = Future()
        ready.set_result(tiles)
        return ready

    def _learn(self, image: Opened, low_detail: bool) -> _Known:
        try:
            layout, tiles = self.processor.prepare(decode(image), low_detail)
        except BadImage as error:
            return str(error)
        # The disk cache outlives a change of the processor's settings, so they are part of the digest.
        hashed = hashlib.sha256(repr((layout, self.processor.normalization)).encode())
        hashed.update(tiles.data)
        self._tiles.put(hashed.digest(), tiles, tiles.nbytes)
        return hashed.digest(), layout


def _opened(image: Image) -> Opened | str:
    try:
        return open_image(image.source)
    except BadImage as error:
        return str(error)


def _refuse_unreadable(number: int, image: Image, found: _Known | Opened) -> None:
    if isinstance(found, str) and not image.optional:
        raise image_error(number, found)
