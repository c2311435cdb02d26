import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from mlxd.daemon.home import Home
from support.server import MLXD, scratch_environment

STAND_IN = f"""#!{sys.executable}
import json, os, sys
print(json.dumps({{"arguments": sys.argv[1:], "environment": dict(os.environ)}}))
sys.exit(7)
"""


@pytest.fixture
def launch(tmp_path, echo_server, scripter):
    """Runs `mlxd launch` with stand-in agents that print how they were started."""
    programs = tmp_path / "bin"
    programs.mkdir()
    for agent in ("claude", "codex", "opencode"):
        (programs / agent).write_text(STAND_IN)
        (programs / agent).chmod(0o755)

    def run(agent, *arguments, **variables):
        environment = scratch_environment(tmp_path) | {"PATH": str(programs)} | variables
        command = [*MLXD, "launch", agent, "--url", echo_server.url, "--model", scripter().name, *arguments]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert not list(Path(environment["HOME"]).iterdir())
        return result

    return run


def test_claude_gets_the_address_model_and_context(launch, echo_server, scripter):
    result = launch(
        *("claude", "-p", "hi", "--", "--help"),
        MLXD_API_KEY="se cret",
        ANTHROPIC_API_KEY="real",
        CLAUDE_CODE_USE_BEDROCK="1",
    )
    assert result.returncode == 7, result.stderr
    started = json.loads(result.stdout)
    environment = started["environment"]
    flag, settings, *arguments = started["arguments"]
    assert (flag, arguments) == ("--settings", ["-p", "hi", "--help"])
    # Only these outrank the `env` of the user's settings files.
    forced = json.loads(settings)["env"]
    assert (forced["ANTHROPIC_BASE_URL"], forced["ANTHROPIC_API_KEY"]) == (echo_server.url, "")
    helper = json.loads(settings)["apiKeyHelper"]
    assert subprocess.check_output(helper, shell=True, env=environment, text=True) == "se cret"
    assert "cret" not in settings
    assert environment["ANTHROPIC_BASE_URL"] == echo_server.url
    assert environment["ANTHROPIC_MODEL"] == environment["ANTHROPIC_DEFAULT_HAIKU_MODEL"] == scripter().name
    assert environment["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "32768"
    assert not {"ANTHROPIC_API_KEY", "CLAUDE_CODE_USE_BEDROCK"} & environment.keys()


def test_codex_gets_its_settings_as_flags_and_the_key_out_of_sight(launch, echo_server, scripter):
    started = json.loads(
        launch("codex", "--api-key", "secret", "exec", "hi", NO_PROXY="a", no_proxy="b").stdout
    )
    *flags, subcommand, prompt = started["arguments"]
    settings = tomllib.loads("\n".join(flags[1::2]))
    provider = settings["model_providers"][settings["model_provider"]]
    assert (subcommand, prompt) == ("exec", "hi")
    assert (settings["model"], settings["model_context_window"]) == (scripter().name, 32768)
    assert provider["base_url"] == f"{echo_server.url}/v1"
    assert started["environment"][provider["env_key"]] == "secret"
    assert started["environment"]["NO_PROXY"] == started["environment"]["no_proxy"] == "a,b,127.0.0.1"
    assert "secret" not in str(started["arguments"])


def test_opencode_gets_one_provider_and_keeps_the_users_other_settings(launch, echo_server, scripter):
    own = json.dumps({"theme": "mine", "model": "elsewhere/big"})
    started = json.loads(launch("opencode", "run", MLXD_API_KEY="secret", OPENCODE_CONFIG_CONTENT=own).stdout)
    settings = json.loads(started["environment"]["OPENCODE_CONFIG_CONTENT"])
    provider = settings["provider"]["mlxd"]
    assert (started["arguments"], settings["theme"]) == (["run"], "mine")
    assert settings["model"] == settings["small_model"] == f"mlxd/{scripter().name}"
    assert provider["options"] == {"baseURL": f"{echo_server.url}/v1", "apiKey": "{env:MLXD_API_KEY}"}
    assert provider["models"][scripter().name]["limit"] == {"context": 32768, "output": 4096}


def test_with_no_server_one_runs_for_as_long_as_the_agent(tmp_path, scripter):
    agent = tmp_path / "claude"
    agent.write_text(
        f"#!{sys.executable}\nimport os, signal, urllib.request as r\n"
        "signal.signal(signal.SIGINT, signal.SIG_IGN); os.killpg(0, signal.SIGINT)  # Ctrl-C\n"
        "print(r.urlopen(os.environ['ANTHROPIC_BASE_URL'] + '/health').read())"
    )
    agent.chmod(0o755)
    environment = scratch_environment(tmp_path) | {"PATH": str(tmp_path)}
    command = [*MLXD, "launch", "claude", "--model", scripter().name]
    assert b"ready" in subprocess.check_output(command, env=environment, start_new_session=True)
    assert Home(Path(environment["MLXD_HOME"])).running_url() is None


def test_a_missing_agent_is_named(launch, tmp_path):
    result = launch("codex", PATH=str(tmp_path))
    assert result.returncode == 1
    assert "npm install -g @openai/codex" in result.stderr
