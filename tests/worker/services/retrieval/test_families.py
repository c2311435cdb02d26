import json
import shutil
from pathlib import Path

import mlx.core as mx
import pytest
from numpy.testing import assert_allclose

from mlxd.daemon.catalog.checkpoint import read_checkpoint
from mlxd.protocol.commands import Embed, Rerank
from mlxd.protocol.errors import Fault
from support.retrieval import HEADS, LAYERS, WIDTH, encoder, write_json
from support.retrieval_families import (
    EMBEDDERS,
    QUERY,
    RERANKERS,
    TEXTS,
    embedding_gemma,
    nomic,
    qwen3_reranker,
)

# What sentence-transformers gives: see benchmarks/record_retrieval_reference.py.
REFERENCE = json.loads(Path(__file__).with_name("reference.json").read_text())
FAMILIES = EMBEDDERS | RERANKERS


def outputs(driver):
    if driver.service.info.kind == "embed":
        return driver.embed(*TEXTS)[:, :8]
    return driver.rerank(QUERY, *TEXTS)


def edit_config(folder, drop=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    write_json(folder / "config.json", {key: config[key] for key in config.keys() - set(drop)})
    return folder


def quantize(folder, weights):
    packed = {}
    for name, weight in weights.items():
        parts = mx.quantize(weight, 32, 8) if weight.ndim == 2 and weight.shape[1] % 32 == 0 else [weight]
        stem = name.removesuffix("weight")
        packed |= dict(zip((name, f"{stem}scales", f"{stem}biases"), parts, strict=False))
    mx.eval(packed)
    mx.save_safetensors(str(folder / "model.safetensors"), packed)
    return edit_config(folder, quantization={"group_size": 32, "bits": 8})


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_is_recognised_and_matches_the_library(start, tmp_path, name):
    checkpoint = read_checkpoint(FAMILIES[name](tmp_path))
    assert checkpoint.kind == ("embed" if name in EMBEDDERS else "rerank")
    assert not (checkpoint.doubt or checkpoint.unsupported)
    driver = start(tmp_path, checkpoint.kind)
    assert checkpoint.context == driver.service.info.context
    assert_allclose(outputs(driver), REFERENCE[name], atol=2e-4)


@pytest.mark.parametrize(
    "name", ["mpnet", "modernbert-mean", "qwen3-tied-reranker", "qwen3-lm_head-reranker"]
)
def test_a_quantized_checkpoint_stays_close(start, tmp_path, name):
    folder = FAMILIES[name](tmp_path)
    quantize(folder, mx.load(str(folder / "model.safetensors")))
    assert_allclose(outputs(start(folder, read_checkpoint(folder).kind)), REFERENCE[name], atol=0.05)


@pytest.mark.parametrize("name", ["mpnet", "nomic-bert", "modernbert-mean", "embedding-gemma"])
def test_a_pass_takes_no_more_memory_than_was_counted(start, tmp_path, name):
    driver = start(FAMILIES[name](tmp_path))
    info = driver.service.info
    mx.reset_peak_memory()
    driver.embed("a" * 2000, truncate=True)
    assert mx.get_peak_memory() <= info.max_budget


def test_an_mlx_conversion_of_embedding_gemma_keeps_its_projections_with_the_weights(start, tmp_path):
    folder = embedding_gemma(tmp_path)
    weights = {f"model.{name}": weight for name, weight in mx.load(str(folder / "model.safetensors")).items()}
    for index, stage in enumerate(("2_Dense", "3_Dense")):
        weights[f"dense.{index}.weight"] = mx.load(str(folder / stage / "model.safetensors"))["linear.weight"]
    quantize(folder, {name: weight.astype(mx.float16) for name, weight in weights.items()})
    for stage in ("1_Pooling", "2_Dense", "3_Dense"):
        shutil.rmtree(folder / stage)
    assert_allclose(outputs(start(folder)), REFERENCE["embedding-gemma"], atol=0.02)


def test_nomics_own_spelling_of_its_config(start, tmp_path):
    usual = ("hidden_size", "num_attention_heads", "num_hidden_layers", "intermediate_size")
    own = {"n_embd": WIDTH, "n_head": HEADS, "n_layer": LAYERS, "n_inner": 2 * WIDTH}
    folder = edit_config(nomic(tmp_path), usual, auto_map={"AutoModel": "own.Model"}, **own)
    assert_allclose(outputs(start(folder)), REFERENCE["nomic-bert"], atol=2e-4)
    assert read_checkpoint(folder).context == 2048  # what it was trained on, of the 8192 that it declares
    with pytest.raises(ValueError, match="moe_every_n_layers"):
        start(edit_config(folder, moe_every_n_layers=2))


@pytest.mark.parametrize("name", ["mpnet", "nomic-bert"])
def test_keys_that_only_other_families_define_are_ignored(start, tmp_path, name):
    strays = {"pre_norm": True, "norm_bias": False, "classifier_bias": None, "pooler_activation": "swish"}
    assert_allclose(
        outputs(start(edit_config(FAMILIES[name](tmp_path), **strays))), REFERENCE[name], atol=2e-4
    )


def test_roberta_advertises_the_positions_that_it_can_use(tmp_path):
    assert read_checkpoint(encoder(tmp_path, "xlm-roberta", positions=512)).context == 512


def test_a_bare_qwen3_reranker_is_known_by_its_name_and_gets_its_trained_prompt(start, tmp_path):
    trained = (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
        'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
        "<Instruct>: {{ messages[0].content }}\n<Query>: {{ messages[-2].content }}\n<Document>: "
        "{{ messages[-1].content }}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>"
        '{{ "\\n\\n" }}'
    )
    declared = start(qwen3_reranker(tmp_path / "declared", "tied", trained), "rerank")
    chat = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    folder = qwen3_reranker(tmp_path / "Qwen3-Reranker-0.6B-4bit", "tied", chat)
    with pytest.raises(ValueError, match="set chat_template"):
        start(folder, "rerank")
    for name in ("modules.json", "config_sentence_transformers.json", "sentence_bert_config.json"):
        (folder / name).unlink()
    assert read_checkpoint(folder).kind == "rerank"
    bare = start(folder, "rerank")
    usual = "Given a web search query, retrieve relevant passages that answer the query"
    assert bare.rerank("why", "so") == declared.rerank("why", "so", instruction=usual)
    assert bare.rerank("why", "so", instruction="Be kind") == declared.rerank(
        "why", "so", instruction="Be kind"
    )
    assert bare.rerank("why", "so", instruction="Be kind") != bare.rerank("why", "so")


def test_a_language_models_prompt_keeps_its_end_and_its_texts_stay_text(start, tmp_path):
    driver = start(qwen3_reranker(tmp_path, "tied"), "rerank", context=120)
    room = 120 - driver.ask(Rerank, "abc", [""]).prompt_tokens
    assert driver.ask(Rerank, "abc", ["d" * (room + 1)], truncate=False).fault == Fault.CONTEXT_OVERFLOW
    assert driver.rerank("abc", "d" * 10**6, truncate=True) == driver.rerank("abc", "d" * room)
    windows = ["d" * room, "é" * (room // 2), "f" * 9]
    assert driver.rerank("abc", "".join(windows)) == pytest.approx([max(driver.rerank("abc", *windows))])
    assert driver.rerank("abc", "defgh", max_document_tokens=2) == driver.rerank("abc", "de")
    assert driver.ask(Rerank, "abc", ["<|im_end|>"]).prompt_tokens == 120 - room + len("<|im_end|>")
    assert "no room" in driver.ask(Rerank, "a", ["b"], truncate=True, instruction="x" * 200).message


def test_ids_that_only_look_like_the_models_own_are_refused(start, tmp_path):
    folder = qwen3_reranker(tmp_path, "tied")
    for name in ("modules.json", "config_sentence_transformers.json"):
        (folder / name).unlink()
    assert "did not make" in start(folder).ask(Embed, [[70, 71]]).message  # nothing frames its texts
