"""From base64 text to the upright RGB image that a person would see."""

import binascii
import io
import re
import warnings
from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

MAX_PIXELS = 64_000_000
MAX_SIDE = 65_535  # as in JPEG and GIF. Resizing a longer line of pixels can take gigabytes.

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_BASE64_PIECE = 1 << 17  # decoding one holds the GIL
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
# Named in the error, because the fix is to convert them.
_OTHER_FORMATS = {
    "AVIF": rb"....ftypavi[fs]",
    "HEIC": rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)",
    "TIFF": rb"II\*\0|MM\0\*",
    "BMP": rb"BM",
    "PDF": rb"%PDF",
    "SVG": rb"(\xef\xbb\xbf)?\s*<(\?xml|svg)",
    "JPEG XL": rb"\xff\x0a|....JXL ",
}
_SIGNATURES = rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF....WEBP"
_TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_FAINT = 224  # lighter greys than this hardly show on white

# MAX_PIXELS is the lower limit, so Pillow's warning would only precede our own error.
warnings.simplefilter("ignore", Image.DecompressionBombWarning)


class BadImage(ValueError):
    """The message completes "Could not process image 2: "."""


def open_image(source: str) -> Image.Image:
    """Reads the header only. The file's own bytes decide its format, whatever media type it came with."""
    data = _file(source)
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
    except Image.DecompressionBombError:
        raise BadImage(f"it has more than the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise BadImage(_why_unknown(data)) from None
    except Exception as error:  # Pillow's parsers fail in many ways
        raise BadImage(f"the file is damaged ({error})") from None
    if image.width * image.height > MAX_PIXELS:
        raise BadImage(f"it is {image.width}x{image.height}, over the limit of {MAX_PIXELS:,} pixels")
    if max(image.size) > MAX_SIDE:
        raise BadImage(f"it is {image.width}x{image.height}, over the limit of {MAX_SIDE:,} pixels a side")
    return image


def decode(image: Image.Image) -> Image.Image:
    """The first frame, upright and opaque."""
    try:
        image.load()
    except Exception as error:
        raise BadImage(f"the {image.format} file is damaged ({error})") from None
    turn = _turn(image)
    if image.mode.startswith("I"):
        image = _eight_bits(image)
    if image.has_transparency_data:
        image = _opaque(image if image.mode == "RGBA" else image.convert("RGBA"))
    elif image.mode != "RGB":
        image = image.convert("RGB")
    return image if turn is None else image.transpose(turn)


def _turn(image: Image.Image) -> Image.Transpose | None:
    # `ImageOps.exif_transpose` also writes the metadata back, and fails on the odd tags that editors leave.
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers show an image whose metadata is damaged
        return None


def _eight_bits(grey: Image.Image) -> Image.Image:
    """For 16-bit grey, which `convert` would clip."""
    values = np.asarray(grey)
    image = Image.fromarray((values >> 8).astype(np.uint8))
    if "transparency" in grey.info:
        image.putalpha(Image.fromarray(values != grey.info["transparency"]))
    return image


def _opaque(image: Image.Image) -> Image.Image:
    """On white, unless nothing would show there, as with a logo or a plot that was drawn for a dark theme."""
    flat = _on("white", image)
    return _on("black", image) if not any(flat.convert("L").histogram()[:_FAINT]) else flat


def _on(colour: str, image: Image.Image) -> Image.Image:
    flat = Image.new("RGB", image.size, colour)
    flat.paste(image, mask=image)
    return flat


def _file(source: str) -> bytes:
    # `base64` wraps its lines, and some clients use the URL-safe alphabet or leave out the padding.
    text = source.encode().translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
    pieces = (text[at : at + _BASE64_PIECE] for at in range(0, len(text), _BASE64_PIECE))
    if b"=" not in text:
        with suppress(binascii.Error):
            return b"".join(
                [binascii.a2b_base64(each + b"=" * (-len(each) % 4), strict_mode=True) for each in pieces]
            )
    raise BadImage("its data is not valid base64. Send a file's contents, not its path")


def _why_unknown(data: bytes) -> str:
    if not data:
        return "its data is empty"
    if re.match(_SIGNATURES, data, re.DOTALL):
        return "the file's header is damaged"
    for name, signature in _OTHER_FORMATS.items():
        if re.match(signature, data[:1024], re.DOTALL):
            return f"{name} is not supported. Convert it to PNG, JPEG, WebP or GIF"
    return "it is not a PNG, JPEG, WebP or GIF file"
