"""A worker reads exactly the files that make the model, and all of them in one version."""

import json
import re
import shutil

import mlx.core as mx
import pytest

from mlxd.protocol.checkpoint import INDEX
from mlxd.protocol.commands import Load
from mlxd.protocol.errors import Fault
from mlxd.protocol.generation import Chat, Generation, Image, Message, Sampling
from mlxd.protocol.vision import TOWER_WEIGHT
from mlxd.worker.model import loading
from mlxd.worker.text.images.prompt import image_reader
from support import tiny, vision
from support.adapters import listed, save, train
from support.worker import Worker, raw

PROMPT = [5, 6, 7]
SIDECAR = "optiq/optiq_vision.safetensors"


def tensors(folder):
    weights = mx.load(str(folder / "model.safetensors"))
    mx.eval(weights)
    return weights


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not None}))


def answer(worker, generation):
    outcome = worker.submit(generation)
    while not outcome.ended:
        worker.step()
    return outcome


def question(seed=None):
    images = () if seed is None else (Image(vision.encoded(vision.sample_image(seed)), at=0),)
    chat = Chat((Message("user", "What?", images=images),))
    return Generation(chat, Sampling(temperature=0), max_tokens=2, top_logprobs=0)


def first_logprob(worker, seed):
    first, *_ = answer(worker, question(seed)).logprobs
    return first.logprob


def seen_by(folder, seed=0):
    with Worker(folder) as worker:
        return pytest.approx(first_logprob(worker, seed), abs=1e-4)


@pytest.mark.parametrize("stale_index", [False, True])
def test_only_the_models_own_shards_are_loaded(tiny_model, tmp_path, stale_index):
    original = tiny_model("full")
    folder, weights = shutil.copytree(original, tmp_path / "model"), tensors(original)
    places = {name: f"model-0000{i % 3 + 1}-of-00003.safetensors" for i, name in enumerate(weights)}
    for shard in set(places.values()):
        mx.save_safetensors(str(folder / shard), {k: v for k, v in weights.items() if places[k] == shard})
    (folder / INDEX).write_text(
        json.dumps({"weight_map": places}).replace("of-00003", "of-00009" if stale_index else "of-00003")
    )
    (folder / "model.safetensors").unlink()
    # Strays on both sides of the shards, whichever way a listing is sorted.
    for stray in ("model copy.safetensors", "model_old.safetensors" if stale_index else "model.safetensors"):
        shutil.copy(tiny_model("full", seed=1) / "model.safetensors", folder / stray)
    with Worker(folder) as worker:
        assert [answer(worker, raw(PROMPT, 8)).tokens] == tiny.plain_greedy(original, [PROMPT], 8)


def test_rival_copies_with_unusual_names_are_refused_and_parts_are_loaded(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("full"), tmp_path / "model")
    weights = tensors(folder)
    (folder / "model.safetensors").unlink()
    for part, names in enumerate((list(weights)[:5], list(weights)[5:])):
        mx.save_safetensors(str(folder / f"model_{part}"), {k: weights[k] for k in names}, {"format": "mlx"})
    loading.load(Load(str(folder)))
    shutil.copy(folder / "model_1.safetensors", folder / "model_1 copy.safetensors")
    with pytest.raises(ValueError, match=r"model_1 copy\.safetensors and model_1\.safetensors both hold"):
        loading.load(Load(str(folder)))


def overwrite(file):
    weights = {name: weight * 0.5 for name, weight in tensors(file.parent).items()}
    mx.eval(weights)
    mx.save_safetensors(str(file), weights)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("model.safetensors", overwrite, "was changed"),
        ("model.safetensors", lambda file: file.write_bytes(file.read_bytes()[:9000]), "was changed"),
        ("model.safetensors", lambda file: file.unlink(), "went missing"),
        ("preprocessor_config.json", lambda file: file.unlink(), "went missing"),
    ],
)
def test_a_tower_is_never_read_from_another_version_than_its_model(
    vision_model, tmp_path, name, change, cause
):
    folder = shutil.copytree(vision_model("gemma3"), tmp_path / "model")
    with Worker(folder) as worker:
        text = first_logprob(worker, None)
        change(folder / name)
        failed = answer(worker, question(0)).failed
        assert failed.fault == Fault.UNAVAILABLE and f"{name} {cause}" in failed.message
        assert first_logprob(worker, None) == pytest.approx(text, abs=1e-4)


def test_a_tower_that_is_half_read_fails_and_one_in_memory_goes_on(vision_model, tmp_path):
    folder = shutil.copytree(vision_model("gemma3"), tmp_path / "model")
    expected = seen_by(folder, 1)
    with Worker(folder) as unread, Worker(folder) as in_memory:
        answer(in_memory, question(0))
        queued = unread.submit(question(1))  # its tower is built, and its weights are still on disk
        overwrite(folder / "model.safetensors")
        while not queued.ended:
            unread.step()
        assert queued.failed.fault == Fault.UNAVAILABLE and "was changed" in queued.failed.message
        assert first_logprob(in_memory, 1) == expected != first_logprob(in_memory, 2)


@pytest.mark.parametrize(
    ("kind", "released"),
    [
        ("qwen3.5", {"size": {"shortest_edge": 65536, "longest_edge": 16777216}}),
        ("gemma4", {"max_soft_tokens": 280}),
    ],
)
def test_a_conversion_with_no_image_settings_gets_the_released_ones(vision_model, tmp_path, kind, released):
    folder = shutil.copytree(vision_model(kind), tmp_path / "model")
    file, sizes = folder / "preprocessor_config.json", [(9, 9), (333, 250), (4000, 3000)]
    file.write_text(json.dumps(json.loads(file.read_text()) | released))
    stated = image_reader(folder).processor
    expected = stated.normalization, [stated.resized(size, False) for size in sizes]
    file.unlink()
    assumed = image_reader(folder).processor
    assert (assumed.normalization, [assumed.resized(size, False) for size in sizes]) == expected


def test_a_tower_in_a_sidecar_sees_and_is_part_of_the_caches_identity(vision_model, tmp_path):
    original = vision_model("qwen3.5")
    folder, weights = shutil.copytree(original, tmp_path / "model"), tensors(original)
    tower = {name: weights.pop(name) for name in list(weights) if TOWER_WEIGHT.match(name)}
    (folder / "optiq").mkdir()
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    mx.save_safetensors(str(folder / SIDECAR), tower)
    assert seen_by(folder).expected == seen_by(original)

    before = loading.load(Load(str(folder))).identity
    (folder / "chat_template.jinja").write_text(
        json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    )
    assert loading.load(Load(str(folder))).identity == before
    (folder / SIDECAR).write_bytes((folder / SIDECAR).read_bytes()[:-5000])
    with Worker(folder) as worker:
        assert worker.service.model.identity != before
        failed = answer(worker, question(0)).failed
        assert failed.fault == Fault.UNAVAILABLE and "the vision tower does not load" in failed.message


@pytest.mark.parametrize(("kind", "repeats"), [("qwen3.5", 1), ("qwen3.5-experts", 3), ("qwen3-vl", 1)])
def test_a_fine_tune_with_its_tower_under_the_language_model_sees(vision_model, tmp_path, kind, repeats):
    def renamed(name):
        name = re.sub(r"^model\.language_model\.", "model." + "language_model." * repeats, name)
        return re.sub(r"^model\.visual\.", "model.language_model.visual.", name)

    original = vision_model(kind)
    folder = shutil.copytree(original, tmp_path / "model")
    weights = {renamed(name): weight for name, weight in tensors(original).items()}
    assert any(name.startswith("model.language_model.visual.") for name in weights)
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    assert seen_by(folder).expected == seen_by(original)


def test_a_flat_qwen2_5_vl_config_generates(tmp_path):
    folder = tiny.build("full", tmp_path, model_type="qwen2")
    expected = tiny.plain_greedy(folder, [PROMPT], 8)
    mx.save_safetensors(
        str(folder / "model.safetensors"), tensors(folder) | {"visual.merger.weight": mx.ones(2)}
    )
    rope = {"type": "mrope", "mrope_section": [4, 6, 6]}
    edit_config(folder, model_type="qwen2_5_vl", vision_config={"depth": 1}, rope_scaling=rope)
    with Worker(folder) as worker:
        assert [answer(worker, raw(PROMPT, 8)).tokens] == expected


@pytest.mark.parametrize(
    ("kind", "setting", "context"), [("window", None, 131072), ("full", None, 32768), ("full", 50000, 50000)]
)
def test_the_context_of_a_model_that_declares_none(tiny_model, tmp_path, kind, setting, context):
    folder = shutil.copytree(tiny_model(kind), tmp_path / "model")
    edit_config(folder, max_position_embeddings=None)
    with Worker(folder, context=setting) as worker:
        assert worker.service.info.context == context


def test_an_mlx_vlm_adapter_is_applied_once_its_scale_is_stated(tiny_model, tmp_path):
    folder = tiny_model("full")
    tuned = train(folder, tmp_path / "tuned")
    saved = mx.load(str(tuned / "adapters.safetensors"))
    weights = {name.replace("lora_a", "A").replace("lora_b", "B"): weight for name, weight in saved.items()}
    config = {"rank": 4, "alpha": 2.0, "dropout": 0.0}
    bare = save(tmp_path / "bare", config, weights, "adapters.safetensors")
    stated = save(
        tmp_path / "stated", config | {"lora_parameters": {"scale": 2}}, weights, "adapters.safetensors"
    )
    with Worker(folder, adapters=listed(bare, stated)) as worker:
        assert "saved by mlx-vlm" in answer(worker, raw(PROMPT, 8, adapter=str(bare))).failed.message
        tokens = answer(worker, raw(PROMPT, 8, adapter=str(stated))).tokens
        assert [tokens] == tiny.plain_greedy(folder, [PROMPT], 8, tuned)


@pytest.mark.parametrize(
    ("name", "spoil", "cause"),
    [
        ("config.json", lambda data: b"\xef\xbb\xbf" + data, None),
        ("generation_config.json", lambda data: data.decode().encode("utf-16"), None),
        (INDEX, lambda data: b"[" * 100_000, None),
        ("config.json", lambda data: data.replace(b": 64", b': "64"'), "values in .*config.json"),
        ("generation_config.json", lambda data: b"null", "generation_config.json holds the wrong kind"),
        ("model.safetensors", lambda data: data[: len(data) // 2], "model.safetensors is damaged"),
    ],
)
def test_an_untidy_file_is_read_or_named(tiny_model, tmp_path, name, spoil, cause):
    original = tiny_model("full")
    file = shutil.copytree(original, tmp_path / "model") / name
    file.write_bytes(spoil(file.read_bytes() if file.exists() else b""))
    if cause:
        with pytest.raises(ValueError, match=cause):
            Worker(file.parent)
    else:
        with Worker(file.parent) as worker:
            assert [answer(worker, raw(PROMPT, 4)).tokens] == tiny.plain_greedy(original, [PROMPT], 4)
