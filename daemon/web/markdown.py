"""A reply's Markdown as a tree for the page, which turns every string in it into a text node.

markdown-it-py does the parsing. Models write paths, patterns and formulas outside backticks, so the rules
here and in `inline.py` keep the characters that CommonMark would take for markup and drop.
"""

import re
from itertools import pairwise

from markdown_it import MarkdownIt, rules_block
from markdown_it.rules_block import StateBlock
from markdown_it.rules_block.table import escapedSplit, getLine
from markdown_it.token import Token
from msgspec import Struct

from . import inline
from .typeset import Element, coloured, typeset

_MAX_BLOCK_DEPTH = 16  # the parser drops what lies deeper than its own limit
_MAX_DEPTH = 40
_OPEN_BLOCKS = 2  # a line that is still arriving can join the last block to the one before it
_NO_MARKER = re.compile(r">>>|>=|\*( [\d*/,-]+){4}(?!\S)")  # Python's prompt, a comparison, a crontab line
_CODE_OR_FORMULA = re.compile(rf"`[^`]*` | {inline.FORMULA.pattern}", re.VERBOSE)


class Parsed(Struct):
    """No later text can change the first `settled_blocks`, which come from the first `settled_lines`."""

    blocks: list[Element | str]
    settled_blocks: int
    settled_lines: int


def parse(text: str) -> Parsed:
    lines = re.split(r"\r\n?|\n", text)
    hidden = (_CODE_OR_FORMULA.sub(lambda span: span[0].replace("|", inline.PIPE), line) for line in lines)
    tokens = _PARSER.parse("\n".join(hidden))
    root = Element("", {}, [])
    _build(tokens, [root])
    starts = [token.map[0] for token in tokens if token.level == 0 and token.map]
    settled = max(0, len(starts) - _OPEN_BLOCKS)
    return Parsed(root.children, settled, starts[settled] if settled else 0)


def _build(tokens: list[Token], parents: list[Element]) -> None:
    for token in tokens:
        siblings = parents[-1].children
        if token.type == "inline":
            _build(token.children or [], parents)
        elif token.nesting < 0:
            parents.pop()
        elif token.nesting > 0 and len(parents) > _MAX_DEPTH:  # a browser gives up on a very deep tree
            parents.append(parents[-1])
        elif token.nesting > 0:
            siblings.append(node := _container(token, siblings))
            parents.append(node)
        elif leaf := _leaf(token):
            siblings.append(leaf)


def _container(token: Token, siblings: list[Element | str]) -> Element:
    if token.type == "heading_open":
        return Element(f"h{min(6, int(token.tag[1]) + 2)}", {}, [])  # below the page's own headings
    if token.type == "list_item_open" and token.info:
        numbered = Element("li", {"value": token.info}, [])
        # Items that repeat the first one's number count on from it. Any other number is kept.
        repeats = siblings and isinstance(first := siblings[0], Element) and first.attributes
        return Element("li", {}, []) if repeats == numbered.attributes else numbered
    if token.type == "bullet_list_open":
        return Element("ul", {"data-marker": token.markup}, [])
    if token.type == "link_open":
        return _link(token, "href", [])
    alignment = str(token.attrs.get("style", "")).removeprefix("text-align:")
    return Element(token.tag, {"class": alignment} if alignment else {}, [])


def _leaf(token: Token) -> Element | str:
    text = _shown(token.content)
    match token.type:
        case "fence" | "code_block":
            info = _shown(token.info).strip()
            code = Element("code", {}, coloured(text.removesuffix("\n"), info.partition(" ")[0]))
            return Element("pre", {"data-language": info} if info else {}, [code])
        case "formula":
            return typeset(text) or text
        case "code_inline":
            return Element("code", {}, [text])
        case "image":  # showing it would tell another site what was said
            return _link(token, "src", [text or str(token.attrs["src"])])
        case "hr":
            return Element("hr", {}, [])
    return text


def _link(token: Token, address: str, children: list[Element | str]) -> Element:
    title = {"title": _shown(str(token.attrs["title"]))} if "title" in token.attrs else {}
    elsewhere = {"target": "_blank", "rel": "noopener noreferrer"}
    return Element("a", {"href": token.attrs[address], **title, **elsewhere}, children)


def _shown(text: str) -> str:
    return text.replace(inline.PIPE, "|")


def _formula_lines(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Makes one paragraph of a formula's lines, which may look like list items or quotes."""
    line = getLine(state, start).strip()
    opening = inline.DISPLAY_OPENING.search(_CODE_OR_FORMULA.sub("", line))
    if not opening or silent:
        return bool(opening)
    closing, last = opening[0].replace("[", "]").replace("begin", "end"), start
    for index in range(start + 1, end):
        text = getLine(state, index)
        if not text.strip() and line == opening[0]:  # within a sentence, `$$` may be the shell's
            continue
        if not text.strip() or state.sCount[index] < state.blkIndent or text.startswith("```"):
            break
        last = index
        if closing in text:
            break
    state.line = last + 1
    state.push("paragraph_open", "p", 1).map = [start, state.line]
    token = state.push("inline", "", 0)
    token.content, token.children = state.getLines(start, state.line, state.blkIndent, False).strip(), []
    state.push("paragraph_close", "p", -1)
    return True


def _table(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """The cells that a row has beyond the header's go into its last one. If it has too few, what looked like
    code or a formula may be the ends of two cells, as in `| $$ | 4.5 | $$ |`."""
    known = len(state.tokens)
    state.env["header_pipes"] = getLine(state, start).count("|")
    if not rules_block.table(state, start, end, silent):
        return False
    tokens = state.tokens[known:]
    rows = [index for index, token in enumerate(tokens) if token.type == "tr_open"]
    for first, last in pairwise([*rows, len(tokens)]):
        cells = [token for token in tokens[first:last] if token.type == "inline"]
        line = getLine(state, (tokens[first].map or [start])[0]).strip()
        line = _CODE_OR_FORMULA.sub(_without_pipe_escapes, line)
        written, plain = _cells(line), _cells(_shown(line))
        parts = plain if len(plain) == len(cells) > len(written) else written
        for index, cell in enumerate(cells):
            cell.content = "|".join(parts[index : None if cell is cells[-1] else index + 1]).strip()
    return True


def _without_pipe_escapes(span: re.Match[str]) -> str:
    r"""In a table's code, `ls \| wc` is an escaped pipe, but `grep 'a\|b'` needs its backslash."""
    is_code = span[0].startswith("`")
    return re.sub(rf"(?<=[ `{inline.PIPE}])\\(?={inline.PIPE})", "", span[0]) if is_code else span[0]


def _cells(row: str) -> list[str]:
    cells = escapedSplit(row.removeprefix("|"))
    return cells if cells[-1] else cells[:-1]


def _table_end(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A line with far fewer cells than the header is no row. Padding many would take minutes."""
    in_table = silent and state.parentType == "table"
    return in_table and 4 * getLine(state, start).count("|") < state.env["header_pipes"]


def _as_written(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    is_text = state.level >= _MAX_BLOCK_DEPTH or _NO_MARKER.match(getLine(state, start))
    return bool(is_text) and rules_block.paragraph(state, start, end, silent)


class _Parser(MarkdownIt):
    def __init__(self) -> None:
        super().__init__("gfm-like", {"html": False})
        # Without `newline`, line breaks and the indentation after them stay in a paragraph's text.
        self.disable(["entity", "lheading", "newline", "reference"])
        self.block.ruler.at("table", _table, {"alt": ["paragraph"]})
        self.block.ruler.after("table", "table_end", _table_end, {"alt": ["blockquote"]})
        self.block.ruler.before("table", "as_written", _as_written)
        self.block.ruler.before("paragraph", "formula_lines", _formula_lines, {"alt": ["paragraph"]})
        self.inline.ruler.before("escape", "formula", inline.formula)
        self.inline.ruler.at("escape", inline.backslash)
        self.inline.ruler.at("emphasis", inline.emphasis)
        assert self.linkify
        self.linkify.set({"fuzzy_link": False, "fuzzy_email": False})  # main.py is no address

    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(("http://", "https://", "mailto:"))

    def normalizeLinkText(self, link: str) -> str:
        return link


_PARSER = _Parser()
