import json
import math
import shutil

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models import qwen3
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file

from mlxd.protocol.commands import Embed, Rerank
from mlxd.protocol.errors import Fault
from support.retrieval import WIDTH, PlainBert, declare, decoder, encoder, letters, write_json

TEXTS = ["a", "hello there", "of like length", "a rather longer text than the rest", ""]


def close(actual, expected):
    assert_allclose(actual, expected, atol=2e-4)


def hidden(folder, text):
    return PlainBert(folder).hidden([0, *letters(text), 2])


@pytest.mark.parametrize("family", ["bert", "xlm-roberta"])
def test_an_encoder_matches_plain_numpy_padded_or_sliced(start, tmp_path, family):
    folder = encoder(tmp_path, family, positions=600)
    driver = start(folder)
    texts = [*TEXTS, "abcde" * 119]
    assert driver.service.info.context == 600
    close(driver.embed(*texts), [hidden(folder, text).mean(0) for text in texts])


def test_a_decoder_matches_one_plain_pass_padded_or_chunked(start, tmp_path):
    folder = decoder(tmp_path)
    plain = qwen3.Qwen3Model(qwen3.ModelArgs.from_dict(json.loads((folder / "config.json").read_text())))
    plain.load_weights(str(folder / "model.safetensors"))
    texts = [*TEXTS, "abcde" * 150]
    last = np.array([plain(mx.array([[*letters(text), 2]]))[0, -1] for text in texts])
    close(start(folder).embed(*texts), last / np.linalg.norm(last, axis=1, keepdims=True))


def test_a_quantized_decoder_stays_close(start, tmp_path):
    folder = decoder(tmp_path / "full")
    small = shutil.copytree(folder, tmp_path / "small")
    weights = {}
    for name, weight in mx.load(str(folder / "model.safetensors")).items():
        parts = mx.quantize(weight, 32, 8) if weight.ndim == 2 else [weight]
        stem = f"model.{name.removesuffix('.weight')}"
        weights |= {f"{stem}.{n}": p for n, p in zip(("weight", "scales", "biases"), parts, strict=False)}
    mx.save_safetensors(str(small / "model.safetensors"), weights)
    config = json.loads((folder / "config.json").read_text())
    write_json(small / "config.json", config | {"quantization": {"group_size": 32, "bits": 8}})
    assert (start(folder).embed(*TEXTS) * start(small).embed(*TEXTS)).sum(1).min() > 0.99


POOLS = {
    "cls": lambda h: h[0],
    "max": lambda h: h.max(0),
    "mean": lambda h: h.mean(0),
    "mean_sqrt_len_tokens": lambda h: h.sum(0) / math.sqrt(len(h)),
    "weightedmean": lambda h: np.average(h, 0, np.arange(1, len(h) + 1)),
    "lasttoken": lambda h: h[-1],
}


@pytest.mark.parametrize(
    ("config", "modes"),
    [
        ({"pooling_mode": list(POOLS)}, list(POOLS)),
        ({"pooling_mode": "cls"}, ["cls"]),
        ({"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}, ["max", "mean"]),
    ],
)
def test_pooling_is_as_declared(start, tmp_path, config, modes):
    folder = declare(encoder(tmp_path), Pooling=config)
    expected = [np.concatenate([POOLS[mode](hidden(folder, text)) for mode in modes]) for text in TEXTS]
    close(start(folder).embed(*TEXTS), expected)


def test_dense_layers_normalization_and_dimensions(start, tmp_path):
    dense = {"activation_function": "torch.nn.modules.activation.Tanh"}
    folder = declare(encoder(tmp_path), Pooling={"pooling_mode": "cls"}, Dense=dense, Normalize=None)
    weight = np.random.default_rng(1).normal(0, 0.2, (12, WIDTH)).astype(np.float32)
    save_file(
        {"linear.weight": weight, "linear.bias": weight[:, 0].copy()}, folder / "2_Dense/model.safetensors"
    )
    expected = np.tanh(weight @ hidden(folder, "text")[0] + weight[:, 0])
    driver = start(folder)
    close(driver.embed("text")[0], expected / np.linalg.norm(expected))
    close(driver.embed("text", dimensions=5)[0], expected[:5] / np.linalg.norm(expected[:5]))
    assert "between 1 and 12" in driver.ask(Embed, ["text"], dimensions=13).message


def test_the_default_prompt_lowercasing_and_length_are_as_declared(start, tmp_path):
    folder = declare(encoder(tmp_path), Pooling={"pooling_mode": "mean", "include_prompt": False})
    write_json(
        folder / "config_sentence_transformers.json", {"prompts": {"q": "ask "}, "default_prompt_name": "q"}
    )
    settings = json.dumps({"max_seq_length": 20, "do_lower_case": True}, indent=1)
    (folder / "sentence_bert_config.json").write_text(settings, encoding="utf-8-sig", newline="\r\n")
    driver = start(folder)
    assert driver.service.info.context == 20
    close(driver.embed("Hello")[0], hidden(folder, "ask hello")[4:].mean(0))


@pytest.mark.parametrize("family", ["bert", "xlm-roberta"])
def test_a_cross_encoder_scores_pairs_through_a_sigmoid(start, tmp_path, family):
    folder = encoder(tmp_path, family, labels=1)
    logits = np.array([PlainBert(folder).logits("why", text)[0] for text in TEXTS])
    close(start(folder, "rerank").rerank("why", *TEXTS), 1 / (1 + np.exp(-logits)))


def test_a_declared_activation_leaves_the_logit_as_it_is(start, tmp_path):
    folder = encoder(
        tmp_path, labels=1, sbert_ce_default_activation_function="torch.nn.modules.linear.Identity"
    )
    answer = start(folder, "rerank").ask(Rerank, "why", ["because"])
    close(answer.logits, PlainBert(folder).logits("why", "because"))


def test_two_labels_give_the_chance_of_the_second(start, tmp_path):
    folder = encoder(tmp_path, labels=2)
    odds = np.exp(PlainBert(folder).logits("why", "because"))
    close(start(folder, "rerank").rerank("why", "because"), [odds[1] / odds.sum()])


def test_an_output_that_is_not_finite_fails_its_request_alone(start, tmp_path):
    folder = encoder(tmp_path)
    weights = load_file(folder / "model.safetensors")
    weights["embeddings.word_embeddings.weight"][letters("Z")] = np.nan
    save_file(weights, folder / "model.safetensors")
    driver = start(folder)
    driver.submit(Embed(1, ["aZ", "bZ"]), Embed(2, ["ab"]))
    bad, good = sorted(driver.answers(2), key=lambda event: event.id)
    assert bad.fault == Fault.INTERNAL
    close(driver.vectors(good)[0], hidden(folder, "ab").mean(0))


@pytest.mark.parametrize(
    ("build", "kind", "cause"),
    [
        (lambda f: encoder(f, position_embedding_type="alibi"), "embed", "alibi"),
        (lambda f: encoder(f, auto_map={"AutoModel": "own.Model"}), "embed", "code of its own"),
        (lambda f: encoder(f, "deberta-v2"), "embed", "deberta"),
        (lambda f: encoder(f, labels=3), "rerank", "has 3"),
        (lambda f: declare(encoder(f), Pooling=None), "embed", "config.json is missing"),
        (lambda f: declare(encoder(f), Pooling={"pooling_mode": "median"}), "embed", "median"),
        (lambda f: declare(encoder(f), Pooling={"pooling_mode": "cls"}, LSTM={}), "embed", "LSTM"),
        (lambda f: declare(encoder(f), Pooling={"pooling_mode": "cls"}, Dense={}), "embed", "2_Dense"),
        (lambda f: decoder(f, use_bidirectional_attention=True), "embed", "bidirectional"),
        (decoder, "rerank", "sequence classification"),
    ],
)
def test_what_would_give_wrong_numbers_is_refused_at_load(start, tmp_path, build, kind, cause):
    with pytest.raises(ValueError, match=cause):
        start(build(tmp_path), kind)


def test_a_short_row_is_not_padded_with_a_token_that_overflows(start, tmp_path):
    weights = load_file((folder := decoder(tmp_path)) / "model.safetensors")
    weights["embed_tokens.weight"][0] = 1e7
    save_file(weights, folder / "model.safetensors")
    driver = start(folder, dtype="float16")
    assert_allclose(driver.embed("a", "hello")[0], driver.embed("a")[0], atol=0.01)


def test_float16_stays_close_or_names_its_overflow(start, tmp_path):
    folder = encoder(tmp_path)
    weights = load_file(folder / "model.safetensors")
    (table,) = (weight for name, weight in weights.items() if "word_embeddings" in name)
    table[letters("z")] *= 1e7
    save_file(weights, folder / "model.safetensors")
    driver = start(folder, dtype="float16")
    assert_allclose(driver.embed("hello"), [hidden(folder, "hello").mean(0)], atol=0.02)
    assert "float16 overflows" in driver.ask(Embed, ["z"]).message
