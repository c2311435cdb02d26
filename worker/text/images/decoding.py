"""From base64 text to the upright RGB image that a person would see. This runs in a child process."""

import io
import math
import re
import warnings

from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from ....protocol.files import IMAGE_FORMATS, BadFile, from_base64, is_image

MAX_PIXELS = 64_000_000
MAX_SIDE = 65_535  # as in JPEG and GIF. Resizing a longer line of pixels can take gigabytes.

# Decoding takes about 4 bytes for each pixel, and 5 in HEIF, 9 in AVIF and 16 in WebP.
_MOST_PIXELS = dict.fromkeys(("PNG", "TIFF", "HEIF"), 52_000_000) | {"AVIF": 26_000_000, "WEBP": 16_000_000}
_MOST_DEEP_HEIF_PIXELS = 36_000_000  # with over 8 bits a sample, it takes 8 bytes
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "AVIF", "TIFF", "BMP")
# A larger image is shrunk by whole factors before it is resampled, which takes far less time and memory.
_HUGE_PIXELS = 16_000_000
_STRIP_PIXELS = 1 << 18
_HEIF_ROWS = 32
# Each scan is a pass over the whole image. Encoders write about ten, and 24 MB of metadata may spell 370.
_MAX_SCANS = 500
# Named in the error, because the fix is to convert them.
_OTHER_FORMATS = {
    "SVG": rb"(\xef\xbb\xbf)?\s*<(\?xml|svg)",
    "JPEG XL": rb"\xff\x0a|....JXL ",
}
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

Size = tuple[int, int]  # width and height

# MAX_PIXELS is the lower limit, so Pillow's warning would only precede our own error.
warnings.simplefilter("ignore", Image.DecompressionBombWarning)


def read_size(source: str) -> Size:
    """From the header, as the image is stored. Its EXIF data may turn it later."""
    return _open(from_base64(source)).size


def decode(source: list[str], size: Size, resample: int) -> tuple[Size, bytes]:
    """The size and the RGB bytes of the first frame, once it is opaque, resized and then turned upright.

    The base64 comes in a list, out of which it is taken, so that its 43 MB at most are freed for the pixels.
    """
    image = _open(data := from_base64(source.pop()))
    if is_huge := image.width * image.height > _HUGE_PIXELS:
        image.draft(None, size)  # a JPEG is then decoded at a half, a quarter or an eighth of its size
    try:
        if is_huge and image.format == "HEIF":
            image = _halved_heif(data)
        image.load()
    except Exception as error:
        raise BadFile(f"the {image.format} file is damaged ({error})") from None
    factors = (max(1, image.width // size[0]), max(1, image.height // size[1])) if is_huge else (1, 1)
    turn, image = _turn(image), _opaque(image, factors)
    image = image.resize(size, Image.Resampling(resample))
    image = image if turn is None else image.transpose(turn)
    return image.size, image.tobytes()


def _open(data: bytes) -> Image.Image:
    """The file's own bytes decide its format, whatever media type it came with."""
    try:
        image = Image.open(io.BytesIO(data), formats=_formats(data))
    except Image.DecompressionBombError:
        raise BadFile(f"it has more than the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise BadFile(_why_unknown(data)) from None
    except Exception as error:  # Pillow's parsers fail in many ways
        raise BadFile(f"the file is damaged ({error})") from None
    if image.width * image.height > (most := _most_pixels(image)):
        kind = f"{'progressive ' * ('progressive' in image.info)}{image.format}"
        kind += f" of {bits} bits" if (bits := image.info.get("bit_depth", 8)) > 8 else ""
        size = f"{image.width}x{image.height}"
        raise BadFile(f"it is {size}, over the limit of {most:,} pixels for this {kind}. Scale it down")
    if max(image.size) > MAX_SIDE:
        raise BadFile(f"it is {image.width}x{image.height}, over the limit of {MAX_SIDE:,} pixels a side")
    if image.info.get("progressive") and data.count(b"\xff\xda") > _MAX_SCANS:
        raise BadFile(f"it is a progressive JPEG with more than the limit of {_MAX_SCANS} scans")
    return image


def _formats(data: bytes) -> tuple[str, ...]:
    if data[4:8] != b"ftyp":  # the container of HEIC and AVIF
        return _FORMATS
    import pillow_heif  # here, so that only a child that needs it loads libheif

    pillow_heif.register_heif_opener(thumbnails=False)
    return (*_FORMATS, "HEIF")


def _halved_heif(data: bytes) -> Image.Image:
    """The plugin would copy libheif's pixels whole, which for a 48 MP photo takes 195 MB more."""
    import pillow_heif

    heif = pillow_heif.open_heif(data, remove_stride=False)
    pixels, (width, height) = memoryview(heif.data or b""), heif.size
    halved = Image.new(heif.mode, (math.ceil(width / 2), math.ceil(height / 2)))
    for top in range(0, height, _HEIF_ROWS):
        size, rest = (width, min(_HEIF_ROWS, height - top)), pixels[top * heif.stride :]
        strip = Image.frombytes(heif.mode, size, rest, "raw", heif.mode, heif.stride)
        halved.paste(strip.reduce(2), (0, top // 2))
    return halved


def _most_pixels(image: Image.Image) -> int:
    """As many as can be decoded in about 250 MB."""
    if isinstance(image, JpegImageFile) and "progressive" in image.info:
        # The decoder holds two bytes for every sample. Most files have fewer samples of colour than of grey.
        samples = [across * down for _, across, down, _ in image.layer]
        return min(MAX_PIXELS, 100_000_000 * max(samples, default=1) // max(1, sum(samples)))
    if image.info.get("bit_depth", 8) > 8:
        return _MOST_DEEP_HEIF_PIXELS
    return _MOST_PIXELS.get(image.format or "", MAX_PIXELS)


def _turn(image: Image.Image) -> Image.Transpose | None:
    # `ImageOps.exif_transpose` also writes the metadata back, and fails on the odd tags that editors leave.
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers show an image whose metadata is damaged
        return None


def _opaque(image: Image.Image, factors: Size) -> Image.Image:
    """On white, unless nothing would show there, as with a logo or a plot that was drawn for a dark theme."""
    if image.mode == "RGB" and not image.has_transparency_data:
        return image if factors == (1, 1) else image.reduce(factors)
    flat = Image.new("RGB", (math.ceil(image.width / factors[0]), math.ceil(image.height / factors[1])))
    if not _draw(image, "white", factors, flat) and image.has_transparency_data:
        _draw(image, "black", factors, flat)
    return flat


def _draw(image: Image.Image, background: str, factors: Size, target: Image.Image) -> bool:
    """Shrinks the image by whole factors into `target`. Returns whether any of it would show on white.

    Each conversion copies the pixels, so this goes a strip at a time.
    """
    rows, shows = factors[1] * max(1, _STRIP_PIXELS // (image.width * factors[1])), False
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height)))
        strip = (_eight_bits(strip) if strip.mode.startswith(("I", "F")) else strip).convert("RGBA")
        flat = Image.new("RGB", strip.size, background)
        flat.paste(strip, mask=strip)
        shows = shows or any(flat.convert("L").histogram()[:_FAINT])
        target.paste(flat.reduce(factors), (0, top // factors[1]))
    return shows


def _eight_bits(grey: Image.Image) -> Image.Image:
    """For 16-bit grey, which `convert` would clip, and floats from 0 to 1, which it would make black."""
    import numpy as np  # here, so that the child starts sooner for all other images

    values = np.asarray(grey)
    levels = values.clip(0, 1) * 255 if grey.mode == "F" else values >> 8
    image = Image.fromarray(levels.astype(np.uint8))
    if "transparency" in grey.info:
        image.putalpha(Image.fromarray(values != grey.info["transparency"]))
    return image


def _why_unknown(data: bytes) -> str:
    if not data:
        return "its data is empty"
    if is_image(data):
        return "the file's header is damaged"
    for name, signature in _OTHER_FORMATS.items():
        if re.match(signature, data[:1024], re.DOTALL):
            return f"{name} is not supported. Convert it to PNG or JPEG"
    return f"it is not a {IMAGE_FORMATS} file"
