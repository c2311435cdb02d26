import random
import textwrap

import mlx.core as mx
import numpy as np
import pytest
from numpy.testing import assert_allclose

from mlxd.protocol.commands import Cancel, Detokenize, Embed, Generate, Rerank, SetBudget, Tokenize
from mlxd.protocol.errors import Fault
from mlxd.protocol.events import Embedded
from mlxd.protocol.generation import Chat, Generation, RawText
from support.retrieval import declare, decoder, encoder, letters, write_json
from support.worker import IN_FLIGHT

BUILDERS = [lambda folder: encoder(folder, positions=2048), decoder]


def test_input_over_the_length_is_refused_or_cut_as_asked(start, tmp_path):
    driver = start(encoder(tmp_path), context=10)
    refusal = driver.ask(Embed, ["abcdefgh", "abcdefghi"], truncate=False)
    assert refusal.fault == Fault.CONTEXT_OVERFLOW
    assert "input 1 is too long: 11 tokens" in refusal.message
    too_long = ["abcdefghi", "abcdefgh" * 10**6, " " * 10**4 + "abcdefgh" * 9, [0, *letters("abcdefghi"), 2]]
    assert_allclose(driver.embed(*too_long, truncate=True), driver.embed(*["abcdefgh"] * 4), atol=1e-5)
    assert "over 20 tokens" in driver.ask(Embed, too_long[1:2], truncate=False).message


def test_a_pair_is_cut_at_its_longer_text(start, tmp_path):
    driver = start(encoder(tmp_path, labels=1), "rerank", context=11)
    assert (
        "document 1, with the query, is too long: 12"
        in driver.ask(Rerank, "abc", ["d", "defghi"], truncate=False).message
    )
    assert driver.rerank("abc", "defghijk", truncate=True) == driver.rerank("abc", "defgh")
    assert driver.rerank("abcdefghi", "xy", truncate=True) == driver.rerank("abcdef", "xy")


@pytest.mark.parametrize("normalizes", [False, True])
def test_a_long_text_is_the_average_of_its_windows_by_length(start, tmp_path, normalizes):
    modules = {"Pooling": {"pooling_mode_mean_tokens": True}} | ({"Normalize": None} if normalizes else {})
    folder = declare(encoder(tmp_path), **modules)
    prompts = {"prompts": {"query": "Q "}, "default_prompt_name": "query"}
    write_json(folder / "config_sentence_transformers.json", prompts)
    driver, rng = start(folder, context=11), random.Random(0)
    for length in (8, 9, 16, 21, 1100):
        text = "".join(rng.choices("abcdefgh", k=length))
        windows = textwrap.wrap(text, 8)  # after the two special tokens and the prompt
        expected = np.average(driver.embed(*windows), 0, list(map(len, windows)))
        expected /= np.linalg.norm(expected) if normalizes else 1
        assert_allclose(driver.embed("a", text, "b")[1], expected, atol=1e-5)
    assert driver.ask(Embed, ["a" * 17]).prompt_tokens == 17 + 3 * 3


def test_long_ids_are_read_as_their_text_is(start, tmp_path):
    driver = start(encoder(tmp_path), context=10)
    assert_allclose(*driver.embed("abcdefghijk", [0, *letters("abcdefghijk"), 2]), atol=1e-5)


def test_a_documents_score_is_its_best_windows(start, tmp_path):
    driver = start(encoder(tmp_path, labels=1), "rerank", context=11)
    windows = ["defgh", "ijklm", "nopqr", "st"]
    for ordered in (windows, [*windows[2::-1], "st"]):
        best = max(driver.rerank("abc", *windows))
        assert driver.rerank("abc", "x", "".join(ordered))[1] == pytest.approx(best, abs=1e-5)
    best = max(score for query in ("abcd", "efgh", "i") for score in driver.rerank(query, "wxyz", "uv"))
    assert driver.rerank("abcdefghi", "wxyzuv") == pytest.approx([best], abs=1e-5)


def test_the_windows_of_a_request_are_limited(start, tmp_path):
    driver = start(encoder(tmp_path, labels=1, positions=512), "rerank")
    refusal = driver.ask(Rerank, "a" * 20_000, ["b" * 20_000])
    assert refusal.fault == Fault.CONTEXT_OVERFLOW and "over 1048576 tokens" in refusal.message


def test_a_huge_text_is_refused_by_its_characters_unless_it_is_cut(start, tmp_path):
    driver, huge = start(encoder(tmp_path, labels=1), "rerank"), "a" * 4_100_000
    assert "4000000 characters" in driver.ask(Rerank, "a", [huge]).message
    for cut in ({"truncate": True}, {"max_document_tokens": 4}):
        assert len(driver.ask(Rerank, "a", [huge], **cut).logits) == 1


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (Embed(1, [[0, 9999, 2]]), "check_embedding_ctx_length=False"),
        (Embed(1, [[0, -1, 2]]), "tokenizer did not make"),
        (Embed(1, [letters("abc")]), "tokenizer did not make"),
        (Embed(1, ["a", []]), "input 1 is empty"),
        (Embed(1, ["a"], dimensions=0), "dimensions"),
        (Rerank(1, "a", ["b"]), "can only embed"),
        (Generate(1, Generation(RawText("a"))), "can only embed"),
        (Tokenize(1, Chat(())), "no chat template"),
        (Detokenize(1, [2**40]), "vocabulary"),
    ],
)
def test_bad_input_names_its_cause_and_harms_no_other_request(start, tmp_path, command, cause):
    driver = start(encoder(tmp_path))
    driver.submit(command, Embed(2, ["fine"]))
    bad, good = sorted(driver.answers(2), key=lambda event: event.id)
    assert (bad.fault, cause in bad.message) == (Fault.INVALID_REQUEST, True)
    assert good.prompt_tokens == 6


def test_tokenize_detokenize_and_no_inputs(start, tmp_path):
    driver = start(encoder(tmp_path))
    for prompt, tokens in (
        (RawText("abcdef"), [0, *letters("abcdef"), 2]),
        (RawText("ab", False), letters("ab")),
    ):
        assert memoryview(driver.ask(Tokenize, prompt).tokens).cast("i").tolist() == tokens
    assert driver.ask(Detokenize, letters("a")).text == "a"
    assert driver.ask(Embed, []).vectors == []


@pytest.mark.parametrize("build", BUILDERS)
@pytest.mark.parametrize("big", [["abcdefghij" * 3] * 500, ["abcdefghij" * 200]], ids=["many", "long"])
def test_a_small_request_is_answered_in_the_next_step(start, tmp_path, build, big):
    driver = start(build(tmp_path))
    driver.submit(Embed(1, big))
    driver.service.step()
    driver.submit(Embed(2, ["a", "some more text"]))
    driver.service.step()
    assert [event.id for event in driver.service.events] == [2]


@pytest.mark.parametrize("text", ["a", "a" * 300_000], ids=["short", "bulk"])
def test_requests_take_turns_to_be_tokenized(start, tmp_path, monkeypatch, text):
    monkeypatch.setattr("mlxd.worker.services.retrieval.job._TURN_SECONDS", 0)
    driver = start(encoder(tmp_path), context=10)
    for id in range(4):
        driver.service.handle(Embed(id, [text] * 1000, truncate=True))
    driver.service.handle(Embed(4, [text], truncate=True))
    while not driver.service.stats().running:
        driver.link.receive(0.01)
    assert driver.service.stats().waiting == 4
    assert driver.answers(1)[0].id == 4


@pytest.mark.parametrize("steps", [None, 0, 1])
def test_a_cancelled_request_stops_and_gets_no_answer(start, tmp_path, steps):
    driver = start(decoder(tmp_path))
    driver.service.handle(Embed(1, ["abcdefghij" * 200] * 3))
    if steps is not None:
        driver.submit()
        assert all(driver.service.step() for _ in range(steps))
    driver.service.handle(Cancel(1))
    assert not driver.service.step()
    stats = driver.service.stats()
    assert (stats.running, stats.waiting, stats.live_bytes) == (0, 0, 0)
    assert isinstance(driver.ask(Embed, ["a"]), Embedded)


@pytest.mark.parametrize("build", BUILDERS)
def test_a_small_budget_shortens_the_context_and_bounds_the_peak(start, tmp_path, build):
    driver = start(build(tmp_path))
    texts = ["abc" * size for size in range(1, 60)]
    expected = driver.embed(*texts)
    budget = driver.service.info.weight_bytes + 16_000_000
    driver.submit(SetBudget(budget, budget), Embed(1, ["a" * 2000]))
    assert driver.answers(1)[0].fault == Fault.CONTEXT_OVERFLOW
    context = driver.service.stats().context
    assert 256 < context < 2000
    mx.reset_peak_memory()
    driver.submit(Embed(2, ["a" * 2000] * 2, truncate=True), *(Embed(id, texts) for id in (3, 4)))
    long, *short = sorted(driver.answers(3), key=lambda event: event.id)
    assert mx.get_peak_memory() <= budget + IN_FLIGHT
    assert long.prompt_tokens == 2 * context
    for answer in short:
        assert_allclose(driver.vectors(answer), expected, atol=1e-4)


@pytest.mark.parametrize("build", BUILDERS)
def test_a_row_over_the_budget_waits_for_what_the_stats_ask(start, tmp_path, build):
    driver = start(build(tmp_path))
    service, text = driver.service, "a" * 1000
    expected, ceiling = driver.embed(text), service.info.max_budget
    driver.submit(Embed(1, [text]))
    service.step()
    service.handle(SetBudget(service.info.min_budget, ceiling))
    assert not service.step()
    stats = service.stats()
    assert (stats.live_bytes, stats.context) == (0, service.info.context)
    assert stats.memory_budget < stats.memory_needed <= ceiling
    service.handle(SetBudget(stats.memory_needed, ceiling))
    assert_allclose(driver.vectors(driver.answers(1)[0]), expected, atol=1e-4)


def test_a_budget_that_the_weights_fill_is_refused(start, tmp_path):
    with pytest.raises(ValueError, match="no room"):
        start(encoder(tmp_path), memory_budget=100_000)
