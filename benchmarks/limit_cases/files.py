"""The inputs that docs/files.md limits."""

import io
import itertools
import zlib
from collections.abc import Callable
from functools import cache
from typing import Any

from PIL import Image

from support.documents import SCAN, file_part, lines, pdf

from . import CHAT, Case, chat

_serial = itertools.count()
_LINE = "Page {} has fifty lines like this one, which is about as long as a line in a printed report."


def _case(name: str, file: Callable[[], bytes], count: int = 1, route: str = CHAT, **options: Any) -> Case:
    def body() -> dict[str, Any]:
        # Bytes after a file's end make it new to the server, which remembers what it has read.
        return chat([file_part(made() + b"%9d" % next(_serial)) for _ in range(count)])

    made = cache(file)
    return Case(name, route, body, **options)


def _report(pages: int, lines_each: int = 50) -> Callable[[], bytes]:
    return lambda: pdf(*(lines(*[_LINE.format(page)] * lines_each) for page in range(pages)))


def _scan(pages: int) -> bytes:
    """Letter pages at 200 dots to the inch."""
    page, file = Image.effect_noise((170, 220), 60).resize((1700, 2200)), io.BytesIO()
    page.save(file, "PDF", resolution=200, quality=20, save_all=True, append_images=[page] * (pages - 1))
    return file.getvalue()


def _inflating() -> bytes:
    """One page whose content inflates to a gigabyte."""
    packer = zlib.compressobj()
    page = b"".join(packer.compress(b"0 0 1 1 re f " * 80_000) for _ in range(1000)) + packer.flush()
    return pdf(page).replace(b"<</Length %d" % len(page), b"<</Filter/FlateDecode/Length %d" % len(page))


CASES = [
    _case("a 300-page PDF that fits the context", _report(300, 4), must_answer=True),
    _case("a 300-page PDF of full pages, counted", _report(300), route="/tokenize", must_answer=True),
    _case("a 300-page PDF of full pages", _report(300)),
    _case("a 1,000-page PDF, counted", _report(1000), route="/tokenize", must_answer=True),
    _case("a 3,000-page PDF", _report(3000)),
    _case("a PDF that inflates to a gigabyte", _inflating),
    _case("a damaged PDF", lambda: _report(300)()[:90]),
    _case("an encrypted PDF", lambda: pdf(*[lines("Secret")] * 300, encrypted=True)),
    _case("a text file that fills the body", lambda: b"a " * 11_500_000),
    _case("10,000 small text files, counted", lambda: b"a", 10_000, "/tokenize"),
    _case("four clients with a 1,000-page PDF, who leave", _report(1000), clients=4, leave_after=1),
    _case("a scan of 20 pages", lambda: _scan(20), model="vision", must_answer=True),
    _case("a scan of 100 pages", lambda: _scan(100), model="vision"),
    _case("a scan of 1,000 pages", lambda: pdf(*[SCAN] * 1000), model="vision"),
]
