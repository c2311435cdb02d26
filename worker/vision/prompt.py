"""Puts pictures where a rendered prompt has the template's placeholders."""

from collections.abc import Callable, Iterable, Sequence

from ...protocol.errors import RequestError
from .processors import Processor
from .spans import ImageSpan, Picture


def expand(
    text: str,
    pictures: Sequence[Picture],
    processor: Processor,
    image_id: int,
    tokenize: Callable[[str], list[int]],
) -> tuple[list[int], tuple[ImageSpan, ...]]:
    """The prompt's tokens, and each picture's span of them.

    The text around a picture is tokenized with its neighbours, as transformers does. The runs of image
    tokens are filled in afterwards, so they cost no tokenizing.
    """
    first, *rest = text.split(processor.placeholder)
    if len(rest) != len(pictures):
        raise RequestError(
            f"the chat template has places for {len(rest)} images, and the request has {len(pictures)}"
        )
    parts = (picture.layout.text + after for picture, after in zip(pictures, rest, strict=True))
    return _fill(tokenize(first + "".join(parts)), pictures, image_id)


def _fill(
    short: list[int], pictures: Iterable[Picture], image_id: int
) -> tuple[list[int], tuple[ImageSpan, ...]]:
    tokens: list[int] = []
    spans, copied = [], 0
    for picture in pictures:
        starts = []
        for _ in range(picture.layout.runs):
            at = short.index(image_id, copied)
            tokens += short[copied:at]
            starts.append(len(tokens))
            tokens += [image_id] * picture.layout.run_length
            copied = at + 1
        spans.append(ImageSpan(picture, tuple(starts)))
    return tokens + short[copied:], tuple(spans)
