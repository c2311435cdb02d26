"""A profile's LoRA adapter. Only its worker can tell whether it fits the model."""

from pathlib import Path

from ...protocol.adapter import Adapter, adapter_files, stamp_adapter
from ...protocol.stamps import Stamps
from .checkpoint import Unusable
from .deadline import read_in_time


def read_adapter(folder: Path, key: str) -> tuple[Adapter, Stamps]:
    """Also returns the paths to watch for a new version."""
    try:
        return read_in_time(_read, folder)
    except OSError as error:
        raise Unusable(f"{key}: {error.filename} cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise Unusable(f"{key}: {error}") from None


def _read(folder: Path) -> tuple[Adapter, Stamps]:
    listing, stamps = Stamps.of([folder]), stamp_adapter(folder)
    _, weights = adapter_files(folder)
    return Adapter(str(folder.resolve()), stamps.version, weights.stat().st_size), listing + stamps
