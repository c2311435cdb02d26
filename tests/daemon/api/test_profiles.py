"""Settings and profiles over HTTP, and what becomes of the user's config.toml."""

import json
import tomllib
from concurrent.futures import ThreadPoolExecutor

import ollama
import pytest

from mlxd.daemon.config.edit import own_tables, replace_file, with_table
from mlxd.daemon.config.file import ConfigError
from support.server import Server

WRITTEN = """# my settings
max_queue = 9  # enough

[models.echo]  # the main one
model = "FOLDER"
aliases = ["default"]
top_k = 5  # few

# about the next table
[models.mine]
model = "echo"
"""


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("profiles"), config="# none yet") as server:
        yield server


@pytest.fixture
def server(running, echo_folders):
    running.written = WRITTEN.replace("FOLDER", str(echo_folders["qwen3"]))
    running.write_config(running.written)
    assert running.post("/admin/reload").status == 200
    return running


def text(server):
    return (server.home / "config.toml").read_text()


def delete(server, name):
    return server.request("DELETE", "/api/delete", json.dumps({"model": name}).encode())


def test_ollamas_client_makes_renames_replaces_and_deletes_a_profile(server):
    client, system = ollama.Client(server.url), "Say \"arr\"\n[models.x]\n# \\ ''' \x1b é"
    parameters = {"num_predict": 3, "repeat_penalty": 1.1, "stop": ["\n"], "num_gpu": 1, "mirostat": 0}
    assert (
        client.create("pirate:latest", from_="default", system=system, parameters=parameters).status
        == "success"
    )
    assert client.generate("pirate", "on and on").eval_count == 3
    assert (
        client.copy("pirate", "me/pirate:v1.5").status == client.delete("pirate:latest").status == "success"
    )
    tables = tomllib.loads(text(server))["models"]
    keys = {"system": system, "max_tokens": 3, "repetition_penalty": 1.1, "stop": ["\n"]}
    assert (tables["me/pirate:v1.5"], "pirate" in tables) == ({"model": "echo"} | keys, False)
    assert [line.status for line in client.create("me/pirate:v1.5", from_="mine", stream=True)] == ["success"]
    assert tomllib.loads(text(server))["models"]["me/pirate:v1.5"] == {"model": "mine"}
    client.delete("me/pirate:v1.5")
    assert text(server).rstrip() == server.written.rstrip()
    assert [model.model for model in client.list().models] == ["echo", "mine", "default"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"system": "a" * 100_001}, "100,000 characters"),
        ({"model": "mine"}, "already names"),
        ({"model": "default:latest", "from": "mine"}, "already names"),
        ({"model": "../x"}, "cannot name"),
        ({"from": "/tmp"}, "not found"),
        ({"template": "{{ .Prompt }}"}, "not supported"),
        ({"parameters": {"temperature": -1}}, "temperature"),
        *(
            ({"parameters": {key: "x"}}, f"`{key}` cannot be set")
            for key in ("model", "adapter", "chat_template", "nodes", "trust_remote_code", "api_keys")
        ),
    ],
    ids=str,
)
def test_a_refusal_names_its_cause_and_writes_nothing(server, body, cause):
    assert cause in server.post("/api/create", {"model": "new", "from": "echo"} | body).json()["error"]
    assert text(server) == server.written


def test_a_new_profile_cannot_empty_a_key_of_its_source(server):
    body = {"model": "echo", "profile": "new", "settings": {"top_k": None}}
    assert "inherits its `top_k`" in server.post("/admin/settings", body).text
    assert text(server) == server.written


@pytest.mark.parametrize("source", ["echo", "mine", "made"])
def test_ollamas_minus_one_lifts_a_limit_or_is_refused(server, source):
    def create(**parameters):
        return server.post("/api/create", {"model": "new", "from": source, "parameters": parameters})

    server.write_config(with_table(server.written, "made", {"model": "echo", "top_k": 9, "seed": 1}))
    assert create(top_k=-1, num_predict=-1, seed=-1).status == 200
    in_force = server.post("/admin/settings", {"model": "new"}).json()["in_force"]
    assert [in_force[key] for key in ("top_k", "max_tokens", "seed")] == [0, None, None]
    server.write_config(limited := text(server).replace("top_k = 5", "seed = 4"))
    assert "inherits its `seed`" in create(seed=-1).text
    assert text(server) == limited


def test_a_new_profile_never_reads_like_another_name(server):
    server.write_config(server.written + '[models."tre\\u0300s"]\nmodel = "echo"\n')
    assert "already names" in server.post("/api/copy", {"source": "echo", "destination": "tr\u00e8s"}).text


def test_only_the_owner_writes_and_only_mlxds_own_tables_are_deleted(server):
    copy = {"source": "echo", "destination": "new"}
    assert server.post("/api/copy", copy, {"Via": "1.1 proxy"}).status == 403
    assert server.post("/admin/settings", {"model": "echo"}, {"Via": "1.1 proxy"}).status == 403
    assert delete(server, "mine").status == 400
    assert server.post("/api/copy", copy).status == 200
    server.write_config(needed := text(server) + '[models.user]\nmodel = "new"\n')
    assert "user would not work" in delete(server, "new").text
    assert text(server) == needed


def test_a_new_profile_never_takes_the_place_of_a_tables_folder(server, echo_folders):
    (server.home / "tuned").symlink_to(echo_folders["qwen3"])
    server.write_config(server.written + '[models.other]\nmodel = "tuned"\n')
    assert "already names" in server.post("/api/copy", {"source": "echo", "destination": "tuned"}).text


def test_an_edit_made_meanwhile_is_never_overwritten(server):
    server.write_config(edited := server.written.replace("top_k = 5", "top_k = 6"))
    stale = {"model": "echo", "settings": {"top_k": 7}, "previous": {"top_k": 5}}
    assert "top_k changed" in server.post("/admin/settings", stale).text
    answer = server.post(
        "/admin/settings", {"model": "default", "settings": {"idle_timeout": "never"}}
    ).json()
    assert answer["stated"] == {"top_k": 6, "idle_timeout": "never"}
    assert text(server).replace('idle_timeout = "never"\n', "") == edited
    with ThreadPoolExecutor() as clients:
        copies = clients.map(
            lambda name: server.post("/api/copy", {"source": "echo", "destination": name}), "abc"
        )
    assert ({copy.status for copy in copies}, own_tables(text(server))) == ({200}, {*"abc"})
    server.write_config("half = ")
    assert "not valid TOML" in server.post("/api/copy", {"source": "echo", "destination": "d"}).text
    assert text(server) == "half = "


@pytest.mark.parametrize(
    "layout",
    [
        "[models.a] # one\ntop_k = 1 # two\nseed = 2 # three\n\n# four\n[defaults]\n# five",
        "[models]\n# one\na = { top_k = 1, seed = 2 } # two\n",
        "# one\nmodels.a.top_k = 1 # two\nport = 1\nmodels.a.seed = 2\n",
        "[models.a]\ntop_k = 1\nseed = 2 # one\n[defaults]\n# two\n[models.b]\n# three\n",
    ],
)
def test_any_layout_keeps_its_comments(layout):
    for name, keys in (("a", {"top_k": 3, "system": "a\n# b"}), ("new.1", {"model": "a"})):
        edited = with_table(layout, name, keys)
        assert tomllib.loads(edited)["models"][name] == keys
        assert all(line.partition("#")[2] in edited for line in layout.split("\n"))
    later = "# about b\n[models.c]\n"
    assert with_table(edited + later, "new.1", None) == edited[: edited.index('[models."new')] + later


def test_a_comment_stays_with_its_table_or_nothing_is_written():
    later = "\n# about b\n[models.b]\n"
    edited = with_table("[models.a]\ntop_k = 1 # few\n" + later, "a", {"seed": 2})
    assert edited == "[models.a]\n# few\nseed = 2\n" + later
    for layout in (
        'stop = [\n"a", # one\n]',
        'stop = "a" # one\n[defaults]\n[models.a.chat_template_kwargs]',
    ):
        keys = tomllib.loads(written := f"[models.a]\n{layout}")["models"]["a"]
        del keys["stop"]
        with pytest.raises(ConfigError, match="edit the file"):
            with_table(written, "a", keys | {"system": "###"})


def test_the_file_keeps_its_link_mode_mark_and_line_ends(tmp_path):
    real, link = tmp_path / "real", tmp_path / "config.toml"
    real.write_bytes(b"\xef\xbb\xbf# a\r\n")
    real.chmod(0o640)
    link.symlink_to(real)
    replace_file(link, "# a\n", "# a\n# b\n")
    with pytest.raises(ConfigError, match="edited meanwhile"):
        replace_file(link, "# a\n", "# c\n")
    assert (link.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o640)
    real.chmod(0o440)
    with pytest.raises(ConfigError, match="read-only"):
        replace_file(link, "# a\n# b\n", "# c\n")
    assert (real.read_bytes(), len(list(tmp_path.iterdir()))) == (b"\xef\xbb\xbf# a\r\n# b\r\n", 2)
