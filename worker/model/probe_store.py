"""What the load-time checks found and measured, so that the next load of the same weights runs no pass."""

import hashlib
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlx.core as mx
import msgspec

from ...protocol.cache_folder import probe_prefix
from ...protocol.checkpoint import read_json, sample_digest, shard_paths
from ...protocol.commands import Load
from ..plan.spec import ModelSpec
from ..runtime.blas import load_fast_blas
from .attention.timings import Timed, Timings
from .hooks.guard import internal
from .network import Abilities

_SAMPLES = 16  # of each weight file; hashing all of it would take longer than the checks
_TIMINGS = ".attention"


class ProbeStore:
    """A result is found by the checkpoint's content, so it also serves a model that was moved or copied."""

    def __init__(self, folder: Path, settings: Load) -> None:
        # A checkpoint's own code may change unseen, and the ranks of a split must all run the same passes.
        keep = not (read_json(folder / "config.json").get("model_file") or settings.part)
        self._folder = Path(settings.checks_folder) if keep and settings.checks_folder else None
        self._prefix, self._digest = probe_prefix(folder), self._folder and _digest(folder, settings)

    def read(self) -> tuple[Abilities, ModelSpec] | None:
        return self._read("", tuple[Abilities, ModelSpec])

    def write(self, abilities: Abilities, spec: ModelSpec) -> None:
        self._write("", (abilities, spec))

    def timings(self) -> Timings:
        """The timings of attention's forms, which are saved as they are taken while the model serves."""
        return Timings(self._read(_TIMINGS, Timed), partial(self._write, _TIMINGS))

    def _read(self, suffix: str, kind: Any) -> Any:
        if not self._folder:
            return None
        for file in self._folder.glob(f"*-{self._digest}{suffix}"):
            with suppress(OSError, msgspec.DecodeError):
                checksum, _, record = file.read_bytes().partition(b" ")
                if checksum == _checksum(record):
                    return msgspec.json.decode(record, type=kind)
        return None

    def _write(self, suffix: str, value: Any) -> None:
        if self._folder:
            record = msgspec.json.encode(value)
            with suppress(OSError):
                self._folder.mkdir(exist_ok=True)
                file = self._folder / f"{self._prefix}-{self._digest}{suffix}"
                file.write_bytes(_checksum(record) + b" " + record)


def _checksum(record: bytes) -> bytes:
    return hashlib.sha256(record).hexdigest().encode()


def _code_digest() -> str:
    """Of all the source of the worker and of mlx-lm, as a patch need not change a version."""
    digest = hashlib.sha256(f"{version('mlx')} {version('mlx-lm')}".encode())
    for folder in (Path(__file__).parents[1], Path(internal("utils").__file__).parent):
        for file in sorted(folder.rglob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()


_CODE = _code_digest()  # as it was imported: an upgrade may replace the files while a spare worker waits


def _digest(folder: Path, settings: Load) -> str:
    """Covers all that the checks depend on: the checkpoint, the device, the libraries and this code."""
    device = [mx.device_info().get(key) for key in ("architecture", "device_name")], load_fast_blas()
    facts = _CODE, device, settings.kv_bits, settings.dtype, settings.context
    weights = [sample_digest(file, _SAMPLES) for file in shard_paths(folder)]
    return hashlib.sha256(repr([facts, read_json(folder / "config.json"), weights]).encode()).hexdigest()[:32]
