"""Rules for markdown-it-py that say when a star, an underscore, a backslash or a dollar sign is a marker.

A marker that is taken for text only looks untidy, but text that is taken for a marker changes a command.
So each is text unless it stands where prose would put a marker. mdit-py-plugins' rules for formulas are
not used for that reason: they take `$PATH:$HOME` for one.
"""

import re

from markdown_it.rules_inline import StateInline
from markdown_it.rules_inline.emphasis import tokenize

from .typeset import typeset

PIPE = "\ufdd0"  # a noncharacter, which hides a pipe in code or a formula from the table rule
_ENVIRONMENT = r"(?:align|aligned|equation|gather|multline|split|cases|array|[pbvBV]?matrix)\*?"
DISPLAY_OPENING = re.compile(rf"\$\$|(?<!\\)\\\[|\\begin\{{{_ENVIRONMENT}\}}")
# No formula holds its own opening, so a search for an end that never comes stops at the next one.
FORMULA = re.compile(
    rf"""  (?<!\$) \$\$ (?=[^$\w\\)]*[\w\\]) (?:(?!\$\$).)+ \$\$ (?!\$)         # not prices: $$-$$$, ($$)
         | \$ [_^] (?:\d|\{{[^${{}}]+\}}|\\[a-z]+) \$                           # H$_2$O
         | \\begin\{{(?P<name>{_ENVIRONMENT})\}} (?:(?!\\begin\{{(?P=name)\}}).)+? \\end\{{(?P=name)\}}
         | (?<![A-Za-z0-9/\\^'"+$]) (?<!\\\)) (?:                               # not in a pattern or a word
               \\\( (?:(?!\\\().)+? \\\)
             | \\\[ (?:(?!(?<!\\)\\\[).)+? \\\]
             | (?<!\d\ ) \$\ (?=\\|\d*[A-Za-z][^A-Za-z]) [^$`"\n]+ \ \$ (?!\ \d|[\w(@#?])    # $ x = 1 $
             | \$ (?![\s)@#]) (?:\\\$|(?!\*\*)[^$`"\n])+
               (?<![\s/:\\(]) (?<![^^]\*) \$ (?![A-Za-z0-9_({{])
           ) (?![\\+{{$])                                                       # not $5-$9 or $a$$b
    """,
    re.VERBOSE | re.DOTALL,
)
_ESCAPES = re.compile(r"(?<!\S) (?: \\([*_]) \w[\w ]* \\\1 (?![\w.]\w) | \\\$\d )", re.VERBOSE)
_BACKSLASH = re.compile(r"\\(?:[\\$`\[\]_~]|\*(?!\*))?")  # with the marker that it may be meant to escape

_UNSPACED = "\u0e00-\u0eff\u2e80-\ud7af\uff00-\uffef"  # scripts that put no space around an emphasized word
_GLOB = re.compile(r"""(?<![^\s/"'(=])\*\*/(?:(?<!/\*\*/)[^*\n]*/)?\*+""")  # **/*.py, **/a b/**
_OPENS = re.compile(
    rf"""  (?<!\w\() (?<!\\\*) (?:                                                       # not f(*args)
               (?<![^\s(\[“‘«—*_~]) [*_] (?=[^\W_]|[^\s!-~]|["(`$]|\[\w+[ \]]|(?<=_)\*)  # not *.py, __init__
             | (?<![^\s(\["'“‘«—_~]) \*{{2,3}} (?![\s*),])
           )
         | (?: (?<=[-/:,{_UNSPACED}]) | (?<=\*\*[^\w\s]) ) \*\* (?=[\w`$“「（])            # **TCP**/**UDP**
         | (?<=\*/) \* (?=[^\W_])
    """,
    re.VERBOSE,
)
_CLOSES = re.compile(
    rf"""  (?<=[^\s(\[{{/_^=,']) (?<![\s(^]\.) (?<!\\\w) (?<!-\w\])                # not .* \w* [a-z]*
           (?<!\bchar|\bvoid) (?<!\bint)                                          # not C's pointers
           (?:\*(?!\*)|_) (?= $ | [\s,;:!?)\]"’”»—~*，。] | \.(?!\w) | 's | -\w\w | /\*\w )  # not a*b, a*.py
         | (?<=[^\s(]) \*{{2,3}} (?![*(]|-\d|(?<=/\*\*)/|(?![{_UNSPACED}])[^\W_])         # not x**2, a/**/b
         | (?: (?<=\*\*\w) | (?<=:) ) \*\* (?=[^\W\d])                                  # **G**o
    """,
    re.VERBOSE,
)


def formula(state: StateInline, silent: bool) -> bool:
    """One that cannot be typeset shows as written, but between single dollar signs it was probably none."""
    found = FORMULA.match(state.src, state.pos, state.posMax)
    if not found or (re.match(r"\$[^$]", found[0]) and not typeset(found[0].replace(PIPE, "|"))):
        return False
    if not silent:
        state.push("formula", "", 0).content = found[0]
    state.pos = found.end()
    return True


def backslash(state: StateInline, silent: bool) -> bool:
    r"""`C:\Temp\*` and `expr 5 \* 3` need theirs, so only those of `\*word\*` and `\$5` are dropped."""
    escapes = _ESCAPES.match(state.src, state.pos, state.posMax)
    if found := escapes or _BACKSLASH.match(state.src, state.pos, state.posMax):
        if not silent:
            state.pending += found[0].replace("\\", "") if escapes else found[0]
        state.pos = found.end()
    return bool(found)


def emphasis(state: StateInline, silent: bool) -> bool:
    """The library pairs the runs of markers. This says which may open and which may close."""
    start, known = state.pos, len(state.delimiters)
    if not silent and (glob := _GLOB.match(state.src, start, state.posMax)):
        state.pending, state.pos = state.pending + glob[0], glob.end()
        return True
    if not tokenize(state, silent):
        return False
    opens, closes = (rule.match(state.src, start) for rule in (_OPENS, _CLOSES))
    for delimiter in state.delimiters[known:]:
        delimiter.open = bool(opens and opens.end() == state.pos)
        delimiter.close = bool(closes and closes.end() == state.pos)
    return True
