"""From base64 text to the upright RGB picture that a person would see."""

import binascii
import io
import re
import warnings

from PIL import Image, ImageOps, UnidentifiedImageError

MAX_PIXELS = 64_000_000

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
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
    return image


def decode(image: Image.Image) -> Image.Image:
    """The first frame, turned as its EXIF data says, with white behind what is transparent."""
    try:
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
    except Exception as error:
        raise BadImage(f"the {image.format} file is damaged ({error})") from None
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
        image = image.point(lambda value: value / 256).convert("L")
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    flat = Image.new("RGB", image.size, "white")
    flat.paste(image, mask=image)
    return flat


def _file(source: str) -> bytes:
    # `base64` wraps its lines, and some clients use the URL-safe alphabet or leave out the padding.
    text = source.encode().translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
    try:
        return binascii.a2b_base64(text + b"=" * (-len(text) % 4), strict_mode=True)
    except binascii.Error:
        raise BadImage("its data is not valid base64") from None


def _why_unknown(data: bytes) -> str:
    if not data:
        return "its data is empty"
    if re.match(_SIGNATURES, data, re.DOTALL):
        return "the file's header is damaged"
    for name, signature in _OTHER_FORMATS.items():
        if re.match(signature, data[:1024], re.DOTALL):
            return f"{name} is not supported. Convert it to PNG, JPEG, WebP or GIF"
    return "it is not a PNG, JPEG, WebP or GIF file"
