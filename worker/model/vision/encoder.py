"""Runs a tower over images, a slice of time at a go."""

import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property

import mlx.core as mx
from mlx.utils import tree_flatten

from ....protocol.errors import Fault, RequestError
from ....protocol.vision import FAMILIES, tower_files
from ...plan.images import ImageCost
from ...plan.spans import Layout, PreparedImage
from ...text.images.processors import Tiles
from ...text.images.reader import ImageReader
from .. import device
from ..hooks.loader import load_weights
from ..measure import nbytes
from ..weights import read_weights
from .towers.tower import Slices, Tower, tower_weights


class ImageEncoder:
    """The tower is built at the first image. Its weights are lazy: each slice reads those that it uses.

    That may be days after the language model was read, so every read checks that the files are the same.
    """

    def __init__(self, reader: ImageReader, dtype: str = "auto") -> None:
        self.config, self._reader, self._asked_dtype = reader.processor.config, reader, dtype
        self._tower: Tower | None = None
        self._in_memory = False  # all of the tower's weights have been read

    @property
    def tower(self) -> Tower:
        if self._tower is None:
            with self._reading():
                self._tower = self._load()
        return self._tower

    def unload(self) -> None:
        self._tower, self._in_memory = None, False

    def _reading(self) -> AbstractContextManager[None]:
        return nullcontext() if self._in_memory else self._reader.processor.stamps.unchanged()

    def _load(self) -> Tower:
        tower = _tower_class(FAMILIES[self.config["model_type"]])(self.config)
        try:
            stored = read_weights(tower_files(self._reader.processor.folder))
        except ValueError as error:
            raise RequestError(f"the vision tower does not load: {error}", Fault.UNAVAILABLE) from None
        # Checkpoints also carry what inference never reads, such as a pooling head or rotary tables.
        load_weights(tower, tower_weights(stored, tower.shape.patch), allow_spare=True)
        device.use_fastest_dtype(tower, self._asked_dtype)
        return tower

    def cost(self, layout: Layout) -> ImageCost:
        tower, size = self.tower, self._dtype.size
        return ImageCost(
            self._weight_bytes, tower.feature_bytes(layout, size), tower.working_bytes(layout, size)
        )

    @cached_property
    def _weight_bytes(self) -> int:
        return nbytes(self.tower.parameters())

    @cached_property
    def _dtype(self) -> mx.Dtype:
        layer = self.tower.patch_embedding
        arrays = [layer[name] for name in ("weight", "scales") if name in layer]
        arrays += [array for _, array in tree_flatten(self.tower.parameters())]
        return next(array.dtype for array in arrays if mx.issubdtype(array.dtype, mx.floating))

    def start(self, image: PreparedImage) -> "Encoding":
        tiles = self._reader.tiles(image)
        return Encoding(tiles, self._slices(tiles), self._reading)

    def _slices(self, tiles: Future[Tiles]) -> Slices:
        factor, offset = map(mx.array, self._reader.processor.normalization)

        def normalize(pixels: mx.array) -> mx.array:
            return (pixels * factor + offset).astype(self._dtype)

        features = []
        for tile in tiles.result():
            features.append((yield from self.tower.encode(mx.array(tile), normalize)))
            yield features[-1]
        with self._reading():
            mx.eval(self.tower.parameters())  # also any that this image did not use
        self._in_memory = True
        return mx.concatenate(features, axis=1)


class Encoding:
    """One image's way through the tower."""

    def __init__(
        self, tiles: Future[Tiles], slices: Slices, reading: Callable[[], AbstractContextManager[None]]
    ) -> None:
        """`reading` guards work that may read the tower's files."""
        self._tiles, self._slices, self._reading = tiles, slices, reading
        self.features: mx.array | None = None  # `[1 + taps, tokens, width]`, once it has ended

    def advance(self, seconds: float) -> bool:
        """Work for about this long, and for at least one slice. Returns whether the features are ready."""
        deadline, running = time.perf_counter() + seconds, []
        if not wait([self._tiles], seconds).done:
            return False
        with self._reading():
            while self.features is None and (not running or time.perf_counter() < deadline):
                try:
                    queued = next(self._slices)
                except StopIteration as end:
                    self.features = queued = end.value
                mx.async_eval(queued)  # before the wait, so the device is never idle
                mx.eval(running)
                running = [queued]
            mx.eval(running)
        return self.features is not None

    def finish(self) -> mx.array:
        """The features. Work is left only where a runner replays the plans of a faster one."""
        while self.features is None:
            self.advance(1)
        return self.features


def _tower_class(family: str) -> Callable[..., Tower]:
    # Imported here, since they bring transformers' config classes, which text alone never needs.
    from .towers import gemma4, pixtral, qwen, siglip

    return {
        "qwen": qwen.QwenTower,
        "gemma3": siglip.Gemma3Tower,
        "gemma4": gemma4.Gemma4Tower,
        "gemma4_unified": gemma4.Gemma4UnifiedTower,
        "pixtral": pixtral.PixtralTower,
        "smolvlm": siglip.SmolVlmTower,
    }[family]
