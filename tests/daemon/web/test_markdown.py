import html
import random
import re
from itertools import pairwise

import pytest

from mlxd.daemon.web.markdown import parse

# Each text arrives in the given parts.
RENDER = """async (texts) => {
    const { MarkdownView } = await import("./static/markdown.js");
    return Promise.all(texts.map(async (parts) => {
        const view = new MarkdownView();
        for (const part of parts) {
            view.append(part);
            await view.drawn;
        }
        for (const caption of view.node.querySelectorAll("figcaption")) caption.remove();
        for (const math of view.node.querySelectorAll("math")) math.replaceWith(`⟨${math.textContent}⟩`);
        return view.node.innerHTML.replace(/<\\/?figure[^>]*>| dir="auto"/g, "");
    }));
}"""
LINK = '<a href="{}" target="_blank" rel="noopener noreferrer">{}</a>'.format
HEAD = "<thead><tr><th>a</th><th>b</th></tr></thead>"
TABLE = f"<table>{HEAD}<tbody><tr><td>{{}}</td><td>{{}}</td></tr></tbody></table>"
AS_WRITTEN = [
    "a*b + c*d, 2*3*4, (a+b)*(c+d)*e, x**2 + y**2, a * b, **open",
    "snake_case_name, __init__.py, src/*/a and lib/*/b, *args, **kwargs",
    r"\{1\}, C:\new\.cache, \d+\., del C:\Temp\*.tmp, ^\d+\.\*$, COUNT(*) or COUNT(*), π*r*r",
    r"$5 or 10$, $PATH:$HOME, \(\unknown{x}\), \(\def\a{b}\a\), $a^b^c$, \(a\|b\|other\)",
    "def f(a, b):\n    return a*b + b*a",
    "x\n=\ny",
    "* * * * * /usr/bin/job",
    ">>> 1 + 1\n2",
    ">= 5",
    "fee ($), tax ($), **/node_modules and dist/**",
    r"f(a, **kwargs) returns x**-1 or 2**(n-1), \[\033[0m\]",
    r"sed 's/\(a\)\(b\)/\2/' or \([0-9]+\) or \[(.*?)\], $@,$<",
    "void *p and char *s, or void* p and char* s",
    "5 $ a day or 9 $, and $ 5 or $ 6",
    "Price: $$-$$$, $$ - $$, $$$ or $$",
    "Al ($$) or Bo ($$), $$-$",
    "$$ to $$$",
    "[1]: https:nowhere",
    "[a](javascript:void(0)) main.py x[1]",
]
CASES = {text: f"<p>{html.escape(text, quote=False)}</p>" for text in AS_WRITTEN} | {
    "a\r\nb\n\nc": "<p>a\nb</p><p>c</p>",
    "src/**/a and `b/**/c`": "<p>src/**/a and <code>b/**/c</code></p>",
    "# T\n---": "<h3>T</h3><hr>",
    "**a *b* c** ***d*** ~~e~~ _f_ **G**o $1 *h* $2": (
        "<p><strong>a <em>b</em> c</strong> <em><strong>d</strong></em> <s>e</s> <em>f</em>"
        " <strong>G</strong>o $1 <em>h</em> $2</p>"
    ),
    "**注意**：这是**重点**内容": "<p><strong>注意</strong>：这是<strong>重点</strong>内容</p>",
    "`**a**` ``b`c`` \\*d\\* `e": "<p><code>**a**</code> <code>b`c</code> *d* `e</p>",
    "```py\n<b>\n\n\t# x\n```\ny": '<pre data-language="py"><code>&lt;b&gt;\n\n\t'
    '<span class="comment"># x</span></code></pre><p>y</p>',
    "```\nstill streaming": "<pre><code>still streaming</code></pre>",
    "So:\n\n    if a:\n        a*b + c*d": "<p>So:</p><pre><code>if a:\n    a*b + c*d</code></pre>",
    "So\n\\[\na\n- b\n\\]\nc": "<p>So</p><p>⟨a−b⟩</p><p>c</p>",
    "So: $$a_1\n- b_1\n+ c$$\n\n$$\nd\n\n> e\n$$": "<p>So: ⟨a1−b1+c⟩</p><p>⟨d&gt;e⟩</p>",
    "\\begin{align}\na_1 &= b \\\\\n- c &= d\n\\end{align}": "<p>⟨a1=b−c=d⟩</p>",
    r"\(x^2\), \(a *b* c\), \[a_1 \\ b_2\], **$50% y$**": (
        "<p>⟨x2⟩, ⟨a*b*c⟩, ⟨a1b2⟩, <strong>⟨50%y⟩</strong></p>"
    ),
    "|a|b|\n|-|-|\n|\\(P(A\\|B)\\)|$|x|$|": TABLE.format("⟨P(A‖B)⟩", "⟨|x|⟩"),
    r"$ x = 1 $, $\$5 + y$, \(\text{top\_k 5\%}\), \[a \\[4pt] b\]": (
        "<p>⟨x=1⟩, ⟨$5+y⟩, ⟨top_k&nbsp;5%⟩, ⟨ab⟩</p>"
    ),
    r"H$_2$O, 5 m$^{-1}$, 9$^\circ$": "<p>H⟨2⟩O, 5 m⟨−1⟩, 9⟨∘⟩</p>",
    "|a|b|\n|-|-|\n| $$ | $$ |": TABLE.format("$$", "$$"),
    "|a|b|\n|-|-|\n|`ls \\| wc`|`a \\|\\| b`|": TABLE.format("<code>ls | wc</code>", "<code>a || b</code>"),
    "1. a\n1. b": '<ol><li value="1"><p>a</p></li><li><p>b</p></li></ol>',
    "**TCP**/**UDP**": "<p><strong>TCP</strong>/<strong>UDP</strong></p>",
    "**$PATH** and **$HOME**": "<p><strong>$PATH</strong> and <strong>$HOME</strong></p>",
    "3. a\n   - b\n\n7. c": (
        '<ol><li value="3"><p>a</p><ul data-marker="-"><li><p>b</p></li></ul></li>'
        '<li value="7"><p>c</p></li></ol>'
    ),
    "> a\n> > b": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote>",
    "|a|b|\n|-|-|\n|`a\\|b`|`c|d`|": TABLE.format("<code>a\\|b</code>", "<code>c|d</code>"),
    "|a|b|\n|-|-|\n|1\\|2|3|4|": TABLE.format("1|2", "3|4"),
    "|a|b|\n|-|-|\n| 1 | c || d |": TABLE.format("1", "c || d"),
    "|a|b|\n|-|-|\n| Price ($) | Cost ($) |": TABLE.format("Price ($)", "Cost ($)"),
    "|a|b|\n|-|-|\n|1|2|\nc": TABLE.format("1", "2") + "<p>c</p>",
    "|a|\n|-:|": '<table><thead><tr><th class="right">a</th></tr></thead></table>',
    "[*a* [0]](https://example.com/b_(c))": f"<p>{LINK('https://example.com/b_(c)', '<em>a</em> [0]')}</p>",
    "See https://example.com/a[0]_b%20c.": (
        f"<p>See {LINK('https://example.com/a%5B0%5D_b%20c', 'https://example.com/a[0]_b%20c')}.</p>"
    ),
    "![cat](https://example.com/c.png)": f"<p>{LINK('https://example.com/c.png', 'cat')}</p>",
    "<script>b</script> &amp;": "<p>&lt;script&gt;b&lt;/script&gt; &amp;amp;</p>",
}
MARKS = [*"*_`[]()\n\t |\\<$", "**", "~~", "\n\n", "    ", "- ", "1. ", "> ", "# ", "|-|", "```", "\\[", "$$"]


def texts(count, marks, length):
    chance = random.Random(0)
    return ["".join(chance.choices([*marks, "Ж", "Я"], k=length)) for _ in range(count)]


def test_markdown_becomes_the_expected_nodes_whole_or_in_parts(page):
    assert dict(zip(CASES, page.evaluate(RENDER, [[text] for text in CASES]), strict=True)) == CASES
    long = "\n\n# T\n\n".join(text for text in CASES if "streaming" not in text)
    parts = re.findall(r".{1,61}", long, re.DOTALL)
    whole, streamed = page.evaluate(RENDER, [[long], parts])
    assert streamed == whole


def test_a_text_too_long_to_parse_shows_as_it_is(page):
    assert page.evaluate(RENDER, [["*a* " * 30_000]]) == [f"<p>{'*a* ' * 30_000}</p>"]


def test_what_was_parsed_stays_when_the_server_is_gone(page):
    page.evaluate("import('./static/markdown.js').then((m) => { window.view = new m.MarkdownView(); })")
    page.evaluate("view.append('# A\\n\\n**b**\\n\\n- c'), view.drawn")
    page.context.set_offline(True)
    page.evaluate("view.append(' *d*'), view.drawn")
    assert page.evaluate("view.node.innerHTML").replace(' dir="auto"', "") == (
        '<h3>A</h3><p><strong>b</strong></p><ul data-marker="-"><li><p>c</p></li></ul><p> *d*</p>'
    )


def test_a_functions_name_is_set_apart_from_its_argument():
    assert "tag='mo', attributes={}, children=['sin']" in repr(parse(r"$\sin x$").blocks)


def test_a_formula_cannot_link_or_style():
    tree = repr(parse(r"$\href{javascript:a}{b}$ $\color{red} c \hspace{-99em}$ $\style{top:0}{d}$").blocks)
    assert "math" in tree and not re.search("'(href|style|mathcolor|width)'", tree)


# Text that is no Markdown, and so must show as it is, wherever it stands.
LITERALS = r"""
    C:\Temp\*.tmp C:\_old\*_x \\host\share$ ^\d+\.\*$ ^a*b*$ .* (.*) [a-z]* \w*\s* s/\(a\)/\1/ \* \_ \[
    COUNT(*) π*r*r 2*3 (a+b)*(c+d) x**2 x**y a*-b 长*宽*高 * ** *.py **/*.js src/**/a **/build/** lib*/
    a*.txt */* '*a*' f(*args) g(**kw) /*c*/ __init__ a_b_c _ $PATH $a:$b ${a}${b} $(a)$(b) $5 $5-$9 ($$) $$$
    &amp; <b> a[i](j) ~/x a|b word Word é 10% #1
"""
SPANS = ["**{}**", "*{}*", "_{}_", "***{}***", "~~{}~~", "[{}](https://example.com)", "{}", "{}", "{}"]
BLOCKS = ["{}", "# {}", "- {}", "7. {}", "> {}", "> - {}", "```\n{}\n```", "```python\n{}\n```"]


def document(chance):
    """Well-formed Markdown around such text, and the text without the markers."""
    written, shown = [], []
    for block in chance.choices(BLOCKS, k=4):
        texts = [f"a {' '.join(chance.choices(LITERALS.split(), k=3))} z" for _ in range(3)]
        spans = ["{}"] * 3 if "```" in block else chance.choices([*SPANS, "`{}`"], k=3)
        written.append(block.format(" ".join(map(str.format, spans, texts))))
        shown.append(" ".join(texts))
    return "\n\n".join(written), "".join(shown)


def text_of(nodes, info=False):
    """With `info`, a code block's language counts too."""
    return "".join(
        node
        if isinstance(node, str)
        else node.attributes.get("data-language", "") * info + text_of(node.children, info)
        for node in nodes
    )


def test_rendering_keeps_every_character_but_the_markers():
    chance = random.Random(0)
    for written, shown in (document(chance) for _ in range(400)):
        assert text_of(parse(written).blocks) == shown, written


def test_streamed_and_whole_rendering_agree(page):
    chance = random.Random(1)
    for written, _ in (document(chance) for _ in range(3)):
        cuts = [0, *sorted(chance.sample(range(len(written)), 8)), None]
        whole, streamed = page.evaluate(RENDER, [[written], [written[a:b] for a, b in pairwise(cuts)]])
        assert streamed == whole


def test_any_mix_of_marks_keeps_every_word_in_order():
    extremes = [text for mark in MARKS for text in ((mark + "Ж") * 300, mark * 300 + "Я" + mark * 300)]
    for text in texts(1500, MARKS, 40) + extremes:
        assert re.findall("[ЖЯ]", text_of(parse(text).blocks, info=True)) == re.findall("[ЖЯ]", text), text[
            :200
        ]


@pytest.mark.parametrize("cut", [0.5, 0.7, 0.9])
def test_later_text_never_changes_a_settled_block(cut):
    for text in texts(300, [*MARKS, *"\n" * 10], 60):
        early = parse(text[: int(cut * len(text))])
        rest = text.split("\n", early.settled_lines)[-1]
        assert early.blocks[: early.settled_blocks] + parse(rest).blocks == parse(text).blocks, text
