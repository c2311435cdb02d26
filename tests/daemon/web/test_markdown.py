import random
import re

import pytest

RENDER = """async (texts) => {
    const { renderMarkdown } = await import("./static/markdown.js");
    return texts.map((text) => renderMarkdown(text).map((node) => node.outerHTML).join(""));
}"""
LINK = '<a href="{}" target="_blank" rel="noopener noreferrer">{}</a>'.format
CASES = {
    "a\r\nb\n\nc": "<p>a<br>b</p><p>c</p>",
    "# T\n---": "<h3>T</h3><hr>",
    "**a *b* c** ***d*** ~~e~~ _f_": (
        "<p><strong>a <em>b</em> c</strong> <em><strong>d</strong></em> <del>e</del> <em>f</em></p>"
    ),
    "**注意**：这是**重点**内容": "<p><strong>注意</strong>：这是<strong>重点</strong>内容</p>",
    "snake_case_name, 2*3*4, a * b, **open": "<p>snake_case_name, 2*3*4, a * b, **open</p>",
    "`**a**` ``b`c`` \\*d\\* `e": "<p><code>**a**</code> <code>b`c</code> *d* `e</p>",
    "```py\n<b>\n\n# x\n```\ny": '<pre data-language="py"><code>&lt;b&gt;\n\n# x</code></pre><p>y</p>',
    "```\nstill streaming": "<pre><code>still streaming</code></pre>",
    "3. a\n  - b\n\n4. c\n\nd": (
        '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol><p>d</p>'
    ),
    "- a\n  ```\n   b\n  ```": "<ul><li><p>a</p><pre><code> b</code></pre></li></ul>",
    "1. a\n\t* b\n\t\t+ c\n\n\td": (
        '<ol start="1"><li><p>a</p><ul><li><p>b</p><ul><li><p>c</p></li></ul></li></ul><p>d</p></li></ol>'
    ),
    "```\n\tkept\n```": "<pre><code>\tkept</code></pre>",
    "> a\n> > b": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote>",
    "|a|b|\n|-|-:|\n|1\\|2|3|": (
        '<table><thead><tr><th class="left">a</th><th class="right">b</th></tr></thead>'
        '<tbody><tr><td class="left">1|2</td><td class="right">3</td></tr></tbody></table>'
    ),
    "[*a*](https://example.com/b_(c)) x[1]": f"<p>{LINK('https://example.com/b_(c)', '<em>a</em>')} x[1]</p>",
    "**a[0] b**": "<p><strong>a[0] b</strong></p>",
    "See https://example.com/a_b_.": f"<p>See {LINK('https://example.com/a_b_', 'https://example.com/a_b_')}.</p>",
    "![cat](https://example.com/c.png)": f"<p>{LINK('https://example.com/c.png', 'cat')}</p>",
    "[a](javascript:void(0)) <script>b</script>": (
        "<p>[a](javascript:void(0)) &lt;script&gt;b&lt;/script&gt;</p>"
    ),
}


@pytest.fixture
def render(visit, echo_server):
    page = visit(echo_server)
    return lambda texts: page.evaluate(RENDER, list(texts))


def test_markdown_becomes_the_expected_nodes(render):
    assert dict(zip(CASES, render(CASES), strict=True)) == CASES


def test_any_mix_of_marks_keeps_every_word_in_order(render):
    chance = random.Random(0)
    marks = [
        "*",
        "**",
        "_",
        "`",
        "~~",
        "[",
        "]",
        "\n",
        "\n\n",
        " ",
        "  ",
        "- ",
        "> ",
        "# ",
        "|",
        "|-|",
        "\\",
        "<",
    ]
    texts = ["".join(chance.choices([*marks, "Ж", "Я"], k=40)) for _ in range(1000)]
    texts += [(mark + "Ж") * 5000 for mark in marks] + [mark * 5000 + "Я" for mark in marks]
    for text, html in zip(texts, render(texts), strict=True):
        assert re.findall("[ЖЯ]", html) == re.findall("[ЖЯ]", text), text[:200]
