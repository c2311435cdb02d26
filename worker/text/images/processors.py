"""How each family sizes an image, and what it writes in the prompt for it.

The sizes and the resampling are those of transformers' Pillow image processors. Pixels stay in bytes
here, a quarter of the size of floats, and are normalized as the tower reads them.
"""

import math
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import transformers
from PIL import Image

from ....protocol.checkpoint import stamp_checkpoint
from ....protocol.vision import has_image_settings, released_image_settings
from ...plan.spans import Layout
from ..prompt.entries import ImageMarkup
from ..tidy import tidied
from .decoding import Size

# Qwen's own limit is 16,384 tokens, and its tower's time grows with their square.
MAX_IMAGE_TOKENS = 4096
_QWEN_ASPECT_RATIO = 200
_LOW_DETAIL_SIDE = 512
_LOW_DETAIL_GEMMA_TOKENS = 70  # the least that Gemma 4 was trained on

Tiles = np.ndarray  # uint8 [tiles, height, width, 3]


class Processor(ImageMarkup, ABC):
    settings_class: ClassVar[str]  # in transformers, which imports it on first use

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        self.folder, self.config = folder, config
        self.stamps = stamp_checkpoint(folder)  # the settings and the tower are read only at the first image

    @cached_property
    def settings(self) -> Any:
        settings_class = getattr(transformers, self.settings_class)
        with self.stamps.unchanged():
            if has_image_settings(self.folder):
                with tidied(self.folder) as view:
                    return settings_class.from_pretrained(view)
        return settings_class(**released_image_settings(self.config) or {})

    @cached_property
    def normalization(self) -> tuple[list[float], list[float]]:
        """For each channel, the factor and then the offset that turn a byte into the tower's input."""
        settings = self.settings
        mean, deviation = (settings.image_mean, settings.image_std) if settings.do_normalize else (0, 1)
        scale = settings.rescale_factor if settings.do_rescale else 1
        deviation = np.broadcast_to(deviation, 3)
        return (scale / deviation).tolist(), (-np.asarray(mean) / deviation).tolist()

    @abstractmethod
    def resized(self, size: Size, low_detail: bool) -> Size:
        """What an image of this size is resized to. Turning the image only turns the result."""

    @abstractmethod
    def layout(self, size: Size) -> Layout:
        """Of an image that has been resized."""

    def tiles(self, pixels: np.ndarray) -> Tiles:
        return pixels[None]


class QwenProcessor(Processor):
    settings_class = "Qwen2VLImageProcessorPil"
    placeholder = image_token = "<|image_pad|>"
    markers = ("<|vision_start|>", "<|vision_end|>")
    frame = "<|vision_start|>{}<|vision_end|>"

    def resized(self, size: Size, low_detail: bool) -> Size:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        side, pixels = self.settings.patch_size * self.settings.merge_size, self.settings.size
        most = min(pixels.longest_edge, _LOW_DETAIL_SIDE**2 if low_detail else MAX_IMAGE_TOKENS * side**2)
        # A thinner strip, such as one line of a wide screen, is stretched. `smart_resize` would refuse it.
        thinnest = math.ceil(max(size) / _QWEN_ASPECT_RATIO)
        width, height = (max(length, thinnest) for length in size)
        height, width = smart_resize(height, width, side, min(pixels.shortest_edge, most), most)
        return width, height

    def layout(self, size: Size) -> Layout:
        (width, height), side = size, self.settings.patch_size * self.settings.merge_size
        return Layout(1, height, width, self.image_token, height * width // side**2, grid_width=width // side)


class Gemma3Processor(Processor):
    settings_class = "Gemma3ImageProcessorPil"
    placeholder, image_token = "<start_of_image>", "<image_soft_token>"
    markers = ("<end_of_image>",)

    def resized(self, size: Size, low_detail: bool) -> Size:
        return self.settings.size.width, self.settings.size.height  # a square

    def layout(self, size: Size) -> Layout:
        width, height = size
        text = "\n\n<start_of_image><image_soft_token><end_of_image>\n\n"
        return Layout(1, height, width, text, self.config.get("mm_tokens_per_image", 256), two_way=True)


class Gemma4Processor(Processor):
    settings_class = "Gemma4ImageProcessorPil"
    placeholder = image_token = "<|image|>"
    markers = ("<|image>", "<image|>")

    def resized(self, size: Size, low_detail: bool) -> Size:
        from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

        patch, pool = self.settings.patch_size, self.settings.pooling_kernel_size
        most = _LOW_DETAIL_GEMMA_TOKENS if low_detail else self.settings.max_soft_tokens
        height, width = get_aspect_ratio_preserving_size(size[1], size[0], patch, most * pool**2, pool)
        return width, height

    def layout(self, size: Size) -> Layout:
        width, height = size
        tokens = height * width // (self.settings.patch_size * self.settings.pooling_kernel_size) ** 2
        unified = self.config["model_type"] == "gemma4_unified"
        mode = self.config["text_config"].get("use_bidirectional_attention", "vision" if unified else None)
        return Layout(1, height, width, "<|image><|image|><image|>", tokens, two_way=mode == "vision")


class PixtralProcessor(Processor):
    settings_class = "PixtralImageProcessorPil"
    placeholder = image_token = "[IMG]"
    markers = ("[IMG_BREAK]", "[IMG_END]")

    @property
    def _side(self) -> int:
        """Of the square that one token stands for."""
        return self.config["vision_config"]["patch_size"] * self.config.get("spatial_merge_size", 2)

    def resized(self, size: Size, low_detail: bool) -> Size:
        longest = min(self.settings.size.longest_edge, _LOW_DETAIL_SIDE if low_detail else math.inf)
        ratio = max(1, max(size) / longest)
        columns, rows = (max(1, math.ceil(math.floor(length / ratio) / self._side)) for length in size)
        return columns * self._side, rows * self._side

    def layout(self, size: Size) -> Layout:
        columns, rows = (length // self._side for length in size)
        text = "[IMG_BREAK]".join(["[IMG]"] * rows) + "[IMG_END]"
        return Layout(1, size[1], size[0], text, columns, rows)


class SmolVlmProcessor(Processor):
    settings_class = "Idefics3ImageProcessorPil"
    placeholder = image_token = "<image>"
    markers = ("<fake_token_around_image>",)

    @property
    def _side(self) -> int:
        """Of a tile."""
        return self.settings.max_image_size["longest_edge"]

    def resized(self, size: Size, low_detail: bool) -> Size:
        from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size

        if low_detail or not self.settings.do_image_splitting:
            return self._side, self._side
        shaped = np.empty((0, size[1], size[0]))  # only its shape is read
        height, width = get_resize_output_image_size(shaped, self.settings.size.longest_edge)
        return width, height

    def layout(self, size: Size) -> Layout:
        columns, rows = (range(1, count + 1) for count in self._grid(size))
        (around,), side, tiles = self.markers, self._side, len(rows) * len(columns) + 1
        lines = ["".join(f"{around}<row_{row}_col_{column}><image>" for column in columns) for row in rows]
        text = ("\n".join(lines) + "\n\n" if lines else "") + f"{around}<global-img><image>{around}"
        across = side // self.config["vision_config"]["patch_size"] // self.config.get("scale_factor", 2)
        return Layout(tiles, side, side, text, across**2, tiles)

    def tiles(self, pixels: np.ndarray) -> Tiles:
        """A grid of tiles, then the whole image as one more."""
        image, side, resample = Image.fromarray(pixels), self._side, Image.Resampling(self.settings.resample)
        columns, rows = self._grid(image.size)
        if rows:
            image = image.resize((columns * side, rows * side), resample)
        corners = [(column * side, row * side) for row in range(rows) for column in range(columns)]
        grid = [image.crop((left, top, left + side, top + side)) for left, top in corners]
        return np.stack([np.asarray(tile) for tile in (*grid, image.resize((side, side), resample))])

    def _grid(self, size: Size) -> tuple[int, int]:
        """Columns and rows. The longer side is stretched to whole tiles, and then the shorter."""
        longer = math.ceil(max(size) / self._side)
        if longer == 1:
            return 0, 0
        shorter = math.ceil(longer * self._side * min(size) // max(size) / self._side)
        return (longer, shorter) if size[0] >= size[1] else (shorter, longer)


PROCESSORS: dict[str, type[Processor]] = {
    "qwen": QwenProcessor,
    "gemma3": Gemma3Processor,
    "gemma4": Gemma4Processor,
    "gemma4_unified": Gemma4Processor,
    "pixtral": PixtralProcessor,
    "smolvlm": SmolVlmProcessor,
}
