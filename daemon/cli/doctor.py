"""`mlxd doctor`. Each check says what it found and, if that is a problem, what to do about it."""

import json
import os
import platform
import re
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from importlib.metadata import version
from typing import Literal

import click

from ...protocol.cache_folder import keep_free, read_warnings
from ..catalog.budget import guess_floor
from ..catalog.catalog import Catalog
from ..catalog.formats import describe_models
from ..config.file import ConfigError, check_exposure
from ..config.schema import Config
from ..config.units import format_size
from ..home import Home
from ..mac import ON_MAC, describe_machine
from ..service import ServiceError, launchctl
from ..service.job import read_plist
from ..service.program import needs_permission
from .client import Daemon, address_options, find_daemon
from .display import describe_format, json_option, print_json, printable
from .local import Local
from .splits import check_splits, describe_part

_COLOURS = {"ok": "green", "warning": "yellow", "error": "red"}
_TRY_MLX = """
from mlxd.worker.runtime.blas import load_fast_blas
blas = load_fast_blas()
import json, mlx.core as mx
mx.eval(mx.ones((8, 8)) @ mx.ones((8, 8)))
print(json.dumps({"version": mx.__version__, "metal": mx.metal.is_available(), "blas": blas}))
"""


@dataclass(frozen=True)
class Finding:
    check: str
    level: Literal["ok", "warning", "error"]
    message: str


@click.command()
@json_option
@address_options
def doctor(as_json: bool, url: str | None, api_key: str | None) -> None:
    """Check this machine, the config, the models, the server and the service.

    The exit status is 1 if any check ends in an error.
    """
    home, daemon = Home.find(), find_daemon(url, api_key)
    node = home.running_node()
    machine = describe_machine()
    findings = [Finding("machine", "ok", machine), _mlx(), *_home(home)]
    try:
        local = Local()
        check_exposure(config := local.config)
        findings += [_config(config, home), *_dtype(machine, config), *_models(local)]
        findings += [] if daemon else [Finding("node", "ok", f"running at {node}") if node else _port(config)]
    except ConfigError as error:
        findings.append(Finding("config", "error", str(error)))
    findings += [*(_server(daemon) if daemon else ()), *_service()]
    findings = list(dict.fromkeys(findings))  # a model's last load and its server give the same warnings
    if as_json:
        print_json([asdict(finding) for finding in findings])
    else:
        for finding in findings:
            level = click.style(f"{finding.level:8}", fg=_COLOURS[finding.level])
            click.echo(f"{level} {finding.check:8} {printable(finding.message)}")
    raise SystemExit(int(any(finding.level == "error" for finding in findings)))


def _mlx() -> Finding:
    if ON_MAC and platform.machine() != "arm64":
        return Finding(
            "mlx", "error", "This Python is for Intel. MLX needs Apple silicon and an arm64 Python."
        )
    trial = subprocess.run([sys.executable, "-P", "-c", _TRY_MLX], capture_output=True, encoding="utf-8")
    if trial.returncode:
        cause = trial.stderr.strip().rpartition("\n")[2] or f"exit status {trial.returncode}"
        return Finding("mlx", "error", f"MLX does not run: {cause}")
    mlx = json.loads(trial.stdout)
    if mlx["metal"] or mlx["blas"]:
        return Finding(
            "mlx", "ok", f"{mlx['version']} on {'Metal' if mlx['metal'] else 'the CPU, with OpenBLAS'}"
        )
    advice = (
        "Metal is not available" if ON_MAC else "install OpenBLAS (libopenblas0-pthread) for fast prefill"
    )
    return Finding("mlx", "warning", f"{mlx['version']} on the CPU: {advice}")


def _home(home: Home) -> Iterator[Finding]:
    nearest = next(folder for folder in (home.root, *home.root.parents) if folder.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        yield Finding("home", "error", f"{nearest} is not a folder that you can write to. Set MLXD_HOME.")
        return
    disk = shutil.disk_usage(nearest)
    yield Finding("home", "ok", f"{home.root}, with {format_size(disk.free)} free")
    if disk.free <= keep_free(disk.total):
        yield Finding(
            "home", "warning", "The disk is nearly full, so the prompt cache on it has stopped growing."
        )


def _config(config: Config, home: Home) -> Finding:
    if not home.config.exists():
        return Finding("config", "ok", f"the defaults: there is no {home.config}")
    has_keys = config.api_keys or config.node_key
    if has_keys and home.config.stat().st_mode & 0o044 and home.root.stat().st_mode & 0o011:
        return Finding("config", "warning", f"Other users can read the keys in {home.config}: chmod 600 it.")
    return Finding("config", "ok", str(home.config))


def _dtype(machine: str, config: Config) -> Iterator[Finding]:
    if re.match(r"Apple M[12]\b", machine) and config.defaults.dtype == "auto":
        advice = 'This chip emulates bfloat16. Models may run faster with dtype = "float16" under [defaults].'
        yield Finding("dtype", "ok", advice)


def _models(local: Local) -> Iterator[Finding]:
    catalog, budget = local.catalog, local.budget
    if count := len(catalog.models):
        yield Finding(
            "models", "ok", f"{count} on this machine, and {format_size(budget)} of memory for them"
        )
    else:
        yield Finding("models", "warning", "There are none. Get one with `mlxd pull NAME`.")
    for name, model in catalog.models.items():
        need = model.load.memory_budget or guess_floor(model.weight_bytes, model.token_bytes)
        if need > budget and not model.load.split:
            yield Finding("models", "warning", f"{name} needs {format_size(need)}, which is over the budget.")
        if ON_MAC and needs_permission(model.checkpoint.folder):
            yield Finding("models", "warning", f"macOS may hide {model.checkpoint.folder} from the service.")
        for warning in read_warnings(local.home.checks, model.checkpoint.folder):
            yield Finding("models", "warning", f"{name}: {warning}")
    for ok, message in check_splits(catalog, local.config, budget):
        yield Finding("split", "ok" if ok else "error", message)
    yield from _formats(catalog)
    for problem in catalog.folder_problems:
        yield Finding("models", "warning", problem)
    for name, cause in catalog.missing.items():
        yield Finding("models", "error", f"{name} cannot be loaded: {cause}")
    for name, reason in catalog.unusable.items():
        yield Finding("models", "warning", f"{name} is not offered: {reason}")


def _formats(catalog: Catalog) -> Iterator[Finding]:
    """What each chat template shows of how its model writes."""
    loads = {name: model.load for name, model in catalog.models.items() if model.load.kind == "generate"}
    distinct = list(dict.fromkeys(loads.values()))
    infos = dict(zip(distinct, describe_models(distinct), strict=True))
    for name, load in loads.items():
        yield Finding("format", "ok", f"{name} {'; '.join(describe_format(infos[load].format))}")


def _port(config: Config) -> Finding:
    try:
        socket.create_server(
            (config.host, config.port), family=socket.AF_INET6 if ":" in config.host else socket.AF_INET
        ).close()
    except OSError as error:
        return Finding("server", "warning", f"not running, and it could not listen: {error.strerror}")
    return Finding("server", "ok", f"not running, and port {config.port} is free")


def _server(daemon: Daemon) -> Iterator[Finding]:
    try:
        status = daemon.get("/admin/status")
    except click.ClickException as error:
        yield Finding("server", "error", error.message)
        return
    yield Finding("server", "ok", f"running at {daemon.url}")
    if status["version"] != (own := version("mlxd")):
        yield Finding(
            "server", "warning", f"It is version {status['version']}, and this is {own}. Restart it."
        )
    if status["config_error"]:
        yield Finding("server", "error", f"It keeps an older config in force: {status['config_error']}")
    for card in status["models"]:
        if card["error"]:
            yield Finding("server", "error", f"{card['name']}: {card['error']}")
        for warning in (card["info"] or {}).get("warnings", ()):
            yield Finding("models", "warning", f"{card['name']}: {warning}")
        if card["name"] == card["worker"]:  # other names of the same worker would repeat its parts
            for part in card["parts"]:
                yield Finding("split", "ok", f"{card['name']} runs {describe_part(part)}")


def _service() -> Iterator[Finding]:
    if not shutil.which("launchctl"):
        return
    domain = launchctl.installed()
    if not domain:
        yield Finding("service", "ok", "not installed")
        return
    try:
        program, _ = read_plist(domain.plist)
    except ServiceError as error:
        yield Finding("service", "error", str(error))
        return
    state = domain.state()
    if not program.exists():
        yield Finding(
            "service", "error", f"Its program, {program}, is gone. Run `mlxd service install` again."
        )
    elif not state:
        yield Finding("service", "warning", "installed, but stopped. Run `mlxd service start`.")
    elif not state.pid:
        yield Finding("service", "error", f"It exits with status {state.last_exit}. See `mlxd service logs`.")
    else:
        yield Finding("service", "ok", f"running as process {state.pid}")
