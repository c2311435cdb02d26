"""`mlxd service`."""

import os
import shutil
from pathlib import Path
from typing import Any

import click

from ..catalog.live import LiveConfig
from ..config.file import read_config
from ..home import Home
from ..node.server import secret_or_refuse
from ..service import launchctl
from ..service.job import build_plist, output_file, read_plist
from ..service.launchctl import AGENT, SYSTEM, Domain
from ..service.program import needs_permission, running_program, why_unfit
from .display import json_option, print_json, spinner, warn
from .serve import OPTIONS, anchored, given_flags, resolve

_START_SECONDS = 20
_NODE_OPTIONS = ("host", "port", "memory_budget")
_WITH_SYSTEMD = {
    "install": "systemctl --user enable --now mlxd",
    "uninstall": "systemctl --user disable --now mlxd",
    "logs": "journalctl --user -u mlxd",
} | {verb: f"systemctl --user {verb} mlxd" for verb in ("start", "stop", "restart", "status")}

_JOB_PARAMETERS = [
    click.Argument(["models"], nargs=-1, metavar="[MODEL]..."),
    click.Option(
        ["--system/--agent"],
        default=None,
        help="Run as you from boot, which needs sudo, or from login (the default on a lone Mac).",
    ),
    click.Option(["--program"], type=click.Path(exists=True, dir_okay=False), help="The `mlxd` to run."),
    click.Option(["--node"], is_flag=True, help="Run `mlxd node` in place of the server."),
    *OPTIONS,
]
_wait_option = click.option("--wait/--no-wait", default=True, help="Wait until the server listens (default).")


@click.group()
@click.pass_context
def service(context: click.Context) -> None:
    """Keep the server running in the background, under launchd."""
    # This also runs for a subcommand's --help, which without launchd should get the same answer.
    instead = _WITH_SYSTEMD.get(context.invoked_subcommand or "")
    if instead and not shutil.which("launchctl"):
        raise click.ClickException(
            "launchd is part of macOS. On Linux, copy deploy/mlxd.service from mlxd's source to "
            f"~/.config/systemd/user/ and use `{instead}`."
        )
    if instead and os.geteuid() == 0 and "SUDO_USER" in os.environ:
        raise click.ClickException(
            "Run this without sudo, so that the job is yours. It asks when it needs root."
        )


@service.command("print", params=[*_JOB_PARAMETERS])
def print_job(
    models: tuple[str, ...], system: bool | None, program: str | None, node: bool, **options: Any
) -> None:
    """Write the property list that `install` would use."""
    path = Path(os.path.abspath(program)) if program else running_program()
    command, home = _command(path, node, models, options), Home.find()
    click.echo(build_plist(command, home, _domain(system, node, home).system), nl=False)


@service.command(params=[*_JOB_PARAMETERS])
@_wait_option
def install(
    models: tuple[str, ...], system: bool | None, program: str | None, node: bool, wait: bool, **options: Any
) -> None:
    """Install and start the job, in place of any earlier one.

    The job runs `mlxd serve` with the models and options given here. Keys belong in config.toml.
    """
    path = Path(os.path.abspath(program)) if program else running_program()
    if not program and (reason := why_unfit(path)):
        raise click.ClickException(
            f"{reason}. Install mlxd with `uv tool install`, pipx or Homebrew, or pass --program."
        )
    command, home = _command(path, node, models, options), Home.find()
    domain = _domain(system, node, home)
    plist = build_plist(command, home, domain.system)
    # Downloads and mistakes belong here, in a terminal, and not in a job that launchd retries for ever.
    live = LiveConfig(home, {}, {}) if node else LiveConfig(home, *resolve(models, options))
    if node:
        secret_or_refuse(live)
    catalog = live.catalog
    for name in catalog.missing.keys() & models:
        raise click.ClickException(f"{name} cannot be loaded: {catalog.missing[name]}")
    for folder in sorted({path, home.root, *(model.checkpoint.folder for model in catalog.models.values())}):
        if needs_permission(folder):
            warn(f"macOS may hide {folder} from the job. Move it, or give the job's Python Full Disk Access.")
    _refuse_rival(home)
    (AGENT if domain.system else SYSTEM).remove()
    domain.stop()
    domain.write(plist)
    click.echo(f"Installed {domain.plist}")
    _start(domain, wait)


@service.command()
def uninstall() -> None:
    """Stop the job and remove it. Models, the config and the cache stay."""
    was = launchctl.installed()
    for domain in (AGENT, SYSTEM):
        domain.remove()
    click.echo(f"Removed {was.plist}" if was else "The service is not installed.")


@service.command()
@_wait_option
def start(wait: bool) -> None:
    """Start the job, unless it is running."""
    _start(_installed(), wait)


@service.command()
def stop() -> None:
    """Stop the job until `start`, or until the next login or boot."""
    _installed().stop()
    click.echo("Stopped.")


@service.command()
@_wait_option
def restart(wait: bool) -> None:
    """Let running replies finish, then start the job afresh."""
    domain = _installed()
    domain.stop()  # `kickstart -k` would not read the property list again
    _start(domain, wait)


@service.command()
@json_option
def status(as_json: bool) -> None:
    """Say whether the job is running. The exit status is 0 if so, and 3 if not."""
    domain = launchctl.installed()
    state = domain.state() if domain else None
    facts = {
        "installed": domain and ("system" if domain.system else "agent"),
        "plist": domain and domain.plist,
        "loaded": bool(state),
        "pid": state and state.pid,
        "last_exit": state and state.last_exit,
        "url": read_plist(domain.plist)[1].running_url() or None if domain and state else None,
    }
    if as_json:
        print_json(facts)
    elif not domain:
        click.echo("The service is not installed. See `mlxd service install --help`.")
    elif not state:
        click.echo(f"Stopped. The job is {domain.plist}")
    elif state.pid:
        click.echo(f"Running as process {state.pid}: {facts['url'] or 'not yet listening'}")
    else:
        click.echo(f"Not running: it last exited with status {state.last_exit}. See `mlxd service logs`.")
    raise SystemExit(0 if facts["pid"] else 3)


@service.command()
@click.option("-n", "--lines", type=click.IntRange(0), default=50, show_default=True, help="Per file.")
@click.option("-f", "--follow", is_flag=True, help="Keep printing new lines.")
def logs(lines: int, follow: bool) -> None:
    """Show the end of the daemon's log, and of what it last printed."""
    domain = launchctl.installed()
    home = read_plist(domain.plist)[1] if domain else Home.find()
    paths = [str(path) for path in (home.log, output_file(home)) if path.exists()]
    if not paths:
        raise click.ClickException(f"There are no logs in {home.logs} yet.")
    os.execvp("tail", ["tail", "-n", str(lines), *["-F"] * follow, *paths])


def _domain(system: bool | None, node: bool, home: Home) -> Domain:
    """macOS lets a system job connect to other Macs, but an agent only with the Local Network permission."""
    if system:
        return SYSTEM
    config = read_config(home)
    if not (node or any(table.nodes for table in (config.defaults, *config.models.values()))):
        return AGENT
    if system is None:
        return SYSTEM
    warn("An agent reaches other Macs only with the Local Network permission. A --system job needs none.")
    return AGENT


def _command(program: Path, node: bool, models: tuple[str, ...], options: dict[str, Any]) -> list[str]:
    """`mlxd serve` or `node` with the same arguments, as they must be spelt in another working directory."""
    flags = given_flags(options)
    if node and (models or flags.keys() - _NODE_OPTIONS):
        raise click.UsageError(
            "A node takes only --host, --port and --memory-budget. Its leader names the model."
        )
    command = [str(program), "node" if node else "serve", *map(anchored, models)]
    for option in (option for option in OPTIONS if option.name in flags):
        if option.is_flag:
            command += option.opts if flags[option.name] else option.secondary_opts
        else:
            command += [*option.opts, str(flags[option.name])]
    return command


def _installed() -> Domain:
    if domain := launchctl.installed():
        return domain
    raise click.ClickException("The service is not installed. Run `mlxd service install`.")


def _refuse_rival(home: Home) -> None:
    if (url := home.running_url()) and not (AGENT.state() or SYSTEM.state()):
        raise click.ClickException(f"Another mlxd is running at {url}, and the job cannot start beside it.")


def _start(domain: Domain, wait: bool) -> None:
    _, home = read_plist(domain.plist)
    _refuse_rival(home)
    home.create()  # launchd does not start a job whose log it cannot open
    output_file(home).touch(0o600)  # left to launchd, a system job's would belong to root
    domain.start()
    with spinner("Starting"):
        launchctl.wait_until(home.running_url, _START_SECONDS * wait)
    url = home.running_url()
    click.echo(f"Serving at {url}" if url else "Started.")
    if wait and not url:
        warn("The server is not listening yet. See `mlxd service status` and `mlxd service logs`.")
