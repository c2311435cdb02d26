"""Files as people save them."""

import random

import pytest

from mlxd.daemon.extraction.files import extract
from mlxd.protocol.files import BadFile
from mlxd.protocol.generation import Image
from support.documents import GROUPED_SCAN, LOGO, SCAN, VALUE, b64, lines, pdf

NOTES = "BMW, café, 日本語\nsecond line\n"
ADDED = (
    b"/Subtype/Widget/FT/Tx/T(f1)/TU(Interest)/V(31)",
    b"/Subtype/Widget/FT/Tx/T(Tax)/V(840)",
    b"/Subtype/Widget/FT/Tx/T(Empty)",
    b"/Subtype/Widget/FT/Tx/T(Hidden)/V(1)/F 2",
    b"/Subtype/Widget/FT/Btn/T(Married)/V/Yes/AS/Yes",
    b"/Subtype/Widget/FT/Btn/T(Veteran)/V/Off/AS/Off",
    b"/Subtype/Widget/FT/Ch/Ff 131072/T(Land)/V(NO)/Opt[[(IT)(Italy)][(NO)(Norway)]]",
    b"/Subtype/FreeText/Contents(Caf\\351\\rtwo)",
    b"/Subtype/Link/Contents(A link)",
)
OMITTED = "[image omitted: this model reads only text]"


def read(data: bytes, vision: bool = False) -> list:
    return [Image if isinstance(part, Image) else part for part in extract(b64(data), vision)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(encoding, newline):
    assert read(NOTES.replace("\n", newline).encode(encoding)) == [NOTES]


def test_a_pdf_gives_its_pages():
    file = pdf(lines("Café is well-", "known.", "Name:"), b"", lines("End") + b" " + LOGO)
    expected = ["[Page 1]\nCafé is well-known.\nName:", "[Page 2]", "[Page 3]\nEnd"]
    assert read(file) == read(file, vision=True) == read(b"\r\n" + file) == expected


def test_a_pdf_gives_each_filled_field_and_text_box_a_line():
    filled = "Interest: 31\nTax: 840\nMarried: Yes\nLand: Norway\nCafé\ntwo"
    assert read(pdf(lines("Return"), added=ADDED)) == [f"[Page 1]\nReturn\n{filled}"]
    assert read(pdf(b"", added=ADDED[:2], form=False)) == ["[Page 1]\nField: 31\nField: 840"]
    assert read(pdf(b"", added=(b"/Subtype/Ink",)), vision=True) == ["[Page 1]", Image]


def test_grouped_content_is_read_where_it_lies():
    assert read(pdf(b" ".join(VALUE % height for height in (700, 670, 640)))) == ["[Page 1]\n31\n31\n31"]
    plain, grouped = (pdf(scan + b" " + lines("Scanned by an app")) for scan in (SCAN, GROUPED_SCAN))
    assert extract(b64(grouped), True) == extract(b64(plain), True)


def test_a_landscape_page_keeps_its_rows_apart():
    rows = ("10 20", "30 40", "50 60", "70 80")
    assert read(pdf(b"0 1 -1 0 800 0 cm " + lines(*rows))) == ["\n".join(["[Page 1]", *rows])]


def test_only_scanned_pages_are_shown():
    file = pdf(lines("Cover"), SCAN, SCAN + b" " + lines("Scanned by an app"))
    pages = ["[Page 1]\nCover", "[Page 2]", Image, "[Page 3]\nScanned by an app", Image]
    assert read(file, vision=True) == pages
    assert read(file) == [OMITTED if part is Image else part for part in pages]
    with pytest.raises(BadFile, match="101 scanned pages, and the limit is 100"):
        read(pdf(*[SCAN] * 101), vision=True)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (pdf(SCAN, b""), "it is a scan, and this model reads only text"),
        (pdf(SCAN + b" " + lines("Scanned by an app")), "it is a scan"),
        (
            pdf(SCAN + b" BT /F 8 Tf 20 15 Td (https://example.com/%b 1/1) Tj ET" % (b"a/" * 40)),
            "it is a scan",
        ),
        (pdf(lines("Secret"), encrypted=True), "encrypted"),
        (pdf(lines("Cut short"))[:100], "damaged"),
        (pdf(*[b""] * 1001), "1001 pages, and the limit is 1000"),
        ("café au lait".encode("cp1252"), "text in UTF-8 or UTF-16"),
        (b"PK\3\4\x14\0\0\0", "not a PDF, an image, or text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_cause(data, cause):
    with pytest.raises(BadFile, match=cause):
        read(data)


def test_a_damaged_pdf_is_read_or_refused():
    rng, refused = random.Random(0), 0
    for _ in range(200):
        file = bytearray(pdf(lines("One"), lines("Two"), added=ADDED))
        for _ in range(10):
            file[rng.randrange(9, len(file))] = rng.randrange(256)
        try:
            assert read(bytes(file))[0].startswith("[Page 1]")
        except BadFile:
            refused += 1
    assert 0 < refused < 200
