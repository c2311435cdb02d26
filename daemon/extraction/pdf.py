"""The text of a PDF, and the images of its scanned pages."""

import base64
import io
from contextlib import closing

import pypdfium2 as pdfium
from pypdfium2 import raw

from ...protocol.files import BadFile
from ...protocol.generation import Image
from ...protocol.vision import MAX_IMAGES, TEXT_ONLY, image_note
from .annotations import annotation_lines

_MAX_PAGES = 1000  # full pages then come to about a million tokens
_PAGE_SIDE = 1540  # pixels. A letter page then has 140 to the inch, at which small print is legible
_STAMP_CHARACTERS = 60  # scanner apps add a line of real text to a page, such as their name or its number
_MARGIN = 0.07  # of a page's height. Browsers and signing services write longer lines in there
_LOCKED = (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY)
# PDFium runs together lines that start at exactly one height. Sideways ones all do, as on a landscape page.
_TILT = pdfium.PdfMatrix().skew(0.005, 0)  # degrees


def read_pdf(data: bytes, vision: bool) -> list[str | Image]:
    try:
        with pdfium.PdfDocument(data) as document:
            document.init_forms()  # so that fields can be read and drawn
            return _pages(document, vision)
    except pdfium.PdfiumError as error:
        locked = error.err_code in _LOCKED
        raise BadFile(
            "it is encrypted. Save a copy with no password" if locked else "it is damaged"
        ) from None


def _pages(document: pdfium.PdfDocument, vision: bool) -> list[str | Image]:
    """Each page's text under its number, and the image of each page that has to be seen."""
    if len(document) > _MAX_PAGES:
        raise BadFile(f"it has {len(document)} pages, and the limit is {_MAX_PAGES}. Send fewer of them")
    pages = []
    for page in document:
        with closing(page):
            pages.append(_read_page(page))
    scans = sum(is_scan for _, is_scan in pages)
    if scans and not vision and not any(text for text, is_scan in pages if not is_scan):
        raise BadFile(f"it is a scan, and {TEXT_ONLY}. Use a vision model, or run OCR on it")
    if vision and scans > MAX_IMAGES:
        raise BadFile(f"it has {scans} scanned pages, and the limit is {MAX_IMAGES}. Send fewer of them")
    parts: list[str | Image] = []
    for index, (text, is_scan) in enumerate(pages):
        parts.append(f"[Page {index + 1}]\n{text}".rstrip())
        if is_scan:
            parts.append(_render(document, index) if vision else image_note(TEXT_ONLY))
    return parts


def _read_page(page: pdfium.PdfPage) -> tuple[str, bool]:
    """A page's text, and whether it is a scan or a drawing, of which the text says nothing."""
    _use_page_coordinates(page)
    characters, (_, low, _, high) = page.get_textpage(), page.get_bbox()
    # PDFium marks a hyphen at the end of a line with U+0002, and joins the two lines.
    text = characters.get_text_bounded().replace("\r\n", "\n").replace("\x02", "-").strip()
    if not (text := "\n".join([text, *annotation_lines(page)]).strip()):
        return text, raw.FPDFPage_CountObjects(page) + raw.FPDFPage_GetAnnotCount(page) > 0
    margin = _MARGIN * (high - low)
    if len(characters.get_text_bounded(bottom=low + margin, top=high - margin)) > _STAMP_CHARACTERS:
        return text, False
    bounds = (image.get_bounds() for image in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))
    covered = sum((right - left) * (top - bottom) for left, bottom, right, top in bounds)
    return text, covered > page.get_width() * page.get_height() / 2


def _use_page_coordinates(page: pdfium.PdfPage, group: pdfium.PdfObject | None = None) -> None:
    """PDFium ignores where a group (form XObject) lies, so it would join a flattened form's values."""
    for each in page.get_objects(max_depth=1, form=group):
        if group:
            each.transform(group.get_matrix())
        if raw.FPDFPageObj_GetType(each) == raw.FPDF_PAGEOBJ_FORM:
            _use_page_coordinates(page, each)
            each.set_matrix(pdfium.PdfMatrix())
        elif each.get_matrix().b:
            each.transform(_TILT)


def _render(document: pdfium.PdfDocument, index: int) -> Image:
    file = io.BytesIO()
    with closing(document[index]) as page:
        page.render(scale=_PAGE_SIDE / max(page.get_size())).to_pil().save(file, "JPEG")
    return Image(base64.b64encode(file.getvalue()).decode())
