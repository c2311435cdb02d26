"""Finds a path to `mlxd` that will still be there after an upgrade or a cache clean-up."""

import os
import sys
import sysconfig
import tempfile
from pathlib import Path

_PROTECTED_FOLDERS = ("Desktop", "Documents", "Downloads")


def running_program() -> Path:
    """The `mlxd` that the user ran. Links are kept, since they are what a package manager repoints."""
    invoked = Path(os.path.abspath(sys.argv[0]))
    return upgrade_proof(invoked if invoked.name == "mlxd" else Path(sysconfig.get_path("scripts"), "mlxd"))


def upgrade_proof(program: Path) -> Path:
    """Homebrew deletes PREFIX/Cellar/NAME/VERSION on an upgrade, and repoints PREFIX/opt/NAME."""
    parts = program.parts
    if "Cellar" not in parts[:-3]:
        return program
    at = parts.index("Cellar")
    return Path(*parts[:at], "opt", parts[at + 1], *parts[at + 3 :])


def why_unfit(program: Path) -> str | None:
    """Why a job should not name `program`, if there is a reason."""
    if not (program.is_file() and os.access(program, os.X_OK)):
        return f"{program} is not a program"
    if program.is_relative_to("/nix/store"):
        return f"{program} belongs to one version, and an upgrade leaves it behind"
    real, home = program.resolve(), Path.home()
    scratch = [Path(tempfile.gettempdir()), Path("/tmp"), home / ".cache", home / "Library/Caches"]
    # uvx and `pipx run` tag their caches. The search starts above the environment, which uv tags too.
    tagged = [folder for folder in real.parents[2:] if (folder / "CACHEDIR.TAG").exists()]
    if tagged or any(real.is_relative_to(folder.resolve()) for folder in scratch):
        return f"{program} is in a cache or a temporary folder, which can be emptied at any time"
    return None


def needs_permission(path: Path) -> bool:
    """Whether macOS hides `path` from a launchd job, though Terminal can read it."""
    protected = [Path.home() / name for name in _PROTECTED_FOLDERS] + [Path("/Volumes")]
    return any(path.resolve().is_relative_to(folder.resolve()) for folder in protected)
