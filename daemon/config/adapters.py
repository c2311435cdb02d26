"""A profile's LoRA adapter. Only its worker can tell whether it fits the model."""

from pathlib import Path

from ...protocol.adapter import Adapter, adapter_files, stamp_adapter
from .checkpoint import Unusable
from .deadline import read_in_time


def read_adapter(folder: Path, key: str) -> Adapter:
    try:
        return read_in_time(_read, folder)
    except OSError as error:
        raise Unusable(f"{key}: {error.filename} cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise Unusable(f"{key}: {error}") from None


def _read(folder: Path) -> Adapter:
    _, weights = adapter_files(folder)
    return Adapter(str(folder.resolve()), stamp_adapter(folder), weights.stat().st_size)
