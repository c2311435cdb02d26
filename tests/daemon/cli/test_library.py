"""Finding, downloading, running and deleting models, with a stand-in for the Hub."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from mlxd.daemon.cli.local import Local
from mlxd.daemon.cli.locate import find_on_disk, locate
from mlxd.daemon.cli.serve import resolve
from mlxd.daemon.cli.show import guess_drafters
from mlxd.daemon.config.edit import with_table
from mlxd.daemon.home import Home
from mlxd.daemon.library import LibraryError
from mlxd.daemon.library.child import Done
from mlxd.daemon.library.fit import suggestions
from mlxd.daemon.library.names import has_word, hub_name, search_words
from mlxd.daemon.library.pull import pull
from mlxd.daemon.library.pull_drafter import pull_drafter
from mlxd.daemon.library.stored import downloaded
from support.server import MLXD, Server, suspended, wait_until

BUDGET = 10**10
# What `run` and `launch` do, without the worker that a model would take.
USE_A_SERVER = """
from mlxd.daemon.cli.temporary import own_server
with own_server(None) as daemon:
    print(daemon.url, flush=True)
    input()
"""


def pull_here(name):
    return pull(name, BUDGET, False, print).checkpoint


def files_in(folder):
    return sorted(
        path.name for path in folder.rglob("*") if not path.is_dir() and path.name != "CACHEDIR.TAG"
    )


@pytest.mark.parametrize(
    "reference",
    [
        "a/b.c",
        " a/b.c:latest\n",
        "hf.co/a/b.c",
        "hf.co/a/b.c:Q4_K_M",
        "hf://a/b.c",
        "https://huggingface.co/a/b.c/",
        "HTTPS://www.HuggingFace.co/a/b.c.git",
        "https://huggingface.co/a/b.c/tree/main?library=mlx#files",
        "huggingface.co/a/b.c/blob/main/config.json",
    ],
)
def test_any_address_gives_the_name(reference):
    assert hub_name(reference) == "a/b.c"


def test_an_address_of_another_revision_is_not_taken_for_main():
    with pytest.raises(LibraryError, match="revision v2"):
        hub_name("https://huggingface.co/a/b/tree/v2")


@pytest.mark.parametrize(
    ("ollama", "conversion", "other"),
    [
        ("llama3.2:3b", "Llama-3.2-3B-Instruct-4bit", "Llama-3.2-1B-Instruct-4bit"),
        ("qwen3:4b-instruct-q4_K_M", "Qwen3-4B-8bit", "Qwen3-14B-4bit"),
        ("qwen2.5-coder:7b", "Qwen2.5-Coder-7B-Instruct-4bit", "Qwen2.5-7B-Instruct-4bit"),
        ("gpt-oss:20b", "gpt-oss-20b-MXFP4-Q8", "gpt-oss-120b-MXFP4-Q8"),
        ("phi4:latest", "phi-4-4bit", "Phi-3.5-mini-4bit"),
    ],
)
def test_an_ollama_name_matches_its_conversions(ollama, conversion, other):
    words = search_words(ollama)
    assert [all(has_word(f"x/{name}", word) for word in words) for name in (conversion, other)] == [
        True,
        False,
    ]


def test_suggestions_are_the_largest_that_fit(mlxd):
    for budget in (2e9, 11e9, 25e9, 100e9):
        sizes = [model.size for model in suggestions(int(budget))]
        assert budget / 3 < max(sizes) < budget / 1.05
    assert "mlxd run mlx-community/" in mlxd("run", status=1).stderr
    assert Home.find().running_url() is None


def test_ollamas_create_is_answered_with_the_config(mlxd):
    assert "config.toml" in mlxd("create", "mine", status=2).stderr


def test_a_cut_download_is_finished_and_then_needs_no_hub(hub, mlxd, echo_folders):
    hub.broken = {"model.safetensors"}
    failed = mlxd("pull", "maker/echo", status=1)
    assert (failed.stdout, "could not be downloaded" in failed.stderr) == ("", True)
    assert find_on_disk("maker/echo") is None
    hub.broken = set()
    pulled = json.loads(mlxd("pull", "https://huggingface.co/maker/echo", "--json").stdout)
    assert files_in(Path(pulled["folder"])) == files_in(echo_folders["qwen3"])
    hub.repositories = {}
    assert locate("hf.co/maker/echo") == Path(pulled["folder"])


def test_a_running_server_offers_a_model_as_soon_as_it_is_pulled(hub_in_process, mlxd, tmp_path):
    key = {"MLXD_API_KEY": "only-in-the-environment"}
    with Server(tmp_path, env=key, api_key=key["MLXD_API_KEY"]) as server:
        mlxd("pull", "maker/echo", env=key)
        assert server.card("maker/echo")["size"]


def test_a_suspended_server_does_not_hold_a_pull(hub_in_process, mlxd, tmp_path, monkeypatch):
    monkeypatch.setattr("mlxd.daemon.cli.library._RESCAN_SECONDS", 0.1)
    with Server(tmp_path) as server, suspended(psutil.Process(server.process.pid)):
        assert json.loads(mlxd("pull", "maker/echo", "--json").stdout)["name"] == "maker/echo"


def test_stopping_the_server_stops_its_download(hub):
    hub.flowing.clear()
    with subprocess.Popen([*MLXD, "serve", "maker/echo", "--port", "0"]) as serve:
        assert hub.asked.wait(60)
        (download,) = psutil.Process(serve.pid).children()
        serve.terminate()
    assert not download.is_running()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("maker/none", "has no model"),
        ("Translate: a prompt, which is not searched for", "OWNER/MODEL"),
        ("hf.co/maker/Qwen3-8B-GGUF:Q4_K_M", "to try:\n  mlx/Qwen3-8B-4bit"),
        ("gemma3:4b", "to try:\n  mlx/gemma-3-4b-it-4bit"),
    ],
)
def test_a_name_that_cannot_be_pulled_says_why(hub_in_process, name, cause):
    with pytest.raises(LibraryError, match=cause):
        pull_here(hub_name(name))
    assert files_in(Path.home()) == []


def test_pull_warns_before_it_fetches_what_cannot_load(hub, mlxd):
    result = mlxd("pull", "mlx/Qwen3-8B-huge", status=1)
    assert "Warning: mlx/Qwen3-8B-huge would not load: it needs about" in result.stderr
    assert "is free" in result.stderr
    assert not hub.asked.is_set()
    assert "'alien'" in mlxd("pull", "mlx/Qwen3-8B-alien").stderr
    assert hub.asked.is_set()  # a script is not asked, and gets its download


def test_pull_fetches_the_drafter_that_fits_and_says_so(hub_in_process, mlxd):
    hub, name = hub_in_process, "mlx/Qwen3-8B-4bit"
    model = hub.repositories["mlx/Qwen3-8B-4bit"]
    config = json.loads(model["config.json"]) | {"architectures": ["DFlashDraftModel"]}
    for suffix, changes in [("", {"hidden_size": 7}), ("-b16", {})]:
        hub.repositories[f"z-lab/Qwen3-8B-DFlash{suffix}"] = {
            "config.json": json.dumps(config | changes).encode(),
            "model.safetensors": b"1",
        }
    assert mlxd("pull", "mlx/Qwen3-8B-4bit", "--no-drafter").stderr == ""
    checkpoint = pull_here(name)
    hub.broken = {"z-lab/Qwen3-8B-DFlash", "z-lab/Qwen3-8B-DFlash-b16"}
    assert pull_drafter(name, checkpoint, BUDGET, print) == ""
    hub.broken = {"model.safetensors"}
    assert "the model works without one" in pull_drafter(name, checkpoint, BUDGET, print)
    hub.broken = set()
    assert "Its drafter z-lab/Qwen3-8B-DFlash-b16" in mlxd("pull", "mlx/Qwen3-8B-4bit").stderr
    assert downloaded().keys() == {"mlx/Qwen3-8B-4bit", "z-lab/Qwen3-8B-DFlash-b16"}
    assert guess_drafters(Local().catalog.models[name].load) == ["ngram", "dflash"]
    assert "mlxd rm z-lab/Qwen3-8B-DFlash-b16" in mlxd("rm", "-y", "mlx/Qwen3-8B-4bit").stdout
    assert downloaded().keys() == {"z-lab/Qwen3-8B-DFlash-b16"}


def test_pull_fetches_a_head_that_lies_in_its_model_and_the_assistant_of_a_qat_model(hub_in_process):
    repositories = hub_in_process.repositories
    repositories["maker/echo"] |= {"mtp/weights.safetensors": b"1"}
    assert (pull_here("maker/echo").folder / "mtp/weights.safetensors").exists()
    for name, kind in [
        ("qat-4bit", ""),
        ("assistant-bf16", "_assistant"),
        ("qat-assistant-4bit", "_assistant"),
    ]:
        config = json.dumps({"model_type": f"gemma4{kind}"}).encode()
        repositories[f"mlx-community/gemma-{name}"] = {"config.json": config, "model.safetensors": b"{}"}
    name = "mlx-community/gemma-qat-4bit"
    assert "gemma-qat-assistant-4bit" in pull_drafter(name, pull_here(name), BUDGET, print)


@pytest.mark.parametrize(
    ("options", "config", "expected"),
    [
        ({}, "", [True]),
        ({"speculation": False}, "", [False]),
        ({"draft_model": "a/small"}, "", [False, False]),
        ({}, "defaults.find_drafters = false", [False]),
    ],
)
def test_serve_downloads_no_drafter_that_it_would_not_use(
    environment, monkeypatch, options, config, expected
):
    home, asked = Home.find(), []
    home.root.mkdir()
    home.config.write_text(config)
    monkeypatch.setattr(
        "mlxd.daemon.cli.locate.download",
        lambda name, budget, drafter: asked.append(drafter) or Done(name, 1),
    )
    resolve(("a/large",), options)
    assert asked == expected


def test_search_gives_sizes_and_verdicts(hub_in_process, mlxd):
    result = mlxd("search", "qwen3:8b")
    assert [line.split() for line in result.stdout.splitlines()[1:]] == [
        ["mlx/Qwen3-8B-4bit", "380", "kB", "998", "fits"],
        ["mlx/Qwen3-8B-huge", "10000.0", "GB", "997", "too", "large"],
        ["mlx/Qwen3-8B-alien", "380", "kB", "996", "cannot", "load"],
    ]


def test_run_goes_from_nothing_to_an_answer_and_rm_leaves_nothing(hub, mlxd, scripter):
    result = mlxd("run", "hf.co/maker/echo", scripter().message("Paris<|im_end|>"))
    home = Home.find()
    assert (result.stdout, home.running_url()) == ("Paris\n", None)
    assert files_in(home.cache) and files_in(home.checks)

    shown = mlxd("show", "hf.co/maker/echo").stdout
    assert "about 32,768 tokens here\nAbilities  text, tools, thinking\nDrafters   ngram\n" in shown
    assert "qwen3, safetensors" in shown and "thinks in '<think>" in shown and "as '<tool_call>" in shown
    for command in ("show", "rm", "run"):
        assert "did you mean 'maker/echo'" in mlxd(command, "maker/ecko", status=1).stderr

    mlxd("rm", "maker/echo", input="n\n", status=1)
    mlxd("rm", "maker/echo", status=1)  # nobody to ask
    assert find_on_disk("maker/echo")
    mlxd("rm", "hf.co/maker/echo", input="y\n")
    assert (files_in(Path.home()), [*home.cache.iterdir(), *home.checks.iterdir()]) == ([], [])


def test_a_server_lasts_until_the_last_command_that_needs_it_is_gone(environment):
    def use():
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, "-P", "-c", USE_A_SERVER], **pipes)

    home = Home.find()
    with use() as first, use() as second:
        (url,) = {command.stdout.readline().strip() for command in (first, second)}
        first.communicate("\n")
        assert (first.returncode, home.running_url()) == (0, url)
        second.kill()
    wait_until(lambda: home.running_url() is None)


def test_rm_deletes_the_table_that_mlxd_made_for_the_model(mlxd, echo_folders):
    shutil.copytree(echo_folders["qwen3"], Path.home() / ".cache/huggingface/hub/models--a--b/snapshots/1")
    Home.find().create()
    Home.find().config.write_text(with_table("# mine\n", "a/b", {"top_k": 1}) + "# later\n")
    mlxd("rm", "-y", "a/b")
    assert Home.find().config.read_text() == "# mine\n\n# later\n"


def test_rm_deletes_a_profile_that_mlxd_made_unless_another_name_needs_it(mlxd, echo_folders):
    shutil.copytree(echo_folders["qwen3"], Path.home() / ".cache/huggingface/hub/models--a--b/snapshots/1")
    home = Home.find()
    home.create()
    text = with_table(with_table("# mine\n", "pirate", {"model": "a/b"}), "captain", {"model": "pirate"})
    home.config.write_text(text)
    assert "captain would not work" in mlxd("rm", "-y", "pirate", status=1).stderr
    mlxd("rm", "captain", input="n\n", status=1)
    assert home.config.read_text() == text
    mlxd("rm", "-y", "captain:latest", "pirate")
    assert (home.config.read_text().strip(), list(Local().catalog.entries)) == ("# mine", ["a/b"])


def test_rm_deletes_only_what_was_meant(mlxd, environment, echo_folders):
    theirs = shutil.copytree(echo_folders["qwen3"], Path.home() / ".lmstudio/models/maker/theirs")
    cache = Path.home() / ".cache/huggingface/hub"
    shutil.copytree(theirs, cache / "models--maker--base/snapshots/1")
    (cache / "models--maker--linked").symlink_to(theirs)
    Home.find().create()
    Home.find().config.write_text('[models.terse]\nmodel = "maker/base"')
    assert "another app" in mlxd("rm", "-y", "maker/theirs", status=1).stderr
    assert "config.toml" in mlxd("rm", "-y", "terse", status=1).stderr
    for name in (theirs, "..", "", "maker/base/../.."):
        mlxd("rm", "-y", name, status=1)
    for part in ("hf.co/maker/base:Q4_K_M", "https://huggingface.co/maker/base/blob/main/config.json"):
        assert "deleted whole" in mlxd("rm", "-y", part, status=1).stderr
    asked = mlxd("rm", "https://huggingface.co/maker/base/tree/main?a=b", input="n\n", status=1)
    assert "will stop working: terse\n" in asked.stderr
    environment["MLXD_URL"] = "http://elsewhere.invalid"
    assert "another server" in mlxd("rm", "-y", "maker/base", status=1).stderr
    del environment["MLXD_URL"]
    assert "Deleted maker/linked, 0 " in mlxd("rm", "-y", "maker/linked").stdout
    assert files_in(theirs) == files_in(cache) == files_in(echo_folders["qwen3"])
