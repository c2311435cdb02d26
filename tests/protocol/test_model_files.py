"""Which of a folder's files make the model."""

import random

import pytest

from mlxd.protocol.checkpoint import INDEX, IncompleteCheckpoint, select_files

SINGLE = "model.safetensors"


def series(total, prefix="model"):
    return [f"{prefix}-{number:05}-of-{total:05}.safetensors" for number in range(1, total + 1)]


def select(names, indexed=None, modules=None):
    files = {INDEX: indexed and {"weight_map": dict(enumerate(indexed))}, "modules.json": modules}
    return select_files([*names, *(name for name in files if files[name])], files.__getitem__)


@pytest.mark.parametrize(
    ("names", "indexed", "shards"),
    [
        ([*series(3), SINGLE], series(3), series(3)),
        ([*series(3), SINGLE], [SINGLE], [SINGLE]),
        ([*series(3), *series(2)], series(2), series(2)),
        (series(2), series(5), series(2)),
        ([SINGLE], series(5), [SINGLE]),
        (series(2), [*series(2), "mtp.safetensors", "model-dropped.safetensors"], series(2)),
        ([SINGLE, "model copy.safetensors", "model.fp16.safetensors", "._model.safetensors"], None, [SINGLE]),
        ([*series(2), series(5)[3], "consolidated.safetensors"], None, series(2)),
        (series(2, SINGLE), None, series(2, SINGLE)),
        (series(2, "weights"), series(2, "weights"), series(2, "weights")),
        (["model-a.safetensors", "model-b.safetensors"], None, None),
    ],
)
def test_only_one_set_of_shards_is_the_model(names, indexed, shards):
    assert list(select(names, indexed).shards) == (shards or names)


@pytest.mark.parametrize(
    ("names", "indexed", "cause"),
    [
        ([*series(3)[:2], SINGLE], series(3), "2 of its 3 weight files"),
        (series(3)[1:], None, "2 of its 3 weight files"),
        ([], series(3), "unfinished"),
        (series(2), ["model-00000-of-00002.safetensors", *series(2)], "2 of its 3 weight files"),
        (["config.json", "tokenizer.model"], None, "unfinished"),
        ([*series(2), SINGLE], None, "several sets of weights"),
        ([*series(2), SINGLE], series(5), "several sets of weights"),
        (["pytorch_model.bin", "4bit/model.safetensors"], None, "PyTorch weights cannot be served"),
    ],
)
def test_files_that_are_not_one_model_are_refused_with_the_cause(names, indexed, cause):
    with pytest.raises(IncompleteCheckpoint, match=cause):
        select(names, indexed)


def test_no_stray_file_changes_an_indexed_model():
    strays = [SINGLE, *series(2), *series(4), "model (1).safetensors", "8bit/model.safetensors", "a/b.json"]
    for seed in range(200):
        rng = random.Random(seed)
        names = series(3) + rng.sample(strays, rng.randint(1, len(strays)))
        rng.shuffle(names)
        assert select(names, series(3)) == select(series(3), series(3))


def test_sidecars_and_an_embedders_stages_are_told_from_shards():
    sidecars = ["optiq/mtp.safetensors", "optiq/optiq_vision.safetensors"]
    files = select([SINGLE, *sidecars, "onnx/config.json"], [SINGLE, *sidecars])
    assert [files.shards, files.head, files.tower] == [(name,) for name in (SINGLE, *sidecars)]
    assert files.metadata == (INDEX,)

    names = ["0_Transformer/model.safetensors", "2_Dense/model.safetensors", "1_Pooling/config.json"]
    files = select(names, modules=[{"path": path} for path in ("0_Transformer", "1_Pooling", "2_Dense")])
    assert (files.shards, files.modules) == ((names[0],), (names[1],))
    assert files.metadata == ("1_Pooling/config.json", "modules.json")


def test_only_files_that_a_load_reads_are_part_of_the_version():
    read = ["config.json", "generation_config.json", "config_sentence_transformers.json", "tokenizer.jsonl"]
    read += ["special_tokens_map.json", "added_tokens.json", "vocab.txt", "merges.txt", "qwen.tiktoken"]
    read += [
        "chat_template.json",
        "chat_template.jinja",
        "spiece.model",
        "tekken.json",
        "modeling.py",
        SINGLE,
    ]
    logs = ["tokens_per_second.txt", "config copy.json", "configs_tried.jsonl", "._config.json"]
    assert {*select(read + logs).loaded} == {*read}
