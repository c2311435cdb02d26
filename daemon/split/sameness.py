"""Whether two Macs have the same code and the same weights."""

import json
from functools import cache
from importlib.metadata import version
from pathlib import Path

import xxhash

from ...protocol import codec
from ...protocol.checkpoint import read_json, sample_digest, shard_paths
from . import SplitError

_SAMPLES = 256  # of each weight file: reading all of a large model would take minutes


@cache
def versions() -> dict[str, str]:
    """An install from git changes what a plan means without changing the release number."""
    root = Path(codec.__file__).parent.parent
    sources = [
        path for folder in ("daemon/split", "worker") for path in sorted((root / folder).rglob("*.py"))
    ]
    digest = xxhash.xxh32_hexdigest(b"".join(map(Path.read_bytes, sources)) + codec.VERSION.encode())
    return {"mlxd": f"{version('mlxd')}+{digest}", "mlx": version("mlx"), "mlx-lm": version("mlx-lm")}


def check_versions(node: str, theirs: dict[str, str]) -> None:
    for package, own in versions().items():
        if theirs.get(package) != own:
            raise SplitError(f"{node} has {package} {theirs.get(package)}, and the leader has {own}")


def digest_files(folder: Path) -> dict[str, str]:
    """Blocks. Unlike the stamps that name a disk cache, these are equal for two copies of a model."""
    try:
        config = json.dumps(read_json(folder / "config.json"), sort_keys=True)
        weights = {path.name: sample_digest(path, _SAMPLES) for path in shard_paths(folder)}
    except (OSError, ValueError) as error:
        raise SplitError(str(error)) from None
    return {"config.json": xxhash.xxh3_128_hexdigest(config.encode())} | weights


def check_files(node: str, name: str, own: dict[str, str], theirs: dict[str, str]) -> None:
    for file in (*own, *theirs):
        if own.get(file) != theirs.get(file):
            how = "differs" if file in own and file in theirs else "is missing" if file in own else "is extra"
            raise SplitError(f"{node} has another copy of {name} than the leader: its {file} {how}")
