import pytest

from mlxd.protocol.errors import RequestError
from mlxd.protocol.generation import Generation, Infill, SourceFile
from mlxd.worker.text.frontend import Frontend
from support.checkpoint import Family, make_tokenizer
from support.formats import WIDTH, write_tokenizer

QWEN = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>", "<|repo_name|>")
FILES = (SourceFile("a.py", "A\n"),)


def frontend_of(folder, markers):
    return Frontend(write_tokenizer(folder, make_tokenizer(Family(("</s>",), markers, ("</s>",)))), WIDTH)


@pytest.mark.parametrize(
    ("markers", "expected"),
    [
        (
            QWEN,
            "<|repo_name|>project\n<|file_sep|>a.py\nA\n<|file_sep|>current\n<|fim_prefix|>P<|fim_suffix|>S<|fim_middle|>",
        ),
        (("<fim_prefix>", "<fim_suffix>", "<fim_middle>"), "A\n\n\n<fim_prefix>P<fim_suffix>S<fim_middle>"),
        (
            ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
            "A\n\n\n<｜fim▁begin｜>P<｜fim▁hole｜>S<｜fim▁end｜>",
        ),
        (("[PREFIX]", "[MIDDLE]", "[SUFFIX]"), "A\n\n\n[SUFFIX]S[PREFIX]P"),
    ],
)
def test_each_family_has_its_layout_and_code_that_names_a_marker_stays_text(tmp_path, markers, expected):
    frontend = frontend_of(tmp_path, markers)

    def tokens(*parts):
        return frontend.prepare(Generation(Infill(*parts)), 1000).tokens

    assert frontend.detokenize(tokens("P", "S", FILES)) == expected
    quoting = tokens(markers[0], markers[0])
    assert frontend.detokenize(quoting).count(markers[0]) == 3
    assert [frontend.token_bytes(token) for token in quoting].count(markers[0].encode()) == 1
    with pytest.raises(RequestError, match="too long"):
        tokens("a", "b " * 500_000)


def test_a_snapshot_is_asked_for_where_the_next_keystroke_still_agrees(tmp_path):
    frontend, lines = frontend_of(tmp_path, QWEN), "x = 1.\n\n" * 20
    first, second = (
        frontend.prepare(Generation(Infill(lines + typed, "\n}", FILES)), 1000) for typed in ("", "\n y")
    )
    shared = first.boundaries[-1]
    assert first.tokens[:shared] == second.tokens[:shared]
    assert len(frontend.detokenize(first.tokens[shared:])) < 50
