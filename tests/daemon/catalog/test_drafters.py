"""Which of the drafters on disk a model gets."""

import json

import pytest

from mlxd.daemon.catalog.checkpoint import read_checkpoint
from mlxd.daemon.catalog.discovery import find_models
from mlxd.daemon.catalog.drafter_finder import DrafterFinder, base_name

MODEL = {"model_type": "qwen3_5", "text_config": {"hidden_size": 64, "num_hidden_layers": 4}}
MTP = MODEL | {"model_type": "qwen3_5_mtp"}
DFLASH = {"model_type": "qwen3", "architectures": ["DFlashDraftModel"], "num_target_layers": 4}


def write(folder, config, bits=None, size=10):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(
        json.dumps(config | ({"quantization": {"bits": bits}} if bits else {}))
    )
    if size:
        (folder / "model.safetensors").write_bytes(bytes(size))
    return folder


@pytest.mark.parametrize(
    ("name", "base"),
    [
        ("mlx-community/Qwen3.6-35B-A3B-4bit-DWQ", "Qwen3.6-35B-A3B"),
        ("lmstudio-community/gemma-4-E4B-it-MLX-8bit", "gemma-4-E4B-it"),
        ("mlx-community/gpt-oss-20b-MXFP4-Q8", "gpt-oss-20b"),
        ("Qwen/Qwen3-4B-Instruct-2507", "Qwen3-4B-Instruct-2507"),
    ],
)
def test_a_name_without_its_conversion(name, base):
    assert base_name(name) == base


def test_a_model_gets_the_best_of_each_kind_that_bears_its_name(tmp_path):
    cache, own = tmp_path / "hub", tmp_path / "own"

    def pulled(name, *facts, **more):
        return write(cache / f"models--{name.replace('/', '--')}" / "snapshots" / "c0ffee", *facts, **more)

    head = pulled("a/Qwen3.6-27B-MTP-8bit", MTP, 8, size=20)
    second = pulled("a/Qwen3.6-27B-MTP-4bit", MTP, 4)
    pulled("b/Qwen3.6-27B-MTP-8bit", MTP | {"text_config": {"hidden_size": 32}}, 8)  # of another shape
    pulled("c/Qwen3.6-27B-MTP-8bit", MTP, 8, size=0)  # still on its way
    pulled("d/Qwen3.6-27B-MTP-8bit", MODEL, 8)  # a whole model
    pulled("a/Qwen3.5-27B-DFlash", DFLASH)
    pulled("a/Qwen3.6-2-DFlash", DFLASH)
    beside = write(own / "qwen3.6-27b-dflash", DFLASH, size=30)

    def found(folder):
        finder = DrafterFinder(find_models([cache]).values())
        drafters = finder.find(read_checkpoint(folder))
        return [drafter.folder for drafter in drafters.best + drafters.runners_up]

    assert found(write(own / "Qwen3.6-27B-tuned-8bit", MODEL, 8)) == [head, beside, second]
    assert found(pulled("a/Qwen3.6-27B-8bit", MODEL, 8)) == [head, second]
    assert found(write(own / "Qwen3.6-9B", MODEL)) == []


@pytest.mark.parametrize(
    ("model", "drafter", "other"),
    [
        ("gemma-4-12B-it-4bit", "gemma4-12B-it-DFlash", "gemma4-12B-DFlash"),
        ("Llama-3.1-8B-Instruct-4bit", "LLaMA3.1-8B-Instruct-DFlash-UltraChat", "Llama-3-DFlash"),
        ("gemma-4-31b-it-4bit", "gemma-4-31B-it-assistant-bf16", "gemma-4-31B-it-qat-assistant-4bit"),
        (
            "gemma-4-31B-it-qat-4bit",
            "gemma-4-31B-it-qat-q4_0-unquantized-assistant",
            "gemma-4-31B-it-assistant",
        ),
    ],
)
def test_published_names_find_their_models(tmp_path, model, drafter, other):
    write(tmp_path / drafter, DFLASH, size=20)
    write(tmp_path / other, DFLASH, 4)
    (best,) = DrafterFinder([]).find(read_checkpoint(write(tmp_path / model, MODEL, 4))).best
    assert best.folder.name == drafter


def test_a_drafter_of_another_shape_is_only_a_warning(tmp_path):
    write(tmp_path / "GLM-4.5-DFlash", DFLASH | {"num_target_layers": 92})
    found = DrafterFinder([]).find(read_checkpoint(write(tmp_path / "GLM-4.5-Air", MODEL)))
    assert not found.best and "num_hidden_layers is 92" in found.warnings[0]
