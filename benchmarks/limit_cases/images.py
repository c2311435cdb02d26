"""The inputs that docs/images.md limits."""

import base64
import io
import itertools
import struct
import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import numpy as np
import pillow_heif
from PIL import Image

from . import CHAT, FULL, Case, chat

_PHONE, _LARGEST, _LARGEST_PNG = (8064, 6048), (8000, 8000), (7210, 7210)
_ROOM = 23_000_000  # bytes of files whose base64 nearly fills a body
_serial = itertools.count()


def _case(name: str, file: Callable[[], bytes], count: int = 1, **options: Any) -> Case:
    def body() -> dict[str, Any]:
        # Bytes after a file's end make it new to the server, which remembers what it has read.
        data = made()
        files = (base64.b64encode(data + b"%9d" % next(_serial)).decode() for _ in range(count))
        return chat([{"type": "image_url", "image_url": f"data:image/png;base64,{each}"} for each in files])

    made = cache(file)
    return Case(name, CHAT, body, "vision", **options)


def _saved(image: Image.Image, format: str, turned: bool = False, **options: Any) -> bytes:
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6 if turned else 1
    image.save(file, format, exif=exif, **options)
    return file.getvalue()


def _photo(size: tuple[int, int]) -> Image.Image:
    noise = np.random.default_rng(0).integers(0, 256, (size[1] // 12, size[0] // 12, 3), np.uint8)
    return Image.fromarray(noise).resize(size, Image.Resampling.BILINEAR)


def _flat(mode: str, format: str, size: tuple[int, int] = _LARGEST, **options: Any) -> Callable[[], bytes]:
    return lambda: _saved(Image.new(mode, size), format, **options)


def _heic(bits: int, size: tuple[int, int] = _PHONE) -> bytes:
    """As an iPhone saves it: in tiles, and turned by the container."""
    pillow_heif.options.GRID_TILE_SIZE = 512
    exif, file, pixels = Image.Exif(), io.BytesIO(), np.asarray(_photo(size))
    exif[0x0112] = 6
    mode, pixels = ("RGB", pixels) if bits == 8 else ("RGB;16", pixels.astype(np.uint16) * 257)
    settings = {"quality": 30, "exif": exif.tobytes(), "enc_params": {"preset": "ultrafast"}}
    pillow_heif.encode(mode, size, pixels.tobytes(), file, **settings)
    return file.getvalue()


def gif_that_disposes() -> bytes:
    size = struct.pack("<HH", *_LARGEST)
    return b"GIF89a%b\x80\0\0\0\0\0\xff\xff\xff!\xf9\x04\x08\0\0\0\0,\0\0\0\0%b\0\x02\x02D\x01\0;" % (
        size,
        size,
    )


def _png_with(kind: bytes, contents: list[bytes]) -> bytes:
    small = _flat("RGB", "PNG", (64, 64))()
    chunks = (
        struct.pack(">I", len(each)) + kind + each + struct.pack(">I", zlib.crc32(kind + each))
        for each in contents
    )
    return small[:33] + b"".join(chunks) + small[33:]


def png_of_compressed_text() -> bytes:
    return _png_with(b"zTXt", [b"%d\0\0%b" % (at, zlib.compress(b"a" * 1_000_000)) for at in range(60)])


def _jpeg_of_comments(size: int) -> bytes:
    return b"\xff\xd8" + b"\xff\xfe\0\x02" * (size // 4) + _flat("RGB", "JPEG", (64, 64))()[2:]


def _jpeg_of_scans() -> bytes:
    """Each scan of a progressive file is a pass over the whole image."""
    file = _flat("L", "JPEG", progressive=True)()
    return file[:-2] + file[file.rindex(b"\xff\xda") : -2] * 20_000 + file[-2:]


def _earlier_turns() -> dict[str, Any]:
    turn = _case("", _flat("RGB", "PNG", (64, 64))).body
    return chat(messages=[turn()["messages"][0] for _ in range(400)])  # pyright: ignore


@cache
def _site() -> str:
    """Serves one file, of nearly the bytes that a request may fetch, at every path."""
    file = _flat("RGBA", "PNG", _LARGEST_PNG)() + bytes(FULL - 300_000)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            with suppress(ConnectionError):
                self.wfile.writelines([b"HTTP/1.0 200 OK\r\n\r\n", file])

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


def _fetched(count: int) -> dict[str, Any]:
    return chat([{"type": "image_url", "image_url": f"{_site()}/{at}"} for at in range(count)])


CASES = [
    _case("a 48 MP photo, turned", lambda: _saved(_photo(_PHONE), "JPEG", True), must_answer=True),
    _case(
        "a 48 MP progressive photo",
        lambda: _saved(_photo(_PHONE), "JPEG", True, progressive=True),
        must_answer=True,
    ),
    _case("a 48 MP HEIC, turned", lambda: _heic(8), must_answer=True),
    _case("the largest HEIC, turned", lambda: _heic(8, (8320, 6240)), must_answer=True),
    _case("the largest HEIC of 10 bits, turned", lambda: _heic(10, (6928, 5196)), must_answer=True),
    _case("a 48 MP HEIC of 10 bits, turned", lambda: _heic(10)),
    _case("a 24 MP AVIF", lambda: _saved(_photo((5712, 4284)), "AVIF", speed=10), must_answer=True),
    _case("the largest TIFF, transparent", _flat("RGBA", "TIFF", _LARGEST_PNG, compression="tiff_lzw")),
    _case("a 48 MP PNG, turned", _flat("RGB", "PNG", _PHONE, turned=True), must_answer=True),
    _case("a 12 MP WebP photo", lambda: _saved(_photo((4032, 3024)), "WEBP", method=0), must_answer=True),
    _case("ten 12 MP photos", lambda: _saved(_photo((4032, 3024)), "JPEG", quality=40), 10, must_answer=True),
    _case("100 screenshots", _flat("RGBA", "PNG", (1440, 900)), 100, must_answer=True),
    _case("101 images", _flat("RGB", "PNG", (8, 8)), 101),
    _case("a PNG of noise that fills the body", lambda: _saved(Image.effect_noise((4700, 4700), 99), "PNG")),
    _case("the largest PNG, transparent and turned", _flat("RGBA", "PNG", _LARGEST_PNG, turned=True)),
    _case("the largest PNG, 16-bit grey", _flat("I;16", "PNG", _LARGEST_PNG, transparency=1)),
    _case("the largest PNG, in a full body", lambda: _flat("RGBA", "PNG", _LARGEST_PNG)() + bytes(_ROOM)),
    _case(
        "the largest TIFF, in a full body",
        lambda: _flat("RGBA", "TIFF", _LARGEST_PNG, compression="tiff_lzw")().ljust(_ROOM),
    ),
    _case("the largest JPEG, CMYK", _flat("CMYK", "JPEG")),
    _case("the largest progressive JPEG", _flat("RGB", "JPEG", progressive=True)),
    _case("the largest progressive JPEG, CMYK", _flat("CMYK", "JPEG", (5000, 5000), progressive=True)),
    _case(
        "the largest progressive JPEG, 4:4:4",
        _flat("RGB", "JPEG", (5773, 5773), progressive=True, subsampling=0),
    ),
    _case("the largest GIF", _flat("P", "GIF", transparency=0)),
    _case("the largest BMP", _flat("1", "BMP")),
    _case("the largest AVIF, transparent", _flat("RGBA", "AVIF", (5099, 5099), speed=10)),
    _case("a 64 MP WebP", _flat("RGBA", "WEBP", lossless=True, method=0)),
    _case("the largest WebP, transparent", _flat("RGBA", "WEBP", (4000, 4000), lossless=True, method=0)),
    _case("the longest side", _flat("RGBA", "PNG", (793, 65_535))),
    _case("the longest side, turned", _flat("RGBA", "PNG", (793, 65_535), turned=True)),
    _case("ten times the most pixels", _flat("1", "PNG", (25_300, 25_300))),
    _case("twelve 43-byte GIFs of 8000 x 8000", gif_that_disposes, 12),
    _case("twelve PNGs with 60 MB of compressed text", png_of_compressed_text, 12),
    _case("a PNG of two million chunks", lambda: _png_with(b"prVt", [b""] * (_ROOM // 12))),
    _case("a JPEG of six million comments", lambda: _jpeg_of_comments(_ROOM)),
    _case("100 JPEGs of 60,000 comments", lambda: _jpeg_of_comments(_ROOM // 100), 100),
    _case("a JPEG of 20,000 scans", _jpeg_of_scans),
    Case("400 images in earlier turns", CHAT, _earlier_turns, "vision", must_answer=True),
    Case("the largest PNG, fetched whole", CHAT, partial(_fetched, 1), "vision", must_answer=True),
    Case("100 addresses of that file", CHAT, partial(_fetched, 100), "vision"),
    _case(
        "four clients with six 36 MP PNGs, who leave",
        _flat("RGB", "PNG", (6000, 6000)),
        6,
        clients=4,
        leave_after=2,
    ),
]
