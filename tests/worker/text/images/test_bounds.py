"""One request's images cost the others little, and nothing once it has ended."""

import base64
import io
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pillow_heif
import psutil
import pytest
from PIL import Image as Pillow

from limit_cases import images as files
from mlxd.protocol.cancellation import run_cancellable
from mlxd.protocol.commands import Cancel, Generate, Tokenize
from mlxd.protocol.errors import Fault, RequestError
from mlxd.protocol.files import BadFile
from mlxd.protocol.generation import Chat, Generation, Image, Message, Thinking
from mlxd.worker.runtime.background import Lane
from mlxd.worker.text.images import decoding
from mlxd.worker.text.images.prompt import image_reader
from mlxd.worker.text.images.reader import _child
from support.vision import encoded, sample_image
from support.worker import Worker, raw


@pytest.fixture(scope="module")
def reader(vision_model):
    reader = image_reader(vision_model("smolvlm"))
    reader.read([Image(encoded(sample_image(0)))])
    return reader


def image(file: bytes, optional=False) -> Image:
    return Image(base64.b64encode(file).decode(), optional=optional)


def family_bytes() -> int:
    """Of this process and the child that opens images. Its other children are other tests' servers."""
    pids = [None, *([_child._process.pid] if _child._process else [])]
    return sum(psutil.Process(pid).memory_info().rss for pid in pids)


def test_small_files_that_open_large_leave_no_memory_behind(reader):
    before = family_bytes()
    made = [files.gif_that_disposes(), files.png_of_compressed_text()]
    read = reader.read([image(file + b"%d" % copy, optional=True) for file in made for copy in range(3)])
    assert [isinstance(each, str) for each in read] == [True] * 3 + [False] * 3  # the GIFs are cut short
    assert family_bytes() - before < 100e6  # each takes 60 MB while it is open


def with_size(file: str, marker: bytes, offset: int, size: bytes) -> Image:
    data = base64.b64decode(file)
    at = data.index(marker) + offset
    return image(data[:at] + size + data[at + len(size) :])


@pytest.mark.parametrize(
    ("options", "side", "limit"), [({"subsampling": 0}, 6000, "33,333,333"), ({}, 8001, "64,000,000")]
)
def test_a_progressive_jpeg_is_limited_by_its_samples(reader, options, side, limit):
    file = encoded(sample_image(0), "JPEG", progressive=True, **options)
    with pytest.raises(RequestError, match=f"limit of {limit} pixels for this progressive JPEG"):
        reader.read([with_size(file, b"\xff\xc2", 5, struct.pack(">HH", side, side))])


def test_a_heic_of_ten_bits_has_a_lower_limit(monkeypatch):
    def size(mode, bytes_each):
        pillow_heif.encode(mode, (64, 64), bytes(64 * 64 * bytes_each), file := io.BytesIO())
        return decoding.read_size(image(file.getvalue()).source)

    monkeypatch.setattr(decoding, "_MOST_DEEP_HEIF_PIXELS", 4000)
    assert size("RGB", 3) == (64, 64)
    with pytest.raises(BadFile, match=r"4,000 pixels for this HEIF of 1\d bits. Scale it down"):
        size("RGB;16", 6)


def test_a_jpeg_of_endless_scans_is_refused(reader):
    file = base64.b64decode(encoded(sample_image(0), "JPEG", progressive=True))
    with pytest.raises(RequestError, match="500 scans"):
        reader.read([image(file[:-2] + file[file.rindex(b"\xff\xda") : -2] * 500 + file[-2:])])


def test_images_over_the_context_are_refused_before_any_is_decoded(reader):
    damaged_after_its_header = Image(encoded(sample_image(1))[:200])
    with pytest.raises(RequestError) as refusal:
        reader.read([damaged_after_its_header] * 100, context=100)
    assert refusal.value.fault is Fault.CONTEXT_OVERFLOW


@pytest.mark.parametrize(("mode", "format"), [("RGB", "JPEG"), ("RGB", "PNG"), ("RGBA", "PNG"), ("P", "GIF")])
def test_a_huge_image_looks_as_if_it_had_only_been_resampled(monkeypatch, mode, format):
    source = encoded(
        sample_image(2, 8, 6).resize((803, 601), Pillow.Resampling.BICUBIC).convert(mode), format
    )

    def seen():
        return (
            np.frombuffer(decoding.decode([source], (96, 64), Pillow.Resampling.BICUBIC)[1], np.uint8) * 1.0
        )

    exact = seen()
    monkeypatch.setattr(decoding, "_STRIP_PIXELS", 20_000)
    assert (seen() == exact).all()
    monkeypatch.setattr(decoding, "_HUGE_PIXELS", 100_000)
    assert 0 < abs(seen() - exact).mean() < 4


@pytest.mark.parametrize("size", [(61, 30), (25, 70), (64, 64), (500, 3), (3, 500), (1, 1), (97, 49)])
def test_smolvlm_is_tiled_as_in_transformers(reader, size):
    (read,) = reader.read([Image(encoded(sample_image(3, *size)))])
    options = {"do_rescale": False, "do_normalize": False, "input_data_format": "channels_last"}
    expected = reader.processor.settings([[np.asarray(sample_image(3, *size))]], **options)["pixel_values"][0]
    assert np.array_equal(reader.tiles(read).result(), np.transpose(expected, (0, 2, 3, 1)))
    assert read.layout.tiles == len(expected)


def test_text_passes_images_that_wait_and_their_work_ends_when_they_leave(vision_model, tmp_path):
    stop = threading.Event()
    with Worker(vision_model("smolvlm")) as worker, ThreadPoolExecutor(1) as thread:
        service, ids = worker.service, range(100, 140)
        code = f"import time; open({str(tmp_path / 'started')!r}, 'a'); time.sleep(999)"
        slow_image = thread.submit(run_cancellable, lambda: _child.run(exec, code, {}), stop)
        try:
            while not (tmp_path / "started").exists():
                time.sleep(0.01)
            for id in ids:
                chat = Chat((Message("user", "What?", images=(Image(encoded(sample_image(id))),)),))
                service.handle(Generate(id, Generation(chat)) if id % 2 else Tokenize(id, chat, Thinking()))
            assert len(worker.run(raw([1, 2, 3], 2)).tokens) == 2
            for id in ids:
                service.handle(Cancel(id))
            service._background._lanes[Lane.IMAGES].shutdown()  # waits for its threads
            assert not slow_image.done()
        finally:
            stop.set()
