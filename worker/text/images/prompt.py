"""Puts a conversation's images where its rendered prompt has the template's placeholders."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ....protocol.checkpoint import read_json
from ....protocol.errors import RequestError
from ....protocol.generation import Chat, Image
from ....protocol.vision import image_error, vision_support
from ...plan.spans import ImageSpan, PreparedImage
from .processors import PROCESSORS
from .reader import ImageReader


@dataclass(frozen=True)
class Expanded:
    tokens: "array[int]"
    spans: tuple[ImageSpan, ...] = ()
    by_digest: dict[bytes, PreparedImage] = field(default_factory=dict)


def image_reader(folder: Path) -> ImageReader | None:
    """None for a text model."""
    config = read_json(folder / "config.json")
    family = vision_support(folder, config).family
    return ImageReader(PROCESSORS[family](folder, config)) if family else None


class ImageExpander:
    def __init__(
        self, reader: ImageReader, controls: dict[str, int], tokenize: Callable[[str], "array[int]"]
    ) -> None:
        self._reader, self._processor = reader, reader.processor
        self._image_id, self._tokenize = controls.get(self._processor.image_token), tokenize

    def read(self, chat: Chat, context: int | None) -> tuple[Chat, list[PreparedImage]]:
        """In the conversation that is returned, an image's source is the digest of one in the list."""
        read = self._reader.read([image for message in chat.messages for image in message.images], context)
        parts = [each if isinstance(each, str) else Image(each.digest.hex()) for each in read]
        return chat.with_images(parts), [each for each in read if not isinstance(each, str)]

    def expand(self, text: str, shown: Sequence[Image], read: list[PreparedImage]) -> Expanded:
        """`shown` has the conversation's images in the order of the text, which may be another.

        The text around an image is tokenized with its neighbours, as transformers does. The runs of image
        tokens are filled in afterwards, so they cost no tokenizing.
        """
        if self._image_id is None:
            raise image_error(None, f"the model's tokenizer lacks the token {self._processor.image_token}")
        first, *rest = text.split(self._processor.placeholder)
        if len(rest) != len(shown):
            raise RequestError(f"the model's chat template shows {len(rest)} of the {len(shown)} images")
        by_digest = {image.digest: image for image in read}
        images = [by_digest[bytes.fromhex(image.source)] for image in shown]
        parts = (image.layout.text + after for image, after in zip(images, rest, strict=True))
        short = self._tokenize(first + "".join(parts))

        tokens, spans, copied = array("i"), [], 0
        for image in images:
            starts = []
            for _ in range(image.layout.runs):
                at = short.index(self._image_id, copied)
                tokens += short[copied:at]
                starts.append(len(tokens))
                tokens += short[at : at + 1] * image.layout.run_length
                copied = at + 1
            spans.append(ImageSpan(image.digest, image.layout, tuple(starts)))
        if copied == len(short):  # a decoding step takes the last token, and reads no features
            raise RequestError("the model's chat template ends the prompt with an image")
        return Expanded(tokens + short[copied:], tuple(spans), by_digest)
