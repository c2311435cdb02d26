import json

import pytest

from support import echo
from support.checkpoint import FAMILIES, Family
from support.server import Server

MARKERS = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>")
CODER = Family(("<|endoftext|>", "<|im_start|>", "<|im_end|>"), MARKERS, ("<|im_end|>",))
PATHS = ("/v1/completions", "/api/generate", "/infill")
CODE = "".join(f"def f{number}(x):\n    return x + {number}\n" for number in range(30))


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(FAMILIES, "coder", CODER)
        return echo.Scripter("coder", echo.build("coder", tmp_path_factory.mktemp("coder"), template="-"))


@pytest.fixture(scope="module")
def server(tmp_path_factory, coder):
    with Server(tmp_path_factory.mktemp("server"), coder.folder) as server:
        yield server


def body(path, prefix, suffix):
    return (
        {"input_prefix": prefix, "input_suffix": suffix}
        if path == "/infill"
        else {"prompt": prefix, "suffix": suffix}
    )


def playing(coder, script, suffix="\n}"):
    """A prefix and a suffix that play the script only if the markers are in their places."""
    return coder.prompt(script, tail=f"<|fim_suffix|>{suffix}<|fim_middle|>"), suffix


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("path", PATHS)
def test_the_middle_ends_where_the_model_starts_another_file(server, coder, path, streamed):
    response = server.post(
        path, body(path, *playing(coder, "  return é;<|file_sep|>x")) | {"stream": streamed}
    )
    if path == "/api/generate":
        parts = [json.loads(line)["response"] for line in response.text.splitlines()]
    else:
        chunks = response.events() if streamed else [response.json()]
        parts = [chunk["content"] if path == "/infill" else chunk["choices"][0]["text"] for chunk in chunks]
    assert "".join(parts) == "  return é;"


def test_continue_finds_the_suffix_in_the_template(server, coder):
    assert ".Suffix" in server.post("/api/show", {"name": str(coder.folder)}).json()["template"]


@pytest.mark.parametrize("path", PATHS)
def test_a_model_with_no_markers_is_refused(echo_server, qwen, path):
    response = echo_server.post(path, body(path, "a", "b") | {"model": qwen.name, "stream": False})
    assert response.status == 400 and "cannot fill in the middle" in response.text


def test_ollamas_apps_are_told_that_it_can(server, coder):
    assert "insert" in server.post("/api/show", {"model": coder.name}).json()["capabilities"]


def test_what_llama_vim_sends(server, coder):
    extra = {
        "input_extra": [{"filename": "other.py", "text": CODE, "time": 1}],
        "samplers": [],
        "cache_prompt": True,
    }
    warmed = server.post("/infill", extra | {"prompt": "", "n_predict": 0, "t_max_predict_ms": 1}).json()
    assert (warmed["content"], warmed["stop"]) == ("", True)

    prefix, suffix = playing(coder, "a()\n    b()\n\n  c()\n<|endoftext|>")
    fields = {"input_prefix": prefix[:-3], "prompt": prefix[-3:], "input_suffix": suffix, "n_indent": 4}
    fields["response_fields"] = ["content", "stop_type", "timings/cache_n", "no/such"]
    reply = server.post("/infill", extra | fields).json()
    assert reply.pop("timings/cache_n") > 256
    assert reply == {"content": "a()\n    b()\n\n  ", "stop_type": "limit"}


def test_a_suffix_needs_a_plain_text_prompt(server):
    assert "token ids" in server.post("/v1/completions", {"prompt": [1], "suffix": "b"}).text
    assert "`system`" in server.post("/api/generate", {"prompt": "a", "suffix": "b", "system": "c"}).text
