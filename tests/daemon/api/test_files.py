"""Files through every dialect. What each kind of file gives is in `test_extraction.py`."""

import asyncio

import pytest

from mlxd.daemon.api import files
from support.dialects import END, user
from support.documents import SCAN, b64, file_part, lines, pdf

REPORT = pdf(lines(f"Sales rose.{END}"), lines("Costs fell."))
SHOWN = f"[Page 1]\nSales rose.{END}\n[Page 2]\nCosts fell.\n[End of file]\nWhy?"
WHY = {"type": "text", "text": "Why?"}


def tokens(server, model, messages):
    response = server.post("/tokenize", {"model": model.name, "messages": messages})
    assert response.status == 200, response.text
    return response.json()["tokens"]


def test_a_file_is_the_same_as_its_text_typed_in(echo_server, qwen):
    typed = tokens(echo_server, qwen, user(f"[File: a.pdf]\n{SHOWN}"))
    assert tokens(echo_server, qwen, user([file_part(REPORT), WHY])) == typed
    notes = file_part(f"Done.\r\n{END}".encode("utf-16"), "notes")
    assert tokens(echo_server, qwen, user([WHY, notes])) == tokens(
        echo_server, qwen, user(f"Why?\n[File: notes]\nDone.\n{END}\n[End of file]")
    )


def test_tokenize_reads_an_invalid_history_as_a_chat_does(echo_server, qwen):
    messages = [{"role": "critic", "content": "Too long."}, *user("Why?")]
    assert tokens(echo_server, qwen, messages) == tokens(echo_server, qwen, user("Too long.") + user("Why?"))


def test_every_dialect_reads_a_pdf_into_the_same_cached_prefix(echo_server, qwen):
    def post(path, **body):
        return echo_server.post(path, {"model": qwen.name, "stream": False} | body).json()

    script = qwen.message(f"Fine.{END}")
    question, url = {"type": "text", "text": script}, f"data:application/pdf;base64,{b64(REPORT)}"
    first = post("/v1/chat/completions", messages=user([file_part(REPORT, ""), question]))
    count = first["usage"]["prompt_tokens"]
    assert first["choices"][0]["message"]["content"] == "Fine."
    assert count > len(tokens(echo_server, qwen, user(script))) + 20

    document = {"type": "document", "source": {"type": "base64", "data": b64(REPORT)}}
    usage = post("/v1/messages", messages=user([document, question]), max_tokens=9)["usage"]
    assert usage["input_tokens"] + usage["cache_read_input_tokens"] == count
    assert usage["cache_read_input_tokens"] > count / 2
    for part in ({"type": "input_file", "file_data": url}, {"type": "input_image", "image_url": url}):
        assert post("/v1/responses", input=user([part, question]))["usage"]["input_tokens"] == count
    turn = {"role": "user", "content": script, "images": [b64(REPORT)]}
    assert post("/api/chat", messages=[turn])["prompt_eval_count"] == count


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (file_part(pdf(SCAN)), "it is a scan"),
        (file_part(pdf(lines("Secret"), encrypted=True)), "it is encrypted"),
        (file_part(REPORT[:100]), "it is damaged"),
        ({"type": "file", "file": {"filename": "a.pdf", "file_id": "file-1"}}, "it has no data"),
        ({"type": "file", "filename": "a.pdf", "file_url": "http://127.0.0.1/a"}, "mlxd does not fetch"),
    ],
)
def test_an_unreadable_file_is_refused_only_in_the_newest_message(echo_server, qwen, part, cause):
    refused = echo_server.post("/v1/chat/completions", {"model": qwen.name, "messages": user([part])})
    message = refused.json()["error"]["message"]
    assert refused.status == 400 and message.startswith(f"Could not process file 'a.pdf': {cause}")
    later = [{"role": "assistant", "content": "No."}, *user("Hi")]
    note = f"[file 'a.pdf' omitted: {message.partition(': ')[2][:-1]}]"
    assert tokens(echo_server, qwen, user([part]) + later) == tokens(echo_server, qwen, user(note) + later)


def test_a_file_is_extracted_once():
    first, again = (asyncio.run(files._contents(b64(REPORT), vision=False)) for _ in range(2))
    assert again is first and first[1] == "[Page 2]\nCosts fell."


def test_a_files_text_counts_towards_the_limit_on_a_prompt(echo_server, qwen):
    body = {"model": qwen.name, "messages": user([file_part(b"a " * 4_100_000)])}
    assert "8000000 maximum" in echo_server.post("/v1/chat/completions", body).text
