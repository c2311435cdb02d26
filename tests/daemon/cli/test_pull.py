"""A pull fetches one model, strands nothing, and repairs what is damaged."""

import errno
import json
import os
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest
from huggingface_hub import constants

from mlxd.daemon.catalog.discovery import current_revision, hugging_face_cache
from mlxd.daemon.catalog.variants import variants_among
from mlxd.daemon.cli.local import Local
from mlxd.daemon.cli.locate import locate
from mlxd.daemon.cli.show import guess_drafters
from mlxd.daemon.library import LibraryError, NotFound
from mlxd.daemon.library.hub import search
from mlxd.daemon.library.names import hub_name
from mlxd.daemon.library.pull import pull
from mlxd.daemon.library.pull_drafter import pull_drafter
from mlxd.daemon.library.stored import downloaded, sweep_partial_files, was_altered
from mlxd.protocol.checkpoint import INDEX
from support.server import MLXD, wait_until

BUDGET = 10**10


def pull_here(name):
    return pull(name, BUDGET, False, print)


def fetched_weights(hub):
    fetched, hub.fetched = hub.fetched, []
    return [path.split("/", 5)[5] for path in fetched if path.endswith(".safetensors")]


def partial_files():
    return list(hugging_face_cache().glob("*/blobs/*.incomplete"))


def test_only_the_root_is_fetched_and_counted(hub_in_process):
    hub = hub_in_process
    hub.repositories["mlx/both"] = hub.repositories["maker/both"] | {"tokenizer.jsonl": b"[]"}
    pulled = pull_here("mlx/both")
    folder = pulled.checkpoint.folder
    assert (pulled.name, pulled.notes, fetched_weights(hub)) == ("mlx/both", [], ["model.safetensors"])
    assert (folder / "tokenizer.jsonl").exists() and not list(folder.glob("*/"))
    assert [found.size for found in search(["both"], BUDGET, 5)] == [pulled.checkpoint.size]


def test_a_stray_file_is_not_fetched_and_a_tower_is(hub_in_process):
    files = hub_in_process.repositories["maker/echo"]
    shard, tower = "model-00001-of-00001.safetensors", "optiq/optiq_vision.safetensors"
    files |= dict.fromkeys((shard, tower), files["model.safetensors"])
    files["model.safetensors.index.json"] = json.dumps({"weight_map": {"a": shard}}).encode()
    folder = pull_here("maker/echo").checkpoint.folder
    assert {str(path.relative_to(folder)) for path in folder.rglob("*.safetensors")} == {shard, tower}


def test_variants_are_pulled_listed_and_removed_one_by_one(hub_in_process, mlxd):
    hub, name = hub_in_process, "maker/variants"
    eight = pull_here(hub_name(f"https://huggingface.co/{name}/tree/main/8bit")).checkpoint.folder
    assert fetched_weights(hub) == ["8bit/model.safetensors"]
    assert (pull_here(name).name, fetched_weights(hub)) == (f"{name}/8bit", [])
    four = pull_here(f"{name}/4bit").checkpoint.folder
    with pytest.raises(NotFound, match=r"no variant '5bit'\. It has 4bit, 8bit, bf16, 2-bit"):
        pull_here(f"{name}/5bit")
    assert [locate(name + ending) for ending in ("", "/4bit", "/8bit")] == [four, four, eight]
    listed = {model["name"] for model in json.loads(mlxd("list", "--json").stdout)}
    assert listed == {name, f"{name}/4bit", f"{name}/8bit"}

    hub.commit = "1" * 40
    newer = pull_here(f"{name}/4bit").checkpoint.folder
    assert (current_revision(four), current_revision(eight)) == (newer, eight) != (four, eight)
    blob = (four / "model.safetensors").resolve()
    mlxd("rm", "-y", f"{name}/4bit")
    assert (Local().catalog.models.keys(), blob.exists()) == ({name, f"{name}/8bit"}, False)
    assert all(file.exists() for file in eight.iterdir())
    mlxd("rm", "-y", f"{name}/4bit", status=1)
    mlxd("rm", "-y", f"{name}/8bit")
    assert downloaded() == {}


def test_a_name_follows_its_model_from_the_root_into_a_variant(hub_in_process):
    hub, name = hub_in_process, "maker/both"
    root = pull_here(name).checkpoint.folder
    hub.commit = "1" * 40
    pull_here(f"{name}/4bit")
    assert locate(name) == root  # the root still has a model, whose new revision was not asked for

    hub.commit, hub.repositories[name] = "2" * 40, hub.repositories["maker/variants"]
    moved = pull_here(name).checkpoint.folder
    assert locate(name) == current_revision(root) == moved != root
    hub.commit = "3" * 40
    assert pull_here(f"{name}/4bit").checkpoint.folder == locate(name)
    hub.commit, hub.repositories[name] = "4" * 40, hub.repositories["maker/echo"]
    assert pull_here(name).checkpoint.folder == locate(name)


def test_run_answers_from_a_variant(hub, mlxd, scripter):
    assert mlxd("run", "maker/both/8bit", scripter().message("Paris<|im_end|>")).stdout == "Paris\n"
    assert fetched_weights(hub) == ["8bit/model.safetensors"]


@pytest.mark.parametrize(
    "ranked", [["4bit", "mxfp4", "6-bit", "8bit", "bf16", "3bit", "2bit"], ["mlx-q6", "fp16", "other"]]
)
def test_the_smallest_variant_of_four_bits_or_more_is_preferred(ranked):
    paths = {f"{folder}/{file}" for folder in ranked for file in ("config.json", "tokenizer.json")}
    assert variants_among(paths | {"1_Pooling/config.json", "onnx/tokenizer.json"}) == ranked


@pytest.mark.parametrize("root_config", [False, True])
def test_lm_studios_copy_of_variants_is_offered(environment, echo_folders, root_config):
    copy = Path.home() / ".lmstudio/models/maker/model"
    for variant in ("4bit", "8bit", "bf16"):
        shutil.copytree(echo_folders["qwen3"], copy / variant)
    (copy / "4bit/model.safetensors").unlink()
    if root_config:
        shutil.copy(copy / "8bit/config.json", copy)
    folders = {name: model.checkpoint.folder.name for name, model in Local().catalog.models.items()}
    assert folders == {"maker/model": "8bit", "maker/model/8bit": "8bit", "maker/model/bf16": "bf16"}


@pytest.mark.parametrize("path", ["model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize(
    "damage", ["flipped", "cut", "no blob", "replaced", "linked elsewhere", "flipped, then a new revision"]
)
def test_a_damaged_file_is_repaired_and_the_old_one_is_kept(hub_in_process, tmp_path, path, damage):
    hub = hub_in_process
    file, published = pull_here("maker/echo").checkpoint.folder / path, hub.repositories["maker/echo"][path]
    changed = published[:-1] + (b"" if damage == "cut" else bytes([published[-1] ^ 1]))
    if damage == "no blob":
        file.resolve().unlink()
    else:
        if damage in ("replaced", "linked elsewhere"):
            file.unlink()
        if damage == "linked elsewhere":
            file.symlink_to(tmp_path / "mine")
        file.write_bytes(changed)
    if "revision" in damage:
        hub.commit = "1" * 40
    hub.fetched = []
    pulled = pull_here("maker/echo")
    assert (pulled.checkpoint.folder / path).read_bytes() == published
    assert (path in "".join(pulled.notes)) == (damage != "no blob")
    kept = [each.read_bytes() for each in hugging_face_cache().rglob("*.bak") if str(each) in pulled.notes[0]]
    assert kept == [changed] * (damage != "no blob")
    assert [each.rpartition("/")[2] for each in hub.fetched if "/resolve/" in each][-1:] == [path]
    assert not was_altered(pulled.checkpoint.folder)
    hub.fetched = []
    assert (pull_here("maker/echo").notes, [each for each in hub.fetched if "/resolve/" in each]) == ([], [])


@pytest.mark.parametrize("has_hard_links", [True, False])
@pytest.mark.parametrize("edit", ["in place", "replaced", "linked elsewhere"])
def test_a_repair_that_fails_leaves_the_model_as_it_was(
    hub_in_process, tmp_path, monkeypatch, edit, has_hard_links
):
    def refuse(*_, **__):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    hub, path = hub_in_process, "tokenizer_config.json"
    file = pull_here("maker/echo").checkpoint.folder / path
    if edit != "in place":
        file.unlink()
    if edit == "linked elsewhere":
        file.symlink_to(tmp_path / "mine")
    file.write_text("{}")
    if not has_hard_links:
        monkeypatch.setattr(os, "link", refuse)
    hub.broken = {path}
    with pytest.raises(LibraryError, match="Bad request"):
        pull_here("maker/echo")
    assert file.read_text() == "{}"
    hub.broken = set()
    (note,) = pull_here("maker/echo").notes
    (kept,) = file.parent.glob("*.bak")
    assert str(kept) in note and not partial_files()
    assert (kept.read_text(), file.read_bytes()) == ("{}", hub.repositories["maker/echo"][path])


def test_a_drafter_is_repaired_with_its_model(hub_in_process):
    name, repositories = "mlx/Qwen3-8B-4bit", hub_in_process.repositories
    config = json.loads(repositories[name]["config.json"]) | {"architectures": ["DFlashDraftModel"]}
    published = {"config.json": json.dumps(config).encode(), "model.safetensors": b"1"}
    repositories["z-lab/Qwen3-8B-DFlash"] = published
    model = pull_here(name).checkpoint
    assert "Repaired" not in pull_drafter(name, model, BUDGET, print)
    for path, data in published.items():
        (file,) = downloaded()["z-lab/Qwen3-8B-DFlash"].glob(f"snapshots/*/{path}")
        file.write_bytes(b"2")
        assert f"Repaired {path}" in pull_drafter(name, model, BUDGET, print)
        assert file.read_bytes() == data


@pytest.mark.parametrize("killed", ["command", "download", "both"])
def test_a_killed_pull_strands_nothing(hub_in_process, mlxd, killed):
    hub = hub_in_process
    hub.flowing.clear()
    with subprocess.Popen([*MLXD, "pull", "maker/echo"], stderr=subprocess.DEVNULL) as command:
        assert hub.asked.wait(60)
        (download,) = psutil.Process(command.pid).children()
        sweep_partial_files()
        assert len(partial_files()) == 1  # that of a running download stays
        if killed == "both":
            download.suspend()
        if killed != "download":
            command.kill()
        if killed != "command":
            download.kill()
    if killed == "both":
        assert partial_files()
        listing = mlxd("list")
        assert "unfinished" in listing.output and "GGUF" not in listing.output
        hub.flowing.set()
        mlxd("pull", "maker/echo")
    wait_until(lambda: not partial_files())


def test_a_partial_file_does_not_count_as_progress(hub_in_process):
    blobs = hugging_face_cache() / "models--mlx--Qwen3-8B-huge/blobs"
    blobs.mkdir(parents=True)
    with (blobs / "a.incomplete").open("wb") as sparse:
        sparse.truncate(10**13)
    with pytest.raises(LibraryError, match="is free"):
        pull("mlx/Qwen3-8B-huge", BUDGET, True, print)


@pytest.mark.parametrize("request_path", ["/api/models", "/tree/", "/resolve/"])
def test_a_hub_that_hangs_is_given_up(hub_in_process, monkeypatch, request_path):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
    hub_in_process.hanging = request_path
    hub_in_process.flowing.clear()
    with pytest.raises(LibraryError, match="timed out"):
        pull_here("maker/echo")


@pytest.mark.parametrize(
    ("name", "drafter"),
    [
        ("mlx/Qwen3-Coder-30B-A3B-Instruct-4bit", "z-lab/Qwen3-Coder-30B-A3B-DFlash"),
        ("mlx/Llama-3.1-8B-Instruct-4bit", "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat"),
        ("mlx/Meta-Llama-3.1-8B-Instruct-8bit", "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat"),
        ("mlx/gemma-4-12B-it-MLX/4bit", "z-lab/gemma4-12B-it-DFlash"),
        ("mlx/Qwen3.8-27B-4bit", "incoai/Qwen3.8-27B-DFlash2"),
    ],
)
def test_a_drafter_is_found_under_its_publishers_spelling(hub_in_process, name, drafter):
    repositories = hub_in_process.repositories
    repositories[name.removesuffix("/4bit")] = repositories["maker/both"]
    head = "DFlash2DraftModel" if drafter.endswith("2") else "DFlashDraftModel"
    config = json.loads(repositories["maker/both"]["config.json"]) | {"architectures": [head]}
    repositories[drafter] = {"config.json": json.dumps(config).encode(), "model.safetensors": b"1"}
    assert drafter in pull_drafter(name, pull_here(name).checkpoint, BUDGET, print)
    assert guess_drafters(Local().catalog.models[name].load) == ["ngram", "dflash"]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"model.safetensors": b"1"}, "has no config.json"),
        ({"adapters.safetensors": b"1"}, "adapters.safetensors is not named or placed as"),
        (
            {"w/a.safetensors": b"1", INDEX: b'{"weight_map": {"a": "w/a.safetensors"}}'},
            "w/a.safetensors is not",
        ),
        ({"model.safetensors": b"1", "modules.json": b"[{}]"}, "a module has no path"),
    ],
)
def test_a_repository_that_holds_no_model_says_why_before_its_weights_are_fetched(
    hub_in_process, files, cause
):
    hub_in_process.repositories["maker/odd"] = files
    with pytest.raises(LibraryError, match=cause):
        pull_here("maker/odd")
    assert not downloaded()
