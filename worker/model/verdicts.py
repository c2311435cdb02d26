"""What the load-time checks found, kept so that the next load of the same weights need not run them."""

import hashlib
import os
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import mlx.core as mx
import msgspec

from ...protocol.cache_folder import verdict_prefix
from ...protocol.commands import Load
from ..blas import load_fast_blas

_SAMPLES, _SAMPLE_BYTES = 16, 4096  # of each weight file; hashing all of it would take longer than the checks


class Verdict(msgspec.Struct):
    """Of a model that passed the checks of caches and batches. A failure may be chance, so is not kept."""

    final_norm: int | None  # its place among the candidates
    can_undo: bool


class VerdictFile:
    def __init__(self, folder: Path, settings: Load) -> None:
        # A checkpoint's own code may change unseen, and the ranks of a split must all run the same passes.
        keep = settings.checks_folder and not (settings.trust_remote_code or settings.part)
        name = f"{verdict_prefix(folder)}-{_digest(folder, settings)}" if keep else None
        self._path = Path(settings.checks_folder or "", name) if name else None

    def read(self) -> Verdict | None:
        with suppress(OSError, msgspec.DecodeError):
            return self._path and msgspec.json.decode(self._path.read_bytes(), type=Verdict)

    def write(self, verdict: Verdict) -> None:
        if self._path:
            with suppress(OSError):
                self._path.parent.mkdir(exist_ok=True)
                self._path.write_bytes(msgspec.json.encode(verdict))


def _digest(folder: Path, settings: Load) -> str:
    """Covers all that the checks depend on: the checkpoint, the libraries, the device and this code."""
    device = mx.device_info().get("architecture")
    facts = version("mlx"), version("mlx-lm"), device, load_fast_blas(), settings.kv_bits
    digest, worker = hashlib.sha256(repr(facts).encode()), Path(__file__).parents[1]
    for file in (folder / "config.json", *sorted([*worker.glob("cache/*.py"), *worker.glob("model/*.py")])):
        digest.update(file.read_bytes())
    for file in sorted(folder.glob("model*.safetensors")):
        with file.open("rb") as weights:
            size = file.stat().st_size
            for sample in range(_SAMPLES):
                digest.update(os.pread(weights.fileno(), _SAMPLE_BYTES, size * sample // _SAMPLES))
    return digest.hexdigest()[:32]
