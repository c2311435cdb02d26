"""A request gets the files that are on disk when it arrives, and waits for no other model's disk."""

import asyncio
import json
import os
import shutil
import threading

import pytest

from mlxd.daemon.catalog import deadline
from mlxd.daemon.catalog import live as live_module
from mlxd.daemon.catalog.live import LiveConfig
from mlxd.daemon.cli.locate import locate, locate_all
from mlxd.daemon.home import Home
from mlxd.daemon.pool.requests.job import Job
from mlxd.daemon.pool.worker import Worker
from mlxd.protocol.errors import Fault, RequestError
from support import tiny
from support.server import Server

CAUSAL = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "max_position_embeddings": 99}


def model(folder, config=CAUSAL):
    """The catalog reads names and sizes, so the weights need no content."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "model.safetensors"):
        (folder / name).write_text("{}")
    return folder


def swap(file):
    """As `rsync -a` does it: another file, with the same size and times."""
    os.replace(shutil.copy2(file, file.with_name("incoming")), file)


def request(live, name, kind=None):
    asyncio.run(live.check_files(name, kind))
    return live.catalog.find(name, kind)


@pytest.fixture
def start(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGINGFACE_", "XDG_", "OMLX_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(live_module, "_FRESH_SECONDS", 1000)  # so that no full scan helps
    monkeypatch.setattr(live_module, "_RESCAN_PATIENCE_SECONDS", 1000)

    def start(config=""):
        Home(tmp_path).config.write_text(config)
        return LiveConfig(Home(tmp_path), {}, {})

    return start


def test_every_file_that_a_name_stands_on_gives_it_a_new_worker(tmp_path, start):
    for name in ("base", "small", "base-dflash"):
        model(tmp_path / name, CAUSAL | {"architectures": ["DFlashDraftModel"]} if "-" in name else CAUSAL)
    (tmp_path / "tune").mkdir()
    for name in ("tune/adapter_config.json", "tune/adapters.safetensors", "head.safetensors", "chat.jinja"):
        (tmp_path / name).write_text("{}")
    live = start(
        'models.plain.model = "./base"\nmodels.tuned = {model = "plain", adapter = "tune"}\n'
        'models.drafted = {model = "plain", draft_model = "./small"}\n'
        'models.headed = {model = "plain", mtp_path = "head.safetensors", chat_template = "chat.jinja"}'
    )
    for name, file in [
        *(("plain", f"base/{file}") for file in ("model.safetensors", "config.json", "tokenizer.json")),
        ("plain", "base-dflash/model.safetensors"),
        ("tuned", "tune/adapters.safetensors"),
        ("tuned", "tune/adapter_config.json"),
        ("drafted", "small/model.safetensors"),
        ("headed", "head.safetensors"),
    ]:
        before = request(live, name).key
        assert request(live, name).key == before
        swap(tmp_path / file)
        assert request(live, name).key != before, file
        assert live.catalog.models["plain"].key == live.catalog.models["tuned"].key
    (tmp_path / "chat.jinja").write_text("another")
    assert request(live, "headed").load.chat_template == "another"

    before = request(live, "plain")
    adapter = ("adapter_config.json", "adapters.safetensors", "adapter_model.safetensors")
    for name in ("README.md", "results.json", "log.txt", ".DS_Store", "model copy.safetensors", *adapter):
        (tmp_path / "base" / name).write_text("{}")
    assert request(live, "plain") == before
    for name in ("chat_template.jinja", "normalizer.json"):
        before = request(live, "plain")
        (tmp_path / "base" / name).write_text("new")
        assert request(live, "plain").key != before.key


@pytest.mark.parametrize(
    ("name", "replaced", "can_resume"),
    [
        ("plain", "base/model.safetensors", False),
        ("plain", "tune/adapters.safetensors", True),
        ("tuned", "tune/adapters.safetensors", False),
    ],
)
def test_a_reply_is_not_paused_once_its_own_files_are_replaced(tmp_path, start, name, replaced, can_resume):
    model(tmp_path / "base")
    (tmp_path / "tune").mkdir()
    for file in ("adapter_config.json", "adapters.safetensors"):
        (tmp_path / "tune" / file).write_text("{}")
    live = start('models.plain.model = "./base"\nmodels.tuned = {model = "plain", adapter = "tune"}')

    async def scene():
        served = live.catalog.models[name]
        worker = Worker(served, live, None, print)
        worker.submit(Job(served, None, served.load))
        assert worker.can_resume
        swap(tmp_path / replaced)
        await live.check_files("tuned")
        assert worker.can_resume == can_resume

    asyncio.run(scene())


def test_a_name_follows_a_link_and_a_new_revision_at_once(tmp_path, start):
    repository = tmp_path / ".cache/huggingface/hub/models--org--hub"
    old = model(repository / "snapshots/old")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("old")
    (tmp_path / "current").symlink_to(old)
    live = start('models.linked.model = "./current"\nmodels.profile.model = "org/hub"')

    (repository / "refs/main").write_text("new")
    new = model(repository / "snapshots/new")
    (new / "model.safetensors").unlink()
    assert request(live, "org/hub").checkpoint.folder == old
    (new / "model.safetensors").write_text("{}")
    assert [request(live, name).checkpoint.folder for name in ("org/hub", "profile", "linked")] == [
        new,
        new,
        old,
    ]
    (tmp_path / "current").unlink()
    (tmp_path / "current").symlink_to(new)
    assert request(live, "linked").checkpoint.folder == new


def test_a_name_that_was_typed_follows_its_link(tmp_path, start, monkeypatch):
    monkeypatch.setenv("MLXD_HOME", str(tmp_path))
    old, new = model(tmp_path / "old"), model(tmp_path / "new")
    links = [tmp_path / "models" / name for name in ("served", "loaded:latest")]
    (tmp_path / "models").mkdir()
    for link in links:
        link.symlink_to(old)
    Home(tmp_path).config.write_text('model_folders = ["models"]')
    live = LiveConfig(Home(tmp_path), locate_all(("served",)), {})
    asyncio.run(live.offer("loaded:latest", locate("loaded:latest")))
    for link in links:
        link.unlink()
        link.symlink_to(new)
        assert request(live, link.name).checkpoint.folder == new


def test_an_infinite_number_in_a_config_is_that_model_s_fault_alone(tmp_path, start):
    model(tmp_path / "models/fine")
    model(tmp_path / "models/odd", CAUSAL | {"quantization": {"bits": float("inf")}})
    catalog = start('model_folders = ["models"]').catalog
    assert list(catalog.models) == ["fine"] and "infinity" in catalog.unusable["odd"]


def test_a_half_copied_model_is_expected_back_however_it_came_to_be_offered(tmp_path, start):
    found, added = model(tmp_path / "models/found"), model(tmp_path / "added")
    live = start('model_folders = ["models"]')
    asyncio.run(live.offer("added", added))
    (found / "tokenizer.json").unlink()
    (added / "model.safetensors").unlink()
    for _ in range(2):
        asyncio.run(live.rescan())
        assert live.catalog.missing.keys() == {"found", "added"}
    shutil.rmtree(added)
    asyncio.run(live.rescan())
    assert list(live.catalog.entries) == ["found"]


@pytest.mark.parametrize("name", ["found", "named", "unknown"])
def test_a_model_that_is_being_replaced_says_so_and_is_back_at_once(tmp_path, start, name):
    weights = model(tmp_path / "models/found") / "model.safetensors"
    live = start('model_folders = ["models"]\nfallback = "named"\nmodels.named.model = "found"')
    weights.unlink()
    for _ in range(2):
        with pytest.raises(RequestError, match=r"has no model\*.safetensors") as refusal:
            request(live, name)
        assert refusal.value.fault == Fault.UNAVAILABLE
        asyncio.run(live.rescan())
    weights.write_text("{ }")
    assert request(live, name).checkpoint.size == 3


def test_a_model_on_an_unplugged_disk_is_expected_back_and_a_deleted_one_is_not(tmp_path, start):
    model(tmp_path / "disk/kept")
    model(tmp_path / "disk/deleted")
    live = start('model_folders = ["disk"]')
    shutil.rmtree(tmp_path / "disk/deleted")
    asyncio.run(live.rescan())
    (tmp_path / "disk").rename(tmp_path / "away")
    asyncio.run(live.rescan())
    assert list(live.catalog.entries) == ["kept"] and "model_folders" in live.catalog.missing["kept"]
    (tmp_path / "away").rename(tmp_path / "disk")
    assert request(live, "kept").checkpoint.folder == tmp_path / "disk/kept"


def test_a_slow_scan_neither_holds_up_a_replaced_model_nor_brings_the_old_one_back(
    tmp_path, start, monkeypatch
):
    folder, live = model(tmp_path / "a"), start('models.a.model = "./a"')
    old, awake = live.catalog, threading.Event()
    monkeypatch.setattr(live_module, "build_catalog", lambda *_: awake.wait(30) and old)

    async def replace_during_scan():
        scan = asyncio.create_task(live.rescan())
        await asyncio.sleep(0.01)
        swap(folder / "model.safetensors")
        await live.check_files("a")
        new = live.catalog.find("a").key
        assert new != old.find("a").key and not scan.done()
        awake.set()
        await scan
        assert live.catalog.find("a").key == new

    asyncio.run(replace_during_scan())


def test_a_disk_that_does_not_answer_holds_up_only_its_own_model(tmp_path, start, monkeypatch):
    stuck, fine = model(tmp_path / "models/stuck"), model(tmp_path / "models/fine")
    live = start('model_folders = ["models"]')
    (stuck / "config.json").unlink()
    os.mkfifo(stuck / "config.json")
    before = live.catalog.find("fine").key

    async def ask_both():
        threads = threading.active_count()
        waiting = [asyncio.create_task(live.check_files("stuck")) for _ in range(50)]
        await asyncio.sleep(0.05)
        assert threading.active_count() <= threads + 2
        pipe = await asyncio.to_thread((stuck / "config.json").open, "w")  # returns once it has a reader
        swap(fine / "model.safetensors")
        await live.check_files("fine")
        assert live.catalog.find("fine").key != before and not any(task.done() for task in waiting)
        monkeypatch.setattr(deadline, "SECONDS", 0.01)
        with pytest.raises(RequestError, match="the disk that holds stuck does not answer"):
            await live.check_files("stuck")
        pipe.close()  # lets the reader go

    asyncio.run(ask_both())


@pytest.mark.parametrize("fault", ["adapter", "draft_model", "chat_template", "mtp_path", "model"])
def test_a_broken_chat_profile_leaves_the_default_of_other_routes_alone(tmp_path, start, fault):
    model(tmp_path / "models/chat")
    model(tmp_path / "models/embedder", {"model_type": "bert", "architectures": ["BertModel"]})
    model(
        tmp_path / "models/ranker", {"model_type": "bert", "architectures": ["BertForSequenceClassification"]}
    )
    table = "".join(f'{key} = "{value}"\n' for key, value in ({"model": "chat"} | {fault: "./gone"}).items())
    live = start(f'model_folders = ["models"]\n[models.broken]\n{table}')
    assert [request(live, None, kind).name for kind in ("embed", "rerank")] == ["embedder", "ranker"]
    with pytest.raises(RequestError, match="`model` is required"):
        request(live, None, "generate")
    (tmp_path / "models/embedder/model.safetensors").unlink()
    with pytest.raises(RequestError, match="embedder cannot be loaded"):
        request(live, None, "embed")


def test_a_flat_vision_config_is_offered_and_an_undeclared_context_can_be_raised(tmp_path, start):
    flat = {"model_type": "qwen2_5_vl", "architectures": ["Qwen2_5_VLForConditionalGeneration"]}
    model(tmp_path / "models/flat", flat | {"vision_config": {"depth": 32}})
    tables = [
        f'models.{name} = {{model = "flat", context = {size}}}' for name, size in (("a", 99), ("b", 50000))
    ]
    models = start("\n".join(['model_folders = ["models"]', *tables])).catalog.models
    assert (models["flat"].load.kind, models["b"].load.context) == ("generate", 50000)
    assert models["a"].key == models["flat"].key


def test_the_first_request_after_a_change_gets_the_new_weights_in_any_locale(tiny_model, tmp_path):
    first, second = tiny_model("full"), tiny_model("full", seed=1)
    folder = shutil.copytree(first, tmp_path / "modèles/é")
    config = json.loads((folder / "config.json").read_text()) | {"_name_or_path": "modèle"}
    (folder / "config.json").write_bytes(json.dumps(config, ensure_ascii=False).encode())
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}

    def complete():
        bias = dict.fromkeys(range(tiny.FIRST_MARKER, tiny.VOCABULARY), -100)
        body = {"model": "é", "prompt": [5, 6, 7], "max_tokens": 8, "temperature": 0, "logit_bias": bias}
        return server.post("/v1/completions", body).json()["choices"][0]["text"]

    def expected(source):
        (tokens,) = tiny.plain_greedy(source, [[5, 6, 7]], 8)
        return server.post("/detokenize", {"model": "é", "tokens": tokens}).json()["content"]

    with Server(tmp_path, config=f'# café\nmodel_folders = ["{folder.parent}"]', env=ascii_only) as server:
        old, new = expected(first), expected(second)
        assert complete() == old != new
        shutil.copy2(second / "model.safetensors", folder)
        assert complete() == new
