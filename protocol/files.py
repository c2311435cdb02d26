"""What a file's first bytes say of it, and how requests carry one. Its name and media type decide nothing."""

import binascii
import io
import json
import re

IMAGE_FORMATS = "PNG, JPEG, WebP, GIF, HEIC, AVIF, TIFF or BMP"
_IMAGE = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|....ftyp(avi[fs]|he[iv][cxms]|m[is]f1)"
    rb"|II[*+]\0|MM\0[*+]|BM....\0\0\0\0",
    re.DOTALL,
)
# Some web servers put a byte order mark or blank lines before the header, and viewers skip them.
_PDF = re.compile(rb"(\xef\xbb\xbf)?\s*%PDF-")
DATA_HEADER = re.compile(r"\s*data:[^,]{0,255};base64,", re.IGNORECASE)
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class BadFile(Exception):
    """The message completes "Could not process image 2: ", or the same words about a file."""


def is_image(data: bytes) -> bool:
    return bool(_IMAGE.match(data))


def is_pdf(data: bytes) -> bool:
    return bool(_PDF.match(data))


def as_text(data: bytes) -> str:
    """Unicode, with any line endings. The bytes of an older encoding do not tell which one it is."""
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()


def start_of(source: str) -> bytes:
    """Enough of a file in base64 to tell its kind."""
    return from_base64("".join(_without_header(source[:512]).split())[:32])


def from_base64(source: str) -> bytes:
    """Takes bare base64, or a `data:` URL."""
    # `base64` wraps its lines, and some clients use the URL-safe alphabet or leave out the padding.
    text = _without_header(source).encode().translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
    try:
        return binascii.a2b_base64(text + b"=" * (-len(text) % 4), strict_mode=True)
    except binascii.Error:
        raise BadFile("its data is not valid base64. Send a file's contents, not its path") from None


def _without_header(source: str) -> str:
    return source[header.end() :] if (header := DATA_HEADER.match(source)) else source
