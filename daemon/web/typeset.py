"""Code coloured by Pygments, and formulas as MathML by latex2mathml. What either would alter stays plain."""

import html
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from xml.etree import ElementTree

from latex2mathml.converter import convert_to_element
from msgspec import Struct
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Generic, Keyword, Name, Number, String
from pygments.util import ClassNotFound

# Both libraries run in the daemon, and the time of some lexers grows with the square of a line's length.
_MAX_CODE, _MAX_LINE, _MAX_FORMULA = 30_000, 500, 4_000
_COLOURS = {
    "comment": (Comment,),
    "keyword": (Keyword, Name.Tag),
    "string": (String, Generic.Inserted),
    "number": (Number,),
    "function": (Name.Function, Name.Class, Name.Builtin),
    "deleted": (Generic.Deleted,),
}
# No other attribute passes, so a formula cannot link, take a colour or move over the page.
_ATTRIBUTES = {"accent", "columnalign", "display", "displaystyle", "form", "linethickness", "mathvariant"}
_ATTRIBUTES |= {"movablelimits", "notation", "stretchy"}
_PROSE = re.compile(r"[A-Za-z]{4}|\w [A-Za-z]{2,} \w")
_PATTERN = re.compile(r"\.[*+]|\[\^|0-9\]|a-z\]")  # a regular expression, between escaped brackets
_MACRO = re.compile(r"\\(?:def|(?:re)?new[a-z]+|Declare)")  # a few can expand to gigabytes
_COMMAND = re.compile(r"\\(?:begin\{array\}|begin|end|color|textcolor|hspace)\{.*?\}|\\[A-Za-z]+")


class Element(Struct, array_like=True):
    tag: str
    attributes: Mapping[str, str | int | float]
    children: list["Element | str"]


def coloured(code: str, language: str) -> list[Element | str]:
    is_small = len(code) <= _MAX_CODE and max(map(len, code.split("\n"))) <= _MAX_LINE
    if not (is_small and (lexer := _lexer(language[:40]))):
        return [code]
    tokens = list(lexer.get_tokens(code + "\n"))  # many lexers need the last line to end
    if "".join(text for _, text in tokens) != code + "\n":
        return [code]
    tokens[-1] = tokens[-1][0], tokens[-1][1].removesuffix("\n")
    runs = groupby(tokens, key=lambda token: _colour(token[0]))
    texts = ((colour, "".join(text for _, text in run)) for colour, run in runs)
    return [Element("span", {"class": colour}, [text]) if colour else text for colour, text in texts if text]


@lru_cache(256)
def _lexer(language: str) -> Lexer | None:
    with suppress(ClassNotFound):
        return get_lexer_by_name(language, stripnl=False)
    return None


@lru_cache(256)
def _colour(kind: tuple[str, ...]) -> str | None:
    return next((name for name, kinds in _COLOURS.items() if any(kind in each for each in kinds)), None)


@lru_cache(256)  # a paragraph is parsed again for each part of it that arrives
def typeset(formula: str) -> Element | None:
    """Takes a formula with its delimiters. None where typesetting would lose or garble a part of it."""
    latex = formula if formula.startswith("\\begin") else re.sub(r"\A(\$\$?|\\.)|(\$\$?|\\.)\Z", "", formula)
    is_prose = not re.search(r"\\[A-Za-z]|[_^=]", latex) and _PROSE.search(latex)
    if is_prose or len(latex) > _MAX_FORMULA or _MACRO.search(latex) or _PATTERN.search(latex):
        return None
    latex = re.sub(r"(?<!\\)%", r"\\%", latex)  # models mean a percentage, where TeX sees a comment
    latex = re.sub(r"(?<=\\\\)\[[-\d.]+(pt|e[mx]|[cm]m)\]", "", latex)  # the library prints a row's spacing
    if "\\\\" in latex and "\\begin" not in latex:  # browsers break lines only in a table
        latex = rf"\begin{{align}}{latex}\end{{align}}"
    latex = re.sub(r"(\\begin|\\end)\{(align|aligned|gather|multline)\*?\}", r"\1{align*}", latex)
    display = "block" if formula.startswith(("$$", "\\[", "\\begin")) else "inline"
    try:
        root = convert_to_element(latex, display=display)
        for words in root.iter("mtext"):  # the library leaves the escapes in `\text{top\_k}`
            words.text = re.sub(r"\\([%$&#_])", r"\1", words.text or "")
        tree = _from_xml(root, depth=0)
    except Exception:  # the library's errors have no common class
        return None
    shown = unicodedata.normalize("NFKC", html.unescape("".join(root.itertext())))
    lost = Counter(re.findall("[A-Za-z0-9]", _COMMAND.sub("", latex))) - Counter(shown)
    if lost or re.search(r"\\\w", shown) or not shown.strip():  # it prints a command that it lacks
        return None
    return Element("math", {**tree.attributes, "title": formula}, tree.children)


def _from_xml(node: ElementTree.Element, depth: int) -> Element:
    if depth > 60:
        raise ValueError("a browser gives up on a very deep tree")
    attributes = {name: value for name, value in node.attrib.items() if name in _ATTRIBUTES}
    if node.tag == "mspace" and re.fullmatch(r"\d(\.\d+)?em", width := node.get("width", "")):
        attributes["width"] = width
    text = [html.unescape(node.text)] if node.text else []  # the library writes symbols as entities
    is_function = node.tag == "mi" and len("".join(text)) > 1  # `sin` needs the space that an operator gets
    return Element(
        "mo" if is_function else node.tag,
        attributes,
        [*text, *(_from_xml(child, depth + 1) for child in node)],
    )
