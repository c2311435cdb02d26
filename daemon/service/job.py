"""The job's property list: the templates in `launchd/`, filled in for this user."""

import os
import plistlib
import pwd
from importlib.resources import files
from pathlib import Path
from typing import Any
from xml.parsers.expat import ExpatError

from ..home import Home
from . import ServiceError

# launchd gives a job none of the shell's environment, and these say where the user's models are.
_FOLDER_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME", "OMLX_MODEL_DIR")


def _template(name: str) -> dict[str, Any]:
    return plistlib.loads(files("mlxd.launchd").joinpath(name).read_bytes())


LABEL: str = _template("job.plist")["Label"]


def output_file(home: Home) -> Path:
    """Where launchd puts what the daemon prints, which is only why it could not start or go on."""
    return home.logs / "launchd.log"


def build_plist(command: list[str], home: Home, system: bool) -> bytes:
    job = _template("job.plist")
    if system:
        job |= _template("system.plist") | {"UserName": pwd.getpwuid(os.getuid()).pw_name}
    # launchd expands neither `~` nor a relative path.
    folders = {
        name: os.path.abspath(os.path.expanduser(value))
        for name in _FOLDER_VARIABLES
        if (value := os.environ.get(name))
    }
    own = {"HOME": str(Path.home()), "MLXD_HOME": str(home.root), "MLXD_SERVICE": "1"}
    job |= {
        "ProgramArguments": command,
        "EnvironmentVariables": own | folders,
        "StandardOutPath": str(output_file(home)),
        "StandardErrorPath": str(output_file(home)),
    }
    try:
        return plistlib.dumps(job, sort_keys=False)
    except ValueError as error:
        raise ServiceError(f"A path or a name cannot be written in a property list: {error}") from None


def read_plist(path: Path) -> tuple[Path, Home]:
    """The program and the home of an installed job, which need not be this shell's."""
    try:
        job = plistlib.loads(path.read_bytes())
        return Path(job["ProgramArguments"][0]), Home(Path(job["EnvironmentVariables"]["MLXD_HOME"]))
    except (ValueError, LookupError, TypeError, ExpatError):
        raise ServiceError(f"{path} is damaged. Run `mlxd service install` again.") from None
