"""Small PDFs, written out by hand so that their text is known."""

import base64

TEXT = b"BT /F 11 Tf 14 TL 60 740 Td %b ET"
SCAN = b"q 612 0 0 792 0 0 cm /I Do Q"  # an image that covers the page
GROUPED_SCAN = SCAN.replace(b"/I", b"/G")  # the same, inside a form XObject
VALUE = b"q 1 0 0 1 160 %d cm /V Do Q"  # "31" at some height, as flattening a form leaves it
LOGO = b"q 40 0 0 40 500 740 cm /I Do Q"


def lines(*texts: str) -> bytes:
    return TEXT % b" ".join(b"(%b) '" % text.encode("cp1252") for text in texts)


def pdf(*pages: bytes, added: tuple[bytes, ...] = (), form: bool = True, encrypted: bool = False) -> bytes:
    """Each page is a content stream. `added` are the keys of the annotations on the first one."""

    def stream(data: bytes, keys: bytes = b"") -> bytes:
        return b"<<%b/Length %d>>stream\n%b\nendstream" % (keys, len(data), data)

    resources = b"/Resources<</Font<</F 3 0 R>>/XObject<</I 4 0 R/V 6 0 R/G 7 0 R>>>>"
    annotations = b"".join(b"<</Type/Annot/Rect[60 600 260 620]%b>>" % keys for keys in added)
    kids = b" ".join(b"%d 0 R" % (8 + 2 * index) for index in range(len(pages)))
    objects = [
        b"<</Type/Catalog/Pages 2 0 R%b>>" % (b"/AcroForm<</Fields[]>>" * form),
        b"<</Type/Pages/Count %d/Kids[%b]>>" % (len(pages), kids),
        b"<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding>>",
        stream(b"\0\xff\xff\0", b"/Subtype/Image/Width 2/Height 2/BitsPerComponent 8/ColorSpace/DeviceGray"),
        b"<</Filter/Standard/V 1/R 2/P -4/O<%b>/U<%b>>>" % (b"11" * 32, b"22" * 32),
        stream(b"BT /F 11 Tf 2 5 Td (31) Tj ET", b"/Subtype/Form/BBox[0 0 200 20]" + resources),
        stream(b"/I Do", b"/Subtype/Form/BBox[0 0 1 1]" + resources),
    ]
    for index, page in enumerate(pages):
        keys = resources + b"/Annots[%b]" % annotations * (not index)
        objects.append(
            b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]%b/Contents %d 0 R>>" % (keys, 9 + 2 * index)
        )
        objects.append(stream(page))
    file, table = bytearray(b"%PDF-1.4\n"), b"0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += b"%010d 00000 n \n" % len(file)
        file += b"%d 0 obj\n%b\nendobj\n" % (number, body)
    size, lock = len(objects) + 1, b"/Encrypt 5 0 R/ID[<00><00>]" * encrypted
    trailer = b"trailer<</Size %d/Root 1 0 R%b>>\nstartxref\n%d\n%%%%EOF\n" % (size, lock, len(file))
    return bytes(file) + b"xref\n0 %d\n" % size + table + trailer


def b64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def file_part(data: bytes, name: str = "a.pdf") -> dict:
    url = f"data:application/octet-stream;base64,{b64(data)}"
    return {"type": "file", "file": {"filename": name, "file_data": url}}
