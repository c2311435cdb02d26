"""What both processes know of a LoRA adapter's folder."""

from pathlib import Path

from msgspec import Struct

from .checkpoint import check_folder
from .stamps import Stamps

_CONFIG = "adapter_config.json"
MLX_WEIGHTS = "adapters.safetensors"
_PEFT_WEIGHTS = "adapter_model.safetensors"


class Adapter(Struct, frozen=True, order=True):
    folder: str
    version: str  # of its files, so that a retrained adapter gets a new worker
    size: int = 0  # of its weights on disk


def adapter_files(folder: Path) -> tuple[Path, Path]:
    """Its config and its weights."""
    check_folder(folder)
    if not (folder / _CONFIG).is_file():
        raise ValueError(f"{folder} has no {_CONFIG}")
    found = [folder / name for name in (MLX_WEIGHTS, _PEFT_WEIGHTS) if (folder / name).is_file()]
    if len(found) > 1:
        raise ValueError(f"{folder} has both {MLX_WEIGHTS} and {_PEFT_WEIGHTS}: remove one")
    if not found:
        raise ValueError(f"{folder} has no {MLX_WEIGHTS} or {_PEFT_WEIGHTS} (PyTorch's .bin cannot be read)")
    return folder / _CONFIG, found[0]


def stamp_adapter(folder: Path) -> Stamps:
    return Stamps.of(adapter_files(folder))
