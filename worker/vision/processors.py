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

from ...protocol.checkpoint import stamp_checkpoint
from ..plan.spans import Layout

# Qwen's own limit is 16,384 tokens, and its tower's time grows with their square.
MAX_IMAGE_TOKENS = 4096
_QWEN_ASPECT_RATIO = 200
_LOW_DETAIL_SIDE = 512
_LOW_DETAIL_GEMMA_TOKENS = 70  # the least that Gemma 4 was trained on

Tiles = np.ndarray  # uint8 [tiles, height, width, 3]


class Processor(ABC):
    settings_class: ClassVar[str]  # in transformers, which imports it on first use
    placeholder: ClassVar[str]  # what a chat template writes for an image
    image_token: ClassVar[str]
    markers: ClassVar[tuple[str, ...]] = ()  # the other control tokens around an image
    frame: ClassVar[str] = "{}"  # what a template puts around the placeholder

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        self.folder, self.config = folder, config
        self.stamps = stamp_checkpoint(folder)  # the settings and the tower are read only at the first image

    @cached_property
    def settings(self) -> Any:
        with self.stamps.unchanged():
            return getattr(transformers, self.settings_class).from_pretrained(self.folder)

    @cached_property
    def normalization(self) -> tuple[list[float], list[float]]:
        """For each channel, the factor and then the offset that turn a byte into the tower's input."""
        settings = self.settings
        mean, deviation = (settings.image_mean, settings.image_std) if settings.do_normalize else (0, 1)
        scale = settings.rescale_factor if settings.do_rescale else 1
        deviation = np.broadcast_to(deviation, 3)
        return (scale / deviation).tolist(), (-np.asarray(mean) / deviation).tolist()

    @abstractmethod
    def prepare(self, image: Image.Image, low_detail: bool) -> tuple[Layout, Tiles]: ...

    def _resized(self, image: Image.Image, height: int, width: int) -> Tiles:
        return np.asarray(image.resize((width, height), Image.Resampling(self.settings.resample)))[None]


class QwenProcessor(Processor):
    settings_class = "Qwen2VLImageProcessorPil"
    placeholder = image_token = "<|image_pad|>"
    markers = ("<|vision_start|>", "<|vision_end|>")
    frame = "<|vision_start|>{}<|vision_end|>"

    def prepare(self, image: Image.Image, low_detail: bool) -> tuple[Layout, Tiles]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        side, size = self.settings.patch_size * self.settings.merge_size, self.settings.size
        most = min(size.longest_edge, _LOW_DETAIL_SIDE**2 if low_detail else MAX_IMAGE_TOKENS * side**2)
        # A thinner strip, such as one line of a wide screen, is stretched. `smart_resize` would refuse it.
        thinnest = math.ceil(max(image.size) / _QWEN_ASPECT_RATIO)
        height, width = max(image.height, thinnest), max(image.width, thinnest)
        height, width = smart_resize(height, width, side, min(size.shortest_edge, most), most)
        tokens = height * width // side**2
        layout = Layout(1, height, width, self.image_token, tokens, grid_width=width // side)
        return layout, self._resized(image, height, width)


class Gemma3Processor(Processor):
    settings_class = "Gemma3ImageProcessorPil"
    placeholder, image_token = "<start_of_image>", "<image_soft_token>"
    markers = ("<end_of_image>",)

    def prepare(self, image: Image.Image, low_detail: bool) -> tuple[Layout, Tiles]:
        height, width = self.settings.size.height, self.settings.size.width
        text = "\n\n<start_of_image><image_soft_token><end_of_image>\n\n"
        layout = Layout(1, height, width, text, self.config.get("mm_tokens_per_image", 256), two_way=True)
        return layout, self._resized(image, height, width)


class Gemma4Processor(Processor):
    settings_class = "Gemma4ImageProcessorPil"
    placeholder = image_token = "<|image|>"
    markers = ("<|image>", "<image|>")

    def prepare(self, image: Image.Image, low_detail: bool) -> tuple[Layout, Tiles]:
        from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

        patch, pool = self.settings.patch_size, self.settings.pooling_kernel_size
        most = _LOW_DETAIL_GEMMA_TOKENS if low_detail else self.settings.max_soft_tokens
        height, width = get_aspect_ratio_preserving_size(
            image.height, image.width, patch, most * pool**2, pool
        )
        tokens = height * width // (patch * pool) ** 2
        unified = self.config["model_type"] == "gemma4_unified"
        mode = self.config["text_config"].get("use_bidirectional_attention", "vision" if unified else None)
        layout = Layout(1, height, width, "<|image><|image|><image|>", tokens, two_way=mode == "vision")
        return layout, self._resized(image, height, width)


class PixtralProcessor(Processor):
    settings_class = "PixtralImageProcessorPil"
    placeholder = image_token = "[IMG]"
    markers = ("[IMG_BREAK]", "[IMG_END]")

    def prepare(self, image: Image.Image, low_detail: bool) -> tuple[Layout, Tiles]:
        side = self.config["vision_config"]["patch_size"] * self.config.get("spatial_merge_size", 2)
        longest = min(self.settings.size.longest_edge, _LOW_DETAIL_SIDE if low_detail else math.inf)
        ratio = max(1, max(image.size) / longest)
        columns, rows = (max(1, math.ceil(math.floor(length / ratio) / side)) for length in image.size)
        text = "[IMG_BREAK]".join(["[IMG]"] * rows) + "[IMG_END]"
        layout = Layout(1, rows * side, columns * side, text, columns, rows)
        return layout, self._resized(image, layout.height, layout.width)


class SmolVlmProcessor(Processor):
    settings_class = "Idefics3ImageProcessorPil"
    placeholder = image_token = "<image>"
    markers = ("<fake_token_around_image>",)

    def prepare(self, image: Image.Image, low_detail: bool) -> tuple[Layout, Tiles]:
        """A grid of tiles, then the whole image as one more."""
        side = self.settings.max_image_size["longest_edge"]
        options = {"do_image_splitting": False, "do_resize": False} if low_detail else {}
        result = self.settings(
            [[image]], do_rescale=False, do_normalize=False, do_pad=False, return_row_col_info=True, **options
        )
        tiles = np.stack(result["pixel_values"][0]).transpose(0, 2, 3, 1)
        rows, columns = (range(1, result[axis][0][0] + 1) for axis in ("rows", "cols"))
        (around,) = self.markers
        lines = ["".join(f"{around}<row_{row}_col_{column}><image>" for column in columns) for row in rows]
        text = ("\n".join(lines) + "\n\n" if lines else "") + f"{around}<global-img><image>{around}"
        across = side // self.config["vision_config"]["patch_size"] // self.config.get("scale_factor", 2)
        return Layout(len(tiles), side, side, text, across**2, len(tiles)), np.ascontiguousarray(tiles)


PROCESSORS: dict[str, type[Processor]] = {
    "qwen": QwenProcessor,
    "gemma3": Gemma3Processor,
    "gemma4": Gemma4Processor,
    "gemma4_unified": Gemma4Processor,
    "pixtral": PixtralProcessor,
    "smolvlm": SmolVlmProcessor,
}
