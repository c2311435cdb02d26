"""The command that installs an extra, from real environments that hold only mlxd's metadata."""

import subprocess
import sys
import venv
from pathlib import Path

import packaging
import pytest

from mlxd.protocol import extras

METADATA = """Name: mlxd
Version: 1
Requires-Dist: always; sys_platform == "none"
Requires-Dist: pinned==2.0; extra == "one"
Requires-Dist: loose>=1; extra == "one"
Requires-Dist: other; extra == "two"
"""
UV = "pip install --python {python} pinned==2.0 'loose>=1'"


@pytest.mark.parametrize(
    ("files", "installed", "expected"),
    [
        (["mlxd/uv-receipt.toml"], {}, f"uv {UV}"),
        ([".tools/bin/uv"], {}, f"{{root}}/.tools/bin/uv {UV}"),
        (["mlxd/pipx_metadata.json", "{site}/pip.py"], {"loose": "3"}, "pipx inject mlxd pinned==2.0"),
        (["{site}/pip.py"], {"pinned": "2.1", "loose": "1"}, "{python} -m pip install pinned==2.0"),
        ([], {"pinned": "2.0", "loose": "1"}, "None"),
    ],
)
def test_the_command_fits_the_installer_and_names_what_is_missing(tmp_path, files, installed, expected):
    venv.create(tmp_path / "mlxd", symlinks=True)
    site = tmp_path / "mlxd/lib/python{}.{}/site-packages".format(*sys.version_info)
    (site / "packaging").symlink_to(Path(packaging.__file__).parent)
    written = {name.format(site=site): "" for name in files} | {site / "mlxd-1.dist-info/METADATA": METADATA}
    for name, version in installed.items():
        written[site / f"{name}-{version}.dist-info/METADATA"] = f"Name: {name}\nVersion: {version}\n"
    for name, text in written.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text, encoding="utf-8")
    python = tmp_path / "mlxd/bin/python"
    script = f"import runpy; print(runpy.run_path({extras.__file__!r})['command_for_missing']('one'))"
    printed = subprocess.check_output([python, "-I", "-c", script], encoding="utf-8")
    assert printed.strip() == expected.format(python=python, root=tmp_path)
