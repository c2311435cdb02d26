"""What people added to a PDF's page: form fields, text boxes and comments. Its own text has none of them.

Flattening the page would not do: PDFium then runs the values of neighbouring fields together into one number.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import pypdfium2 as pdfium
from pypdfium2 import raw

_UNTICKED = "Off"


def annotation_lines(page: pdfium.PdfPage) -> list[str]:
    lines = []
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        is_hidden = raw.FPDFAnnot_GetFlags(annotation) & raw.FPDF_ANNOT_FLAG_HIDDEN
        if (kind := raw.FPDFAnnot_GetSubtype(annotation)) == raw.FPDF_ANNOT_WIDGET and not is_hidden:
            lines.append(_field(page.formenv, annotation))
        elif kind not in (raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP) and not is_hidden:
            lines.append(_string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents"))
        raw.FPDFPage_CloseAnnot(annotation)
    return [line for line in lines if line]


def _field(form: Any, widget: Any) -> str:
    """Its label and value, if it was filled in."""
    options = range(raw.FPDFAnnot_GetOptionCount(form, widget))
    chosen = (option for option in options if raw.FPDFAnnot_IsOptionSelected(form, widget, option))
    value = (
        ", ".join(_string(raw.FPDFAnnot_GetOptionLabel, form, widget, option) for option in chosen)
        or _string(raw.FPDFAnnot_GetFormFieldValue, form, widget)
        or _string(raw.FPDFAnnot_GetStringValue, widget, b"V")  # merging PDFs often drops the form itself
    )
    names = (raw.FPDFAnnot_GetFormFieldAlternateName, raw.FPDFAnnot_GetFormFieldName)
    label = next(filter(None, (_string(name, form, widget) for name in names)), "Field")
    return "" if value in ("", _UNTICKED) else f"{label}: {value}"


def _string(getter: Callable[..., int], *arguments: Any) -> str:
    """PDFium first gives a string's size in bytes, and then fills a buffer with UTF-16."""
    buffer = (ctypes.c_ushort * (getter(*arguments, None, 0) // 2))()
    getter(*arguments, buffer, ctypes.sizeof(buffer))
    return "\n".join(bytes(buffer)[:-2].decode("utf-16-le", "replace").strip().splitlines())
