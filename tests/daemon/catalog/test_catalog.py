import json
import os
from itertools import permutations

import pytest

from mlxd.daemon.catalog.builder import build_catalog
from mlxd.daemon.catalog.catalog import CommandLine
from mlxd.daemon.config.file import ConfigError, read_config
from mlxd.daemon.home import Home
from mlxd.daemon.library.names import is_offered, names_like
from mlxd.protocol.commands import DiskCache, Load
from mlxd.protocol.errors import Fault, RequestError

CAUSAL = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "max_position_embeddings": 99}


def model(folder, config=CAUSAL, weights=("model.safetensors",), modules=False):
    """The catalog reads names and sizes, so the weights need no content."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", *weights):
        (folder / name).write_text("{}")
    if modules:
        (folder / "modules.json").write_text('[{"path": ""}]')
    return folder


@pytest.fixture
def catalog(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGINGFACE_", "XDG_", "OMLX_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))

    def build(text="", command_line=None):
        home = Home(tmp_path)
        home.config.write_text(text)
        return build_catalog(read_config(home), home, command_line)

    return build


def test_usable_models_are_found_where_other_programs_keep_them(tmp_path, catalog):
    repository = tmp_path / ".cache/huggingface/hub/models--org--from-hub"
    model(repository / "snapshots/old")
    current = model(repository / "snapshots/new")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("new")
    model(tmp_path / ".lmstudio/models/publisher/studio")
    model(tmp_path / "moved/models/publisher/pointed")
    (tmp_path / ".lmstudio-home-pointer").write_text(f"{tmp_path}/moved\n")
    model(tmp_path / ".omlx/models/omlx")
    (tmp_path / ".omlx/settings.json").write_text("[broken")
    model(tmp_path / "mine/own")
    model(tmp_path / "mine/gguf", weights=["model.gguf"])
    model(tmp_path / "mine/partial", weights=["model-00001-of-00002.safetensors"])
    model(tmp_path / "mine/speech", {"architectures": ["WhisperForConditionalGeneration"]})
    model(tmp_path / "mine/odd", ["not", "a", "config"])
    (model(tmp_path / "mine/dangling", weights=[]) / "model.safetensors").symlink_to("nowhere")

    offers = catalog('model_folders = ["~/mine"]').models
    assert set(offers) == {"org/from-hub", "publisher/studio", "publisher/pointed", "omlx", "own"}
    assert offers["org/from-hub"].checkpoint.folder == current.resolve()
    assert set(catalog('model_folders = ["mine"]\ndiscover = false').models) == {"own"}
    assert set(catalog("", CommandLine({"as given": current})).models) == {"as given"}


def test_a_clone_that_git_lfs_has_not_filled_says_so(tmp_path, catalog):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 269060552\n"
    (model(tmp_path / "mine/clone") / "model.safetensors").write_text(pointer)
    assert "git lfs pull" in catalog('model_folders = ["mine"]').unusable["clone"]


@pytest.mark.parametrize("stray", ["config.json", "maker/config.json", "maker/model.gguf"])
def test_a_stray_file_hides_no_model_and_accents_are_found_as_typed(tmp_path, catalog, stray):
    model(tmp_path / "mine/maker/mode\u0300le")
    (tmp_path / "mine" / stray).write_text("{}")
    offered = catalog('model_folders = ["mine"]')
    assert list(offered.entries) == [offered.find("maker/mod\u00e8le").name]
    assert names_like("Mod\u00e8le", offered.entries) and is_offered(offered, "maker/mod\u00e8le")


@pytest.mark.parametrize(("stored", "typed"), list(permutations(["mode\u0300le", "mod\u00e8le"])))
@pytest.mark.parametrize("own_model", ["", 'model = "{stored}"'])
def test_an_accent_in_the_config_matches_either_of_its_forms(tmp_path, catalog, stored, typed, own_model):
    folder = model(tmp_path / "mine" / stored).resolve()
    offered = catalog(
        f'model_folders = ["mine"]\nmodels.a.model = "{typed}"\nmodels.b.model = "{stored}"\n'
        f'[models."{typed}"]\nseed = 7\n{own_model.format(stored=stored)}'
    )
    assert offered.entries.keys() == {"a", "b", typed}
    served = map(offered.find, ("a", "b", typed, stored))
    assert {(each.checkpoint.folder, each.settings.seed) for each in served} == {(folder, 7)}


@pytest.mark.parametrize(
    ("config", "modules", "kind"),
    [
        (CAUSAL, False, "generate"),
        (
            {
                "architectures": ["Qwen3_5ForConditionalGeneration"],
                "text_config": {},
                "model_type": "qwen3_5",
            },
            False,
            "generate",
        ),
        ({"architectures": ["Qwen3ForCausalLM"], "rope_theta": 1, "model_type": "qwen3"}, True, "embed"),
        ({"architectures": ["BertModel"], "model_type": "bert"}, True, "embed"),
        ({"architectures": ["BertForSequenceClassification"], "model_type": "bert"}, False, "rerank"),
        ({"architectures": ["BertForMaskedLM"], "model_type": "bert"}, False, None),
        ({"architectures": ["DebertaV2Model"], "model_type": "deberta-v2"}, True, None),
    ],
)
def test_the_kind_comes_from_the_checkpoint(tmp_path, catalog, config, modules, kind):
    model(tmp_path / ".omlx/models/m", config, modules=modules)
    offer = catalog().models.get("m")
    assert (offer and offer.load.kind) == kind


def test_names_share_a_worker_unless_it_must_be_built_differently(tmp_path, catalog):
    big, small = model(tmp_path / "big"), model(tmp_path / "small")
    (tmp_path / "own.jinja").write_text("{{ x }}", encoding="utf-8-sig")
    offers = catalog("""
        disk_cache_size = "1GB"
        defaults = { top_k = 5, temperature = 1 }
        models.base = { model = "./big", aliases = ["b"], temperature = 0.5, pinned = true }
        models.calm = { model = "b", context = 50, speculation = false, thinking = false }
        models.fast = { model = "base", draft_model = "./small", kv_bits = 8, chat_template = "own.jinja" }
        models.plain = { model = "./small", speculation = false, disk_cache = false }
    """).models
    assert offers["base"].load == offers["b"].load == offers["calm"].load
    calm = offers["calm"].settings
    assert (calm.top_k, calm.temperature, calm.context) == (5, 0.5, 50)
    assert not offers["fast"].settings.pinned
    assert offers["fast"].load == Load(
        str(big.resolve()),
        draft_folder=str(small.resolve()),
        disk_cache=DiskCache(str(tmp_path / "cache"), 10**9),
        kv_bits=8,
        chat_template="{{ x }}",
    )
    assert offers["plain"].load == Load(str(small.resolve()), speculation=False)


def test_flags_overrule_the_file_for_the_models_beside_them(tmp_path, catalog):
    named, _ = model(tmp_path / "named"), model(tmp_path / "other")
    text = 'models.named.kv_bits = 4\nmodels.named.top_k = 3\nmodels.other.model = "./other"'
    offers = catalog(text, CommandLine({"named": named}, {"kv_bits": 8})).models
    assert (offers["named"].load.kv_bits, offers["named"].settings.top_k) == (8, 3)
    assert offers["other"].load.kv_bits is None


def test_a_request_finds_only_what_is_offered(tmp_path, catalog):
    folder = model(tmp_path / "m")
    offered = catalog('models.a.model = "./m"')
    assert offered.find(None).name == "a"
    for name in (str(folder), "./m", "m", "someone/unlisted"):
        with pytest.raises(RequestError, match="offers: a") as caught:
            offered.find(name)
        assert caught.value.fault is Fault.UNKNOWN_MODEL
    assert catalog('fallback = "a"\nmodels.a.model = "./m"').find("gpt-4").name == "a"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('models.a.model = "org/absent"', "models.a.model: no model named 'org/absent'"),
        ('models.a.model = "./absent"', "absent is missing"),
        ('models.a = { model = "./m", draft_model = "absent" }', "models.a.draft_model: no model named"),
        ('models.a.model = "./m"\ndefaults.chat_template = "absent"', "defaults.chat_template: expected a"),
        ('models.main.model = "./m"\nfallback = "mian"', "fallback: no model named 'mian'"),
    ],
)
def test_a_name_that_leads_nowhere_is_unavailable_with_the_cause(tmp_path, catalog, text, message):
    model(tmp_path / "m")
    with pytest.raises(RequestError) as caught:
        catalog(text).find("a")
    assert (caught.value.fault, message in caught.value.message) == (Fault.UNAVAILABLE, True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('models.a.model = "b"\nmodels.b.model = "a"', "loop: a -> b -> a"),
        ('models.z.model = "a"\nmodels.a = { model = "b", aliases = ["b"] }', "loop: z -> a -> a"),
        ('models.a = { model = "./m", aliases = ["a"] }', "models.a.aliases: 'a' is already a name"),
    ],
)
def test_names_that_clash_are_a_mistake(catalog, text, message):
    with pytest.raises(ConfigError, match=message):
        catalog(text)


@pytest.mark.parametrize(
    ("config", "weights", "reason"),
    [
        (CAUSAL | {"model_type": "llama9"}, "model.safetensors", "architecture, 'llama9'"),
        (CAUSAL | {"model_type": "qwen3_5_mtp"}, "model.safetensors", "drafter"),
        (CAUSAL | {"architectures": ["LlamaForCausalLMEagle3"]}, "model.safetensors", "drafter"),
        (CAUSAL | {"model_file": "own.py"}, "model.safetensors", "trust_remote_code"),
        (CAUSAL, "q4.gguf", "GGUF"),
        (None, "q4.gguf", "GGUF"),
    ],
)
def test_a_model_that_cannot_load_is_not_offered_and_says_why(tmp_path, catalog, config, weights, reason):
    folder = model(tmp_path / ".lmstudio/models/org/m", config, [weights])
    if config is None:
        (folder / "config.json").unlink()
    model(tmp_path / ".lmstudio/models/org/respelt", CAUSAL | {"model_type": "mistral"})
    found = catalog('fallback = "org/respelt"')
    assert (list(found.models), reason in found.unusable["org/m"]) == (["org/respelt"], True)
    with pytest.raises(RequestError, match=reason):
        found.find("org/m")


def test_a_model_stays_on_offer_while_its_next_revision_downloads(tmp_path, catalog, monkeypatch):
    monkeypatch.setenv("HUGGINGFACE_HUB_CACHE", "$HOME/elsewhere")
    repository = tmp_path / "elsewhere/models--org--name"
    old, new = model(repository / "snapshots/old"), model(repository / "snapshots/new", weights=[])
    assert catalog().models["org/name"].checkpoint.folder == old.resolve()  # fetched by commit: no refs
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("new")
    assert catalog().models["org/name"].checkpoint.folder == old.resolve()
    (new / "model.safetensors").touch()
    os.utime(new, (0, 0))
    assert catalog().models["org/name"].checkpoint.folder == new.resolve()


@pytest.mark.parametrize("key", ["model", "draft_model", "mtp_path", "chat_template"])
def test_a_path_that_the_system_refuses_is_missing_like_any_other(tmp_path, catalog, key):
    model(tmp_path / "a")
    assert f"models.a.{key}" in catalog(f'models.a.{key} = "{"x" * 300}"').missing["a"]


def test_a_decoder_with_no_head_embeds(tmp_path, catalog):
    model(tmp_path / "a", {"architectures": ["Qwen3Model"], "model_type": "qwen3"})
    assert catalog('models.a.model = "./a"').models["a"].load.kind == "embed"
