"""Loading and slicing. test_references.py compares the results with transformers'."""

import json
import re
import shutil

import mlx.core as mx
import pytest

from mlxd.protocol.generation import Image
from mlxd.protocol.vision import TOWER_WEIGHT, vision_support
from mlxd.worker.model import device
from mlxd.worker.model.vision.encoder import ImageEncoder
from mlxd.worker.model.vision.towers import tower
from mlxd.worker.text.images.prompt import image_reader
from support.vision import IMAGES, KINDS, encoded, sample_image

TOWERS = ["qwen3-vl", "gemma3", "gemma4-small", "gemma4-unified", "mistral3", "smolvlm"]


def prepare(folder, image=IMAGES[0]):
    reader = image_reader(folder)
    return ImageEncoder(reader), reader.read([Image(encoded(image))])[0]


def features(folder, image=IMAGES[0]):
    encoder, read = prepare(folder, image)
    return encoder.start(read).finish()


def variant(folder, target, change, **processor):
    shutil.copytree(folder, target)
    mx.save_safetensors(str(target / "model.safetensors"), change(mx.load(str(folder / "model.safetensors"))))
    settings = json.loads((target / "preprocessor_config.json").read_text())
    (target / "preprocessor_config.json").write_text(json.dumps(settings | processor))
    return target


def as_mlx_community(weights):
    converted = {}
    for name, weight in weights.items():
        name = re.sub(r"^visual\.", "vision_tower.", name.removeprefix("model."))
        name = re.sub(r"^vision_tower\.(?=transformer|ln_pre|patch_conv)", "vision_tower.vision_model.", name)
        converted[name] = mx.moveaxis(weight, 1, -1) if weight.ndim > 3 else weight
    return converted


@pytest.mark.parametrize("kind", TOWERS)
def test_a_quantized_conversion_gives_what_its_weights_say(vision_model, tmp_path, kind):
    def packed(weights):
        return {
            name: mx.quantize(weight, 32, 4)
            for name, weight in weights.items()
            if name.endswith(".weight") and weight.ndim == 2 and weight.shape[1] % 32 == 0
        }

    def quantized(weights):
        for name, parts in packed(weights := as_mlx_community(weights)).items():
            names = (name.removesuffix("weight") + part for part in ("weight", "scales", "biases"))
            weights |= dict(zip(names, parts, strict=True))
        return weights

    def rounded(weights):
        return weights | {name: mx.dequantize(*parts, 32, 4) for name, parts in packed(weights).items()}

    folder = vision_model(kind)
    result = features(variant(folder, tmp_path / "quantized", quantized))
    assert abs(result - features(variant(folder, tmp_path / "rounded", rounded))).max() < 1e-3
    assert abs(result - features(folder)).max() > 1e-2


@pytest.mark.parametrize("kind", TOWERS)
def test_slices_change_nothing(vision_model, monkeypatch, kind):
    whole = features(vision_model(kind))
    monkeypatch.setattr(tower, "_SLICE_PATCHES", 12)
    encoder, read = prepare(vision_model(kind))
    encoding, calls = encoder.start(read), 1
    while not encoding.advance(0):
        calls += 1
    assert calls > 10 and abs(encoding.features - whole).max() < 1e-4
    assert encoding.features.nbytes == encoder.cost(read.layout).features


@pytest.mark.parametrize(
    ("kind", "processor"),
    [
        *((kind, {}) for kind in TOWERS),
        ("qwen3-vl", {"size": {"shortest_edge": 256, "longest_edge": 2**20}}),
        ("gemma4", {"max_soft_tokens": 280}),
    ],
)
def test_memory_is_known_beforehand(vision_model, tmp_path, kind, processor):
    folder = variant(vision_model(kind), tmp_path / "model", dict, **processor)
    before = mx.get_active_memory()
    encoder, read = prepare(folder, sample_image(1, 200, 128))
    counted = sum(cost := encoder.cost(read.layout))
    assert mx.get_active_memory() - before < cost.tower / 4  # nothing is read until it is used
    mx.reset_peak_memory()
    encoder.start(read).finish()
    assert counted / 8 < mx.get_peak_memory() - before <= counted


@pytest.mark.parametrize("kind", TOWERS)
def test_half_precision_is_kept_as_on_a_mac(vision_model, tmp_path, monkeypatch, kind):
    expected = features(vision_model(kind))
    monkeypatch.setattr(device, "use_fastest_dtype", lambda module, asked: None)

    def halved(weights):
        return {name: weight.astype(mx.bfloat16) for name, weight in weights.items()}

    result = features(variant(vision_model(kind), tmp_path / "model", halved))
    assert result.dtype == mx.bfloat16
    assert mx.linalg.norm(result - expected) < 0.05 * mx.linalg.norm(expected)


def test_a_checkpoint_that_cannot_see_says_why(vision_model, tmp_path):
    folder, config = vision_model("gemma3"), KINDS["gemma3"].config
    assert vision_support(folder, config) == ("gemma3", "")
    assert vision_support(folder, {"model_type": "llama"}) == (None, "")
    assert (
        "no vision tower for gemma3n" in vision_support(folder, config | {"model_type": "gemma3n"}).obstacle
    )

    def text_only(weights):
        return {name: weight for name, weight in weights.items() if not TOWER_WEIGHT.match(name)}

    assert "left out" in vision_support(variant(folder, tmp_path / "text", text_only), config).obstacle
    bare = variant(folder, tmp_path / "bare", dict)
    (bare / "preprocessor_config.json").unlink()
    assert "preprocessor_config.json" in vision_support(bare, config).obstacle
