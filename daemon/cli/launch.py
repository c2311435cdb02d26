"""`mlxd launch`: the user's coding agent, pointed at the daemon by flags and environment alone."""

import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from urllib.parse import urlsplit

import click

from .client import address_options
from .ready import ready

# An agent's own instructions and tools take 10,000 to 20,000 tokens.
_COMFORTABLE_CONTEXT = 60_000
# With one of these set, Claude Code would ignore the address, or send the daemon a real key.
_OTHER_PROVIDERS = (
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_CUSTOM_HEADERS",
    "CLAUDE_CODE_USE_BEDROCK",
    "CLAUDE_CODE_USE_FOUNDRY",
    "CLAUDE_CODE_USE_VERTEX",
)
_CLAUDE_MODEL_VARIABLES = (
    "ANTHROPIC_MODEL",
    "ANTHROPIC_DEFAULT_HAIKU_MODEL",
    "ANTHROPIC_DEFAULT_OPUS_MODEL",
    "ANTHROPIC_DEFAULT_SONNET_MODEL",
    "ANTHROPIC_SMALL_FAST_MODEL",
    "CLAUDE_CODE_SUBAGENT_MODEL",
)


@dataclass(frozen=True)
class Endpoint:
    url: str
    key: str
    model: str
    context: int
    modalities: list[str]


def _claude(target: Endpoint) -> tuple[list[str], dict[str, str]]:
    preferences = {
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(_longest_reply(target)),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "ENABLE_TOOL_SEARCH": "true",  # rarely used tools then stay out of the prompt until they are needed
    }
    inherited = {name: value for name, value in os.environ.items() if name not in _OTHER_PROVIDERS}
    connection = dict.fromkeys(_CLAUDE_MODEL_VARIABLES, target.model) | {
        "ANTHROPIC_BASE_URL": target.url,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(target.context),
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
    }
    # The `env` of the user's settings files outranks the environment, and `--settings` outranks both.
    # Any user can read a command line, so the key comes through a helper.
    settings = {
        "env": connection | dict.fromkeys((*_OTHER_PROVIDERS, "ANTHROPIC_AUTH_TOKEN"), ""),
        "apiKeyHelper": 'printf %s "$MLXD_API_KEY"',
    }
    key = {"ANTHROPIC_AUTH_TOKEN": target.key, "MLXD_API_KEY": target.key}
    return ["--settings", json.dumps(settings)], preferences | inherited | connection | key


def _codex(target: Endpoint) -> tuple[list[str], dict[str, str]]:
    settings = {
        "model": target.model,
        "model_provider": "mlxd",
        "model_providers.mlxd.name": "mlxd",
        "model_providers.mlxd.base_url": f"{target.url}/v1",
        "model_providers.mlxd.env_key": "MLXD_API_KEY",
        "model_providers.mlxd.wire_api": "responses",
        "model_context_window": target.context,
        # Codex gives up when its context overflows, so it must compact while the summary still fits.
        "model_auto_compact_token_limit": target.context * 4 // 5,
    }
    # A JSON string or integer is a TOML one too.
    values = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in settings.items())
    return [word for value in values for word in ("-c", value)], {**os.environ, "MLXD_API_KEY": target.key}


def _opencode(target: Endpoint) -> tuple[list[str], dict[str, str]]:
    model = f"mlxd/{target.model}"
    description = {
        "limit": {"context": target.context, "output": _longest_reply(target)},
        "modalities": {"input": target.modalities, "output": ["text"]},
        "interleaved": {"field": "reasoning_content"},  # thoughts come back, so the prefix cache hits
    }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "mlxd",
        "options": {"baseURL": f"{target.url}/v1", "apiKey": "{env:MLXD_API_KEY}"},
        "models": {target.model: description},
    }
    try:
        own = dict(json.loads(os.environ.get("OPENCODE_CONFIG_CONTENT") or "{}"))
    except (ValueError, TypeError) as error:
        raise click.ClickException(f"OPENCODE_CONFIG_CONTENT is not a JSON object: {error}") from None
    # This outranks the user's config files. With no other provider, no agent of theirs can pick one.
    settings = own | {"model": model, "small_model": model, "enabled_providers": ["mlxd"]}
    settings["provider"] = {"mlxd": provider}
    return [], {**os.environ, "MLXD_API_KEY": target.key, "OPENCODE_CONFIG_CONTENT": json.dumps(settings)}


def _longest_reply(target: Endpoint) -> int:
    """An agent keeps this much of the context free, and compacts when the rest is full."""
    return min(32_000, target.context // 8)


def _without_proxy(url: str) -> dict[str, str]:
    """The agents would send even a loopback request, with the user's code in it, to `HTTP_PROXY`."""
    names = ("NO_PROXY", "no_proxy")
    listed = [os.environ.get(name) for name in names]
    hosts = "*" if "*" in listed else ",".join(filter(None, dict.fromkeys([*listed, urlsplit(url).hostname])))
    return dict.fromkeys(names, hosts)


_AGENTS = {
    "claude": (_claude, "@anthropic-ai/claude-code"),
    "codex": (_codex, "@openai/codex"),
    "opencode": (_opencode, "opencode-ai"),
}


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("agent", type=click.Choice(list(_AGENTS)))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@click.option("--model", help="The model to use. Needed where there are several.")
@address_options
def launch(
    agent: str, arguments: tuple[str, ...], model: str | None, url: str | None, api_key: str | None
) -> None:
    """Start Claude Code, Codex or opencode on a local model.

    As with `mlxd run`, the model is downloaded and a server started if need be. ARGUMENTS go to the agent;
    put `--` before any that mlxd would take for its own. The agent's config files are not changed.
    """
    configure, package = _AGENTS[agent]
    program = shutil.which(agent)
    if program is None:
        raise click.ClickException(f"`{agent}` is not on PATH. Install it with: npm install -g {package}")
    with ready(model, url, api_key) as (daemon, name):
        # Only a loaded model knows how much context fits in memory.
        card = daemon.choose_model(name)
        context, modalities = card["context_length"], card["architecture"]["input_modalities"]
        if context < _COMFORTABLE_CONTEXT:
            advice = f"Its context of {context:,} tokens is small for an agent, which will compact often."
            click.echo(advice, err=True)
        flags, environment = configure(
            Endpoint(daemon.url, daemon.api_key or "none", name, context, modalities)
        )
        status = _run_agent([program, *flags, *arguments], environment | _without_proxy(daemon.url))
    sys.exit(status)


def _run_agent(command: list[str], environment: dict[str, str]) -> int:
    for number in (signal.SIGINT, signal.SIGQUIT):  # the terminal sends these to the agent too
        signal.signal(number, lambda *_: None)  # the agent would inherit SIG_IGN
    with subprocess.Popen(command, env=environment) as agent:
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda number, _: agent.send_signal(number))
    return agent.returncode if agent.returncode >= 0 else 128 - agent.returncode
