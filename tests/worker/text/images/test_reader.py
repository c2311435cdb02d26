"""Images as people have them."""

import base64
import contextlib
import io
import json
import random
import shutil
import struct
import textwrap
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image as Pillow
from PIL import ImageOps

from mlxd.protocol.errors import RequestError
from mlxd.protocol.generation import Image
from mlxd.worker.text.images import decoding
from mlxd.worker.text.images.processors import (
    MAX_IMAGE_TOKENS,
    Gemma4Processor,
    PixtralProcessor,
    QwenProcessor,
    SmolVlmProcessor,
)
from mlxd.worker.text.images.reader import ImageReader, _child
from support.vision import KINDS, encoded, sample_image

pillow_heif.register_heif_opener()

CLEAN = sample_image(5, 32, 16)
GREY = CLEAN.convert("L")


def seen(source: str, size=None) -> np.ndarray:
    size, pixels = decoding.decode([source], size or decoding.read_size(source), Pillow.Resampling.BICUBIC)
    return np.asarray(Pillow.frombytes("RGB", size, pixels)).astype(int)


def b64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def turned(orientation: int, undo) -> dict:
    exif = Pillow.Exif()
    exif[0x0112] = orientation
    return {"image": CLEAN.transpose(undo), "exif": exif}


@pytest.fixture(scope="module")
def reader(vision_model):
    return ImageReader(QwenProcessor(vision_model("qwen3.5"), KINDS["qwen3.5"].config))


def with_a_resolution_in_words(orientation: int) -> bytes:
    tags = struct.pack("<HHIIHHI4s", 0x0112, 3, 1, orientation, 0x011A, 2, 3, b"72")
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)


JPEG = {"format": "JPEG", "quality": 100, "subsampling": 0}
AVIF = {"format": "AVIF", "quality": 100, "subsampling": "4:4:4"}
HEIC = {"format": "HEIF", "quality": -1, "chroma": 444}


def upright_heic() -> dict:
    options = turned(6, Pillow.Transpose.ROTATE_90)
    return options | HEIC | {"exif": options["exif"].tobytes()}  # as bytes, the turn is stored too


SAVED = {
    "webp": ({"image": CLEAN, "format": "WEBP", "lossless": True}, CLEAN),
    "jpeg": ({"image": CLEAN, **JPEG}, CLEAN),
    "progressive": ({"image": CLEAN, "progressive": True, **JPEG}, CLEAN),
    "cmyk": ({"image": CLEAN.convert("CMYK"), **JPEG}, CLEAN),
    "phone held upright": (turned(6, Pillow.Transpose.ROTATE_90) | JPEG, CLEAN),
    "selfie": (turned(5, Pillow.Transpose.TRANSPOSE) | JPEG, CLEAN),
    "turned png": (turned(3, Pillow.Transpose.ROTATE_180), CLEAN),
    "with a depth map": (
        {"image": CLEAN, **JPEG, "format": "MPO", "save_all": True, "append_images": [GREY]},
        CLEAN,
    ),
    "broken exif": ({"image": CLEAN, "exif": b"Exif\0\0garbage", **JPEG}, CLEAN),
    "broken exif in a png": ({"image": CLEAN, "exif": b"Exif\0\0garbage!"}, CLEAN),
    "turned, with an odd tag": (
        turned(6, Pillow.Transpose.ROTATE_90) | JPEG | {"exif": with_a_resolution_in_words(6)},
        CLEAN,
    ),
    "bmp": ({"image": CLEAN, "format": "BMP"}, CLEAN),
    "tiff": ({"image": CLEAN.convert("CMYK"), "format": "TIFF", "compression": "tiff_lzw"}, CLEAN),
    "turned tiff": (turned(6, Pillow.Transpose.ROTATE_90) | {"format": "TIFF"}, CLEAN),
    "turned avif": (turned(6, Pillow.Transpose.ROTATE_90) | AVIF, CLEAN),
    "iphone held upright": (upright_heic(), CLEAN),
    "palette": ({"image": CLEAN.quantize(256)}, CLEAN),
    "animation": ({"image": CLEAN, "format": "GIF", "save_all": True, "append_images": [GREY]}, CLEAN),
    "opaque alpha": ({"image": CLEAN.convert("RGBA"), "dpi": (144, 144)}, CLEAN),
    "grey": ({"image": GREY}, GREY),
    "grey with alpha": ({"image": GREY.convert("LA")}, GREY),
    "16-bit grey": ({"image": Pillow.fromarray(np.asarray(GREY).astype(np.uint16) * 257)}, GREY),
    "float tiff": ({"image": Pillow.fromarray(np.asarray(GREY, np.float32) / 255), "format": "TIFF"}, GREY),
    "1-bit": ({"image": GREY.convert("1")}, GREY.convert("1")),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_shows_what_a_viewer_would(name):
    options, expected = SAVED[name]
    assert abs(seen(encoded(**options)) - np.asarray(expected.convert("RGB"))).max() <= 4


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L"])
def test_a_huge_heic_is_shrunk_in_strips_to_the_same_image(monkeypatch, mode):
    monkeypatch.setattr(decoding, "_HUGE_PIXELS", 1000)
    image = sample_image(3, 90, 74).convert(mode)
    expected = np.asarray(image.reduce(2).convert("RGB"))
    assert abs(seen(encoded(image, **HEIC), (45, 37)) - expected).max() <= 4


@pytest.mark.parametrize("format", ["PNG", "GIF", "WEBP"])
def test_black_on_transparent_is_black_on_white(format):
    drawing = Pillow.new("RGBA", (8, 8), (0, 0, 0, 0))
    drawing.paste((0, 0, 0, 255), (0, 0, 4, 8))
    pixels = seen(encoded(drawing, format, lossless=True))
    assert (pixels[:, :4] == 0).all() and (pixels[:, 4:] == 255).all()


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_is_turned_as_pillow_turns_it(orientation):
    source = encoded(**turned(orientation, Pillow.Transpose.ROTATE_90))
    assert np.array_equal(
        seen(source), ImageOps.exif_transpose(Pillow.open(io.BytesIO(base64.b64decode(source))))
    )


def test_white_on_transparent_does_not_vanish():
    drawing = Pillow.new("RGBA", (8, 8), (255, 255, 255, 0))
    drawing.paste((250, 250, 250, 255), (0, 0, 4, 8))
    pixels = seen(encoded(drawing))
    assert (pixels[:, :4] == 250).all() and (pixels[:, 4:] == 0).all()


def test_the_transparent_value_of_16_bit_grey_has_16_bits():
    grey = Pillow.fromarray(np.array([[117, 117 * 257]], np.uint16))
    assert seen(encoded(grey, transparency=117))[0, :, 0].tolist() == [255, 117]


@pytest.mark.parametrize("size", [(1, 1), (2880, 12), (1, 65_535)])
def test_tiny_and_thin_images_are_read(reader, size):
    (read,) = reader.read([Image(encoded(Pillow.new("L", size)))])
    assert 0 < read.layout.tokens <= MAX_IMAGE_TOKENS


def test_base64_as_tools_write_it():
    text = encoded(CLEAN)
    for spelling in (
        "\r\n".join(textwrap.wrap(text, 76)) + "\n",
        text.translate({43: "-", 47: "_", 61: None}),
    ):
        assert (seen(spelling) == seen(text)).all()


def png_header(width: int, height: int) -> str:
    def chunk(body: bytes) -> bytes:
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    head = chunk(b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return b64(b"\x89PNG\r\n\x1a\n" + head + chunk(b"IDAT"))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b64(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic"), "damaged"),
        (b64(b'<svg xmlns="http://www.w3.org/2000/svg"/>'), "SVG is not supported"),
        (encoded(CLEAN, "HEIF")[:-40], "HEIF file is damaged"),
        (b64(b"Dear reader"), "not a PNG, JPEG, WebP, GIF, HEIC"),
        (b64(b"\x89PNG\r\n\x1a\nnothing more"), "damaged"),
        (encoded(CLEAN)[:200], "PNG file is damaged"),
        (encoded(sample_image(1, 200, 200), "JPEG")[:2000], "JPEG file is damaged"),
        ("holiday photo.png", "not valid base64"),
        (png_header(9000, 8000), "9000x8000, over the limit of 52,000,000 pixels for this PNG"),
        (png_header(100_000, 100_000), "limit of 64,000,000 pixels"),
        (png_header(1, 50_000_000), "limit of 65,535 pixels a side"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_image_is_named_with_its_cause(reader, source, cause):
    with pytest.raises(RequestError, match=f"^Could not process image 2: .*{cause}"):
        list(reader.read([Image(encoded(CLEAN)), Image(source)]))


def test_limits_are_checked_before_any_image_is_decoded(reader):
    damaged_after_its_header = encoded(CLEAN)[:200]
    with pytest.raises(RequestError, match=r"image 2: .*over the limit"):
        list(reader.read([Image(damaged_after_its_header), Image(png_header(9000, 8000))]))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF"])
def test_any_damage_gives_an_image_or_a_refusal(reader, format):
    rng, whole = (
        random.Random(0),
        base64.b64decode(encoded(format=format, **turned(6, Pillow.Transpose.ROTATE_90))),
    )
    for _ in range(60):
        data = bytearray(whole)
        data[rng.randrange(min(len(data), 150))] ^= 1 << rng.randrange(3)
        with contextlib.suppress(RequestError):
            (read,) = reader.read([Image(b64(data))])
            assert read.layout.tokens > 0


def test_the_digest_follows_the_pixels_and_not_the_file(reader):
    changed = CLEAN.copy()
    changed.putpixel((3, 3), (1, 2, 3))
    sources = [encoded(CLEAN), encoded(CLEAN, "WEBP", lossless=True), encoded(changed)]
    png, webp, other = (read.digest for read in reader.read([Image(source) for source in sources]))
    assert png == webp != other


def test_an_image_is_decoded_once_until_its_pixels_are_needed_again(reader, monkeypatch):
    calls, run = [], _child.run
    monkeypatch.setattr(_child, "run", lambda *call, **limits: calls.append(call[0]) or run(*call, **limits))
    for _ in range(3):
        (read,) = reader.read([Image(encoded(sample_image(77)))])
    first = reader.tiles(read).result()
    assert calls == [decoding.read_size, decoding.decode]
    assert (reader.tiles(read).result() == first).all()


@pytest.mark.parametrize(
    ("processor", "settings", "full", "low"),
    [
        (
            QwenProcessor,
            {"size": {"shortest_edge": 65536, "longest_edge": 2**24}, "patch_size": 16},
            4000,
            240,
        ),
        (Gemma4Processor, {}, 273, 60),
        (PixtralProcessor, {"size": {"longest_edge": 1540}}, 1925, 228),
        (
            SmolVlmProcessor,
            {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}},
            1053,
            81,
        ),
    ],
)
def test_a_retina_screenshot_at_the_released_settings(vision_model, tmp_path, processor, settings, full, low):
    shutil.copy(vision_model("qwen3.5") / "model.safetensors", tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings), "utf-8-sig")  # as Notepad saves
    config = {"model_type": "", "text_config": {}, "vision_config": {"patch_size": 14}, "scale_factor": 4}
    processor = processor(tmp_path, config)
    layouts = [processor.layout(processor.resized((2880, 1800), detail)) for detail in (False, True)]
    assert processor.resized((1800, 2880), False) == processor.resized((2880, 1800), False)[::-1]
    assert [layout.tokens for layout in layouts] == [full, low]
    assert layouts[1].tiles == 1 and full <= MAX_IMAGE_TOKENS
