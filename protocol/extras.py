"""Whether one of mlxd's optional extras is installed, and the command that installs it here."""

import shlex
import sys
from importlib.metadata import distributions, requires
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import Requirement


def command_for_missing(extra: str) -> str | None:
    """None if all of the extra's packages are installed, in versions that it allows.

    The command names the packages, as `mlxd[extra]` would need the source that mlxd was built from.
    """
    missing = [
        f"{each.name}{each.specifier}"
        for each in map(Requirement, requires("mlxd") or ())
        if each.marker
        and each.marker.evaluate({"extra": extra})
        and not any(found.version in each.specifier for found in distributions(name=each.name))
    ]
    return shlex.join([*_installer(Path(sys.prefix)), *missing]) if missing else None


def _installer(environment: Path) -> list[str]:
    if (environment / "pipx_metadata.json").exists():
        return ["pipx", "inject", environment.name]
    if find_spec("pip"):  # as in Homebrew's environment
        return [sys.executable, "-m", "pip", "install"]
    # uv makes environments with no pip, for `uv tool install` and for `./run`, which has a uv of its own.
    own_uv = environment.parent / ".tools/bin/uv"
    return [str(own_uv) if own_uv.exists() else "uv", "pip", "install", "--python", sys.executable]
