"""Reads a request's images, on threads of its own and as seldom as it can.

An agent sends every earlier screenshot again with each turn. What was learnt of an image is therefore
remembered, and its pixels are made again only if the tower turns out to need them.
"""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from ...protocol.generation import Image
from ...protocol.vision import image_error
from ..plan.spans import Layout, Picture
from .decoding import BadImage, decode, open_image
from .processors import Processor, Tiles

_THREADS = 2  # each may hold a few copies of the largest picture
_REMEMBERED_PICTURES = 4096
_REMEMBERED_TILE_BYTES = 64 << 20


class PictureReader:
    def __init__(self, processor: Processor) -> None:
        self.processor = processor
        self._threads = ThreadPoolExecutor(_THREADS, "images")
        self._lock = threading.Lock()
        self._known: OrderedDict[bytes, tuple[bytes, Layout]] = OrderedDict()  # by the hash of the source
        self._tiles: OrderedDict[bytes, Tiles] = OrderedDict()  # by the picture's digest

    def read(self, images: Sequence[Image]) -> Iterator[Picture]:
        """Checks every header first. Each image is then decoded only when the caller asks for it."""
        keys = [hashlib.sha256(f"{image.low_detail}{image.source}".encode()).digest() for image in images]
        for number, (image, key) in enumerate(zip(images, keys, strict=True), 1):
            if key not in self._known:
                with _naming(number):
                    open_image(image.source)
        for number, (image, key) in enumerate(zip(images, keys, strict=True), 1):
            with self._lock:
                known = self._known.pop(key, None)
            if known is None:
                with _naming(number):
                    known = self._threads.submit(self._learn, image).result()
            with self._lock:
                self._known[key] = known
                if len(self._known) > _REMEMBERED_PICTURES:
                    self._known.popitem(last=False)
            yield Picture(*known, image.source, image.low_detail)

    def tiles(self, picture: Picture) -> Future[Tiles]:
        with self._lock:
            tiles = self._tiles.pop(picture.digest, None)
        if tiles is None:
            return self._threads.submit(lambda: self._prepare(picture)[1])
        ready: Future[Tiles] = Future()
        ready.set_result(tiles)
        return ready

    def _prepare(self, image: Image | Picture) -> tuple[Layout, Tiles]:
        return self.processor.prepare(decode(open_image(image.source)), image.low_detail)

    def _learn(self, image: Image) -> tuple[bytes, Layout]:
        layout, tiles = self._prepare(image)
        # The disk cache outlives a change of the processor's settings, so they are part of the digest.
        hashed = hashlib.sha256(repr((layout, self.processor.normalization)).encode())
        hashed.update(tiles.data)
        with self._lock:
            self._tiles[hashed.digest()] = tiles
            while sum(kept.nbytes for kept in self._tiles.values()) > _REMEMBERED_TILE_BYTES:
                self._tiles.popitem(last=False)
        return hashed.digest(), layout


@contextmanager
def _naming(number: int) -> Iterator[None]:
    try:
        yield
    except BadImage as error:
        raise image_error(number, str(error)) from None
