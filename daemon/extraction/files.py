"""Reads a file as the kind that its bytes show."""

import io
import json
from contextlib import suppress

from ...protocol.files import BadFile, from_base64, is_image, is_pdf
from ...protocol.generation import Image


def extract(source: str, vision: bool) -> list[str | Image]:
    data = from_base64(source)
    if is_image(data):
        return [Image(source)]
    if is_pdf(data):
        from .pdf import read_pdf  # here, so that only the child loads PDFium

        return read_pdf(data, vision)
    # Text is Unicode, with any line endings. The bytes of an older encoding do not tell which one it is.
    with suppress(UnicodeError):
        if "\0" not in (text := io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()):
            return [text]
    raise BadFile("it is not a PDF, an image, or text in UTF-8 or UTF-16. Save it as one of those")
