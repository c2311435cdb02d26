import random
import re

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
        return view.node.innerHTML.replace(/<\\/?figure>/g, "");
    }));
}"""
LINK = '<a href="{}" target="_blank" rel="noopener noreferrer">{}</a>'.format
HEAD = "<thead><tr><th>a</th><th>b</th></tr></thead>"
TABLE = f"<table>{HEAD}<tbody><tr><td>{{}}</td><td>{{}}</td></tr></tbody></table>"
AS_WRITTEN = [
    "a*b + c*d, 2*3*4, (a+b)*(c+d)*e, x**2 + y**2, a * b, **open",
    "snake_case_name, __init__.py, src/*/a and lib/*/b, *args, **kwargs",
    r"\(x^2\), \(a *b* c\), \[a_1 \\ b_2\], $x *y* z$, \{1\}, C:\new\.cache, \d+\.",
    "def f(a, b):\n    return a*b + b*a",
    "x\n=\ny",
    "[1]: https:nowhere",
    "[a](javascript:void(0)) main.py x[1]",
]
CASES = {text: f"<p>{text}</p>" for text in AS_WRITTEN} | {
    "a\r\nb\n\nc": "<p>a\nb</p><p>c</p>",
    "# T\n---": "<h3>T</h3><hr>",
    "**a *b* c** ***d*** ~~e~~ _f_ **G**o $1 *h* $2": (
        "<p><strong>a <em>b</em> c</strong> <em><strong>d</strong></em> <s>e</s> <em>f</em>"
        " <strong>G</strong>o $1 <em>h</em> $2</p>"
    ),
    "**注意**：这是**重点**内容": "<p><strong>注意</strong>：这是<strong>重点</strong>内容</p>",
    "`**a**` ``b`c`` \\*d\\* `e": "<p><code>**a**</code> <code>b`c</code> *d* `e</p>",
    "```py\n<b>\n\n\t# x\n```\ny": '<pre data-language="py"><code>&lt;b&gt;\n\n\t# x</code></pre><p>y</p>',
    "```\nstill streaming": "<pre><code>still streaming</code></pre>",
    "So:\n\n    if a:\n        a*b + c*d": "<p>So:</p><pre><code>if a:\n    a*b + c*d</code></pre>",
    "So\n\\[\na\n- b\n\\]\nc": '<p>So</p><p class="formula">\\[\na\n- b\n\\]</p><p>c</p>',
    "3. a\n   - b\n\n7. c": (
        '<ol><li value="3"><p>a</p><ul><li><p>b</p></li></ul></li><li value="7"><p>c</p></li></ol>'
    ),
    "> a\n> > b": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote>",
    "|a|b|\n|-|-|\n|`a\\|b`|`c|d`|": TABLE.format("<code>a\\|b</code>", "<code>c|d</code>"),
    "|a|b|\n|-|-|\n|1\\|2|3|4|": TABLE.format("1|2", "3 | 4"),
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


def test_any_mix_of_marks_keeps_every_word_in_order():
    extremes = [text for mark in MARKS for text in ((mark + "Ж") * 300, mark * 300 + "Я" + mark * 300)]
    for text in texts(1500, MARKS, 40) + extremes:
        assert re.findall("[ЖЯ]", repr(parse(text).blocks)) == re.findall("[ЖЯ]", text), text[:200]


@pytest.mark.parametrize("cut", [0.5, 0.7, 0.9])
def test_later_text_never_changes_a_settled_block(cut):
    for text in texts(300, [*MARKS, *"\n" * 10], 60):
        early = parse(text[: int(cut * len(text))])
        rest = text.split("\n", early.settled_lines)[-1]
        assert early.blocks[: early.settled_blocks] + parse(rest).blocks == parse(text).blocks, text
