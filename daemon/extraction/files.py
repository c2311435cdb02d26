"""Reads a file as the kind that its bytes show."""

from contextlib import suppress

from ...protocol.files import BadFile, as_text, from_base64, is_image, is_pdf
from ...protocol.generation import Image


def extract(source: str, vision: bool) -> list[str | Image]:
    data = from_base64(source)
    if is_image(data):
        return [Image(source)]
    if is_pdf(data):
        from .pdf import read_pdf  # here, so that only the child loads PDFium

        return read_pdf(data, vision)
    with suppress(UnicodeError):
        if "\0" not in (text := as_text(data)):
            return [text]
    raise BadFile("it is not a PDF, an image, or text in UTF-8 or UTF-16. Save it as one of those")
