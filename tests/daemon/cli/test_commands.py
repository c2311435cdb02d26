"""The commands that talk to a server, against one that has a key."""

import contextlib
import json
import os
import pty
import re
import select
import shutil
import signal
import subprocess
import sys
import termios
from pathlib import Path

import mlx.core as mx
import pytest

from mlxd.daemon.cli import main
from mlxd.daemon.cli.client import Daemon, find_daemon
from mlxd.daemon.cli.locate import find_on_disk, locate_all
from mlxd.daemon.cli.question import attach_named_files
from mlxd.daemon.home import Home
from support.documents import lines, pdf
from support.pacing import PACED, paused
from support.retrieval import encoder
from support.server import MLXD, Server, wait_until

KEY = "open-sesame"
PROMPT = rb"\x1b\[\?2004h.*>>>"  # a new one, since the line editor turns on marked pastes for each
SCRIPT = "<think>\nHm.\n</think>\n\nHello [b]there[/b].<|im_end|>"


@pytest.fixture(scope="module")
def server(tmp_path_factory, echo_folders):
    config = f"""
        api_keys = ["{KEY}"]
        [models.echo]
        model = {json.dumps(str(echo_folders["qwen3"]))}
        aliases = ["parrot"]
        [models.terse]
        model = "echo"
        system = "Be brief."
        stop = ["[b]"]
        seed = 7
    """
    with Server(
        tmp_path_factory.mktemp("commands"), "parrot", config=config, env=PACED, api_key=KEY
    ) as server:
        yield server


@pytest.fixture
def served(mlxd, environment, server):
    """`mlxd`, as the server's owner runs it."""
    environment["MLXD_HOME"] = str(server.home)
    return mlxd


def test_help_imports_nothing_heavy():
    code = "import sys, atexit; atexit.register(lambda: print(*sys.modules, file=sys.stderr)); "
    code += "from mlxd.daemon.cli import main; main(['--help'])"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "serve" in result.stdout
    assert not {"mlx", "transformers", "aiohttp", "pydantic", "rich"} & set(result.stderr.split())


@pytest.mark.parametrize("command", list(main.list_commands(None)))
def test_every_command_has_help(mlxd, command):
    assert f"Usage: mlxd {command}" in mlxd(command, "--help").stdout


def test_with_no_server_commands_say_how_to_start_one(mlxd):
    assert "mlxd serve" in mlxd("ps", status=1).stderr
    assert "mlxd pull" in mlxd("list").stdout


def test_list_works_with_no_server_and_keeps_names_as_text(mlxd, echo_folders):
    name = "[red]" + "long" * 40
    shutil.copytree(echo_folders["qwen3"], Path.home() / ".lmstudio/models/maker" / name)
    assert f"maker/{name}" in mlxd("list").stdout
    (model,) = json.loads(mlxd("list", "--json").stdout)
    assert (model["kind"], model["context"], model["state"]) == ("generate", 32768, "on disk")


def test_chat_separates_the_answer_from_the_dimmed_thought(served, scripter):
    result = served("chat", "echo", scripter().message(SCRIPT), color=True)
    assert result.stdout == "Hello [b]there[/b].\n"
    assert result.stderr.startswith("\x1b[2m")
    assert "Hm." in "".join(part.removeprefix("\x1b[2m") for part in result.stderr.split("\x1b[0m"))


def test_chat_reads_a_pipe_and_picks_the_only_model(served, scripter):
    piped = b"\xef\xbb\xbf" + scripter().message(SCRIPT).encode()
    answer = json.loads(served("chat", "--json", input=piped).stdout)
    assert (answer["reasoning"], answer["content"]) == ("Hm.", "Hello [b]there[/b].")
    assert "UTF-8" in served("chat", input="café".encode("cp1252"), status=1).stderr
    assert "cut off" in served("chat", "--max-tokens", 2, input=piped).stderr


@contextlib.contextmanager
def chat_at_a_terminal(*arguments):
    """Yields the process, and a function that types and returns what shows up to the next prompt."""
    terminal, other_end = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 200))
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), other_end)
    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    chat = subprocess.Popen([*MLXD, "chat", *arguments], env=environment, **streams)

    def enter(keys, until=PROMPT):
        os.write(terminal, keys.encode())
        seen = b""
        while not re.search(until, seen, re.DOTALL):
            assert select.select([terminal], [], [], 60)[0], seen
            seen += os.read(terminal, 65536)
        return seen.decode()

    try:
        enter("")
        yield chat, enter
        enter("/bye\r", until=b"bye")
        assert chat.wait(60) == 0
    finally:
        chat.kill()
        os.close(terminal)
        os.close(other_end)


def test_a_conversation_at_a_terminal(served, server):
    def prompt_length(keys):
        before = server.status()["counters"]
        assert "3 tokens" in enter(keys)
        after = server.status()["counters"]
        assert after["requests"] == before["requests"] + 1
        return after["prompt_tokens"] - before["prompt_tokens"]

    def alone(keys):
        enter("/clear\r")
        return prompt_length(keys)

    with chat_at_a_terminal("--max-tokens", "3") as (_, enter):
        first, second = prompt_length("Hello\r"), prompt_length("Hello\r")
        assert second > first == alone("Hello\r")
        pasted = alone("\x1b[200~He\r\rllo\x1b[201~\r")
        assert pasted == alone("He\r\rllo\r") > first  # marked as a paste, and not
        assert alone('"""\rHe\r\rllo\r"""\r') == pasted
        assert "/system" in enter("/help\r")
        assert "did you mean '/clear'" in enter("/claer\r")
        enter("/system Be brief.\r")
        assert alone("Hello\r") > first
    with chat_at_a_terminal("--max-tokens", "3") as (_, enter):
        enter("\x1b[A", until=b"bye")
        assert "Hello" in enter("\x1b[A", until=b"Hello")
        assert prompt_length("\r") == first
    assert (server.home / "history").stat().st_mode & 0o777 == 0o600


def test_ctrl_c_stops_only_the_reply(served, server):
    def running():
        return server.status()["requests"]

    with chat_at_a_terminal("--no-history") as (chat, enter), paused(server, after="Delta"):
        enter("Go on for ever.\r", until=b"\n")
        request = wait_until(running)[0]
        table = served("ps").stdout
        assert request["id"] in table
        assert "parrot" not in table  # an alias is not another worker
        chat.send_signal(signal.SIGINT)
        enter("")
        wait_until(lambda: not running())
    assert not any("for ever" in file.read_text() for file in server.home.glob("history"))


def test_a_profile_works_as_a_modelfile_does(server, scripter):
    def chat(model, messages, **options):
        return server.post(
            "/api/chat", {"model": model, "messages": messages, "stream": False, **options}
        ).json()

    question = {"role": "user", "content": scripter().message(SCRIPT)}
    terse = chat("terse", [question])
    written_out = chat("echo", [{"role": "system", "content": "Be brief."}, question])
    assert (terse["message"]["content"], terse["prompt_eval_count"]) == (
        "Hello ",
        written_out["prompt_eval_count"],
    )
    wild = {"temperature": 90, "num_predict": 20, "top_k": 0, "top_p": 1}
    first, again, random = (
        chat("terse", [question], options=wild | seed)["message"] for seed in ({}, {}, {"seed": -1})
    )
    assert first == again != random


def test_ollamas_commands_work_and_no_unknown_one_is_sent(served, server):
    with chat_at_a_terminal("--no-history") as (_, enter):
        requests = server.status()["counters"]["requests"]
        for typed, said in (
            ("/save my chat", "no command /save"),
            ("/set wordwrap", "parameter NAME VALUE"),
            ("/set parameter num_ctx 4096", "one of temperature"),
            ("/set parameter temperature hot", "takes a number"),
            ("/set parameter temperature 0", "Set temperature to 0"),
            ("/set parameter num_predict 2", "Set num_predict to 2"),
            ('/set parameter stop "User said:" it\'s', """['User said:', "it's"]"""),
            ("/load nobody", "'nobody' not found"),
            ("/load TERSE", "Starting over with terse"),
            ("/show info", "model: terse"),
            ("/set system Be kind.", ""),
            ("/show system", "Be kind."),
        ):
            assert said in enter(f"{typed}\r")
        assert server.status()["counters"]["requests"] == requests
        assert "2 tokens" in enter("/usr/bin is what?\r")


def test_a_typed_or_dropped_path_is_attached_and_a_pasted_one_is_not(served, tmp_path):
    (file := tmp_path / "my report.pdf").write_bytes(pdf(lines("Sales rose.")))
    (bad := tmp_path / "x.bad").write_bytes(b"\x89\xff")
    dropped = str(file).replace(" ", "\\ ")
    with chat_at_a_terminal("--no-history", "--max-tokens", "1", "--image", file) as (_, enter):
        assert "next message: 2" in enter(f"/image {dropped}\r")
        assert "Attached" in enter(f"What's in {file}?\r")
        assert "Attached" in enter(f"\x1b[200~{dropped} \x1b[201~Why?\r")
        assert "Attached" in enter(f"Explain\x1b[200~{dropped} \x1b[201~\r")
        assert "Attached" not in enter(f"\x1b[200~Send me {dropped}\x1b[201~\r")
        assert "Attached" not in enter(f"\x1b[200~Send {dropped} now\x1b[201~\x7f\r")  # edited afterwards
        assert "Attached" not in enter(f"A log:\r{dropped}\r")
        assert "Could not process file 'x.bad'" in enter(f"/image {bad}\r")
        assert "next message: 1" in enter(f"/image {dropped}\r")

    def tokens(*prompt, **options):
        result = served("chat", "echo", "--json", "--max-tokens", 1, *prompt, **options)
        return json.loads(result.stdout)["usage"]["prompt_tokens"]

    assert tokens(f"Read {file}") > tokens(input=f"Read {file}") + 20
    assert tokens(input="a\r\nb".encode("utf-16")) == tokens(input="a\nb")


@pytest.mark.parametrize(
    ("typed", "attached"),
    [
        ("What is this? ./a.png", ["./a.png"]),
        ("Isn't 'my a.png' like (a.png), or a.png?", ["my a.png", "a.png"]),
        ("'Bob'\\''s pic.png' ", ["Bob's pic.png"]),
        ("Shot\\ at\\ 9.41\u202fAM.PNG ", ["Shot at 9.41\u202fAM.PNG"]),
        ("这是什么？./a.png里有什么", ["./a.png"]),
        ("Compare:“my a.png”,[a.png]", ["my a.png", "a.png"]),
        ("gone/a.png my-a.png https://example.com/?file=a.png", []),
        ("b.png a.png.bak data.png a.pngs https://example.com/a.png notes.txt", []),
    ],
)
def test_paths_as_people_write_them(tmp_path, monkeypatch, capsys, typed, attached):
    monkeypatch.chdir(tmp_path)
    for name in ("a.png", "my a.png", "Bob's pic.png", "Shot at 9.41\u202fAM.PNG", "notes.txt"):
        Path(name).write_bytes(b"\x89PNG")
    assert [part["type"] for part in attach_named_files(typed, vision=True)] == ["image_url"] * len(attached)
    assert capsys.readouterr().err == "".join(f"Attached {name}\n" for name in attached)
    assert attach_named_files(typed, vision=False) == []


def test_a_short_or_lower_case_name_finds_the_only_match(mlxd, echo_folders):
    for name in ("maker/Tiny-1B", "maker/Tiny-1B-4bit", "other/Small-2B"):
        shutil.copytree(echo_folders["qwen3"], Path.home() / ".lmstudio/models" / name)
    for typed, meant in (
        ("Tiny-1B", "maker/Tiny-1B"),
        ("maker/tiny-1b", "maker/Tiny-1B"),
        ("small", "other/Small-2B"),
    ):
        assert json.loads(mlxd("show", typed, "--json").stdout)["name"] == meant
        assert list(locate_all((typed,))) == [meant]
    assert "maker/Tiny-1B, maker/Tiny-1B-4bit" in mlxd("run", "tiny", status=1).stderr
    assert "Using" not in mlxd("rm", "small", "--yes", status=1).stderr


@pytest.mark.parametrize("name", ["maker/mod{}le", "maker/mod{}le:latest", "tr{}s"])
def test_a_typed_accent_finds_a_name_that_is_stored_decomposed(environment, echo_folders, name):
    folder = shutil.copytree(echo_folders["qwen3"], Path.home() / ".lmstudio/models/maker/mode\u0300le")
    Home.find().create()
    Home.find().config.write_text(f'[models."tre\\u0300s"]\nmodel = "{folder}"', "utf-8")
    assert find_on_disk(name.format("\u00e8")).samefile(folder)


def test_run_says_what_a_thing_is_that_cannot_chat(served, tmp_path):
    (gguf := Path.home() / ".lmstudio/models/maker/x-GGUF").mkdir(parents=True)
    (gguf / "x.gguf").touch()
    (tmp_path / "adapter_config.json").write_text("{}")
    embedder = encoder(tmp_path / "embedder")
    for typed, said in (
        (gguf / "x.gguf", "GGUF weights"),
        (gguf, "GGUF weights"),
        ("maker/x-GGUF", "GGUF weights"),
        (tmp_path, "is a LoRA adapter"),
        (embedder, "cannot chat: it embeds texts"),
    ):
        assert said in served("run", typed, "Hi", status=1).stderr
    assert str(embedder) in [card["name"] for card in json.loads(served("unload", "--all", "--json").stdout)]
    assert served("unload", "--all").stdout == "No model is loaded.\n"
    shutil.rmtree(embedder)


def test_other_programs_spellings_work(mlxd):
    assert mlxd("help").stdout == mlxd("--help").stdout
    assert mlxd("help", "run").stdout == mlxd("run", "--help").stdout
    assert mlxd("version").stdout == mlxd("--version").stdout
    assert "no folder ./absent" in mlxd("serve", "--model", "./absent", status=1).stderr


def test_a_mistyped_command_gets_a_suggestion(mlxd):
    for typed, meant in (("pul", "pull"), ("ls", "list"), ("stop", "unload"), ("maker/x", "run maker/x")):
        assert f"Did you mean `mlxd {meant}`?" in mlxd(typed, status=2).stderr


def test_the_owner_runs_and_loads_other_models_under_serve_model(served, server, scripter, echo_folders):
    folder = shutil.copytree(echo_folders["qwen3"], Path.home() / ".lmstudio/models/maker/other")
    assert served("run", "maker/other", scripter().message(SCRIPT)).stdout == "Hello [b]there[/b].\n"
    assert json.loads(served("load", folder, "--json").stdout)["state"] == "ready"
    shown = json.loads(served("show", "maker/other", "--json").stdout)
    assert (shown["measured"], shown["drafters"]) == (True, ["ngram"])
    served("unload", "maker/other")
    assert json.loads(served("show", "maker/other", "--json").stdout)["abilities"] == shown["abilities"]
    shutil.rmtree(folder)
    wait_until(lambda: "maker/other" not in server.get("/v1/models").text)
    # A scan that met the folder half deleted has it down as missing, until the next scan.
    wait_until(lambda: "maker/other" not in server.get("/admin/status").text)
    shutil.rmtree(server.home / "cache")


def test_a_profile_that_rm_deleted_is_no_longer_offered(served, server):
    assert server.post("/api/copy", {"source": "echo", "destination": "twin"}).status == 200
    assert served("rm", "-y", "twin").stdout == "Deleted the profile twin.\n"
    assert "twin" not in server.get("/v1/models").text


def test_the_servers_errors_are_passed_on(served):
    assert "'nobody' not found" in served("chat", "nobody", "Hi", status=1).stderr
    assert "'nobody' not found" in served("load", "nobody", status=1).stderr
    assert "MLXD_API_KEY" in served("ps", "--api-key", "wrong", status=1).stderr


def test_the_configs_key_goes_to_no_other_server(served, server):
    assert find_daemon(None, None) == Daemon(server.url, KEY, (server.home / "owner.key").read_text())
    assert find_daemon("elsewhere.invalid:1/v1/", None) == Daemon("http://elsewhere.invalid:1", None)


def test_doctor_reports_the_server_and_each_unusable_model(served, server):
    (Path.home() / ".omlx/models/half").mkdir(parents=True)
    (Path.home() / ".omlx/models/half/config.json").write_text('{"model_type": "llama"}')
    findings = [tuple(finding.values()) for finding in json.loads(served("doctor", "--json").stdout)]
    assert ("server", "ok", f"running at {server.url}") in findings
    assert any(level == "warning" and "half is not offered" in message for _, level, message in findings)
    assert any(
        check == "format" and "calls tools as '<tool_call>" in message for check, _, message in findings
    )


def test_a_config_mistake_is_named_by_doctor_and_by_serve(mlxd, environment):
    Path(environment["MLXD_HOME"]).mkdir()
    Path(environment["MLXD_HOME"], "config.toml").write_text("prot = 1")
    assert "prot" in mlxd("doctor", status=1).stdout
    assert "prot" in mlxd("serve", status=1).stderr


def test_load_unload_and_the_disk_cache(served, server, scripter):
    def ask():
        return json.loads(served("chat", "echo", "--json", scripter().message(SCRIPT)).stdout)

    assert json.loads(served("load", "parrot", "--pin", "--json").stdout)["pinned"]
    assert "pinned" in served("ps").stdout
    first = ask()
    served("unload", "echo")  # a worker finishes writing before it exits
    assert (json.loads(served("ps", "--json").stdout)["models"], server.workers()) == ([], [])
    assert {model["state"] for model in json.loads(served("list", "--json").stdout)} == {"stopped"}

    cache = json.loads(served("cache", "--json").stdout)
    files = list(server.home.glob("cache/*/*.kv"))
    assert cache["size"] == sum(file.stat().st_size for file in files) > 0
    assert str(scripter().folder) in served("cache").stdout

    assert json.loads(served("load", "echo", "--keep-alive", "2h", "--json").stdout)["expires"]
    assert "Nothing is cached" in served("cache", "clear", "other", status=1).stderr
    assert json.loads(served("cache", "clear", "parrot", "--json").stdout)["entries"] == len(files)
    assert not any(file.exists() for file in files)
    again = ask()  # the worker had indexed the files that are now gone
    assert (again["content"], again["usage"]["prompt_tokens_details"]["cached_tokens"]) == (
        first["content"],
        0,
    )


@pytest.mark.parametrize(
    ("usual", "first", "shown"),
    [
        ({"bits": 4, "group_size": 64}, {}, "4-bit"),
        ({"bits": 4, "group_size": 64}, {"bits": 3}, "3.8-bit"),
        ({"bits": 4, "group_size": 32, "mode": "mxfp4"}, {}, "mxfp4"),
        ({"bits": 4, "group_size": 16, "mode": "nvfp4"}, {}, "nvfp4"),
    ],
)
def test_list_tells_quantizations_apart(mlxd, echo_folders, usual, first, shown):
    folder = shutil.copytree(echo_folders["qwen3"], Path.home() / ".lmstudio/models/maker/small")
    weights = {}
    for index in range(5):
        parts = mx.quantize(mx.ones((8, 64)), **(usual if index else usual | first))
        weights |= zip((f"{index}.{name}" for name in ("weight", "scales", "biases")), parts, strict=False)
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization": usual | {"0": usual | first}}))
    assert shown in mlxd("list").stdout.split()
