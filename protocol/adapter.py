"""What both processes know of a LoRA adapter's folder."""

from pathlib import Path

from msgspec import Struct

from .stamps import Stamps

_CONFIG, MLX_WEIGHTS, _PEFT_WEIGHTS = (
    "adapter_config.json",
    "adapters.safetensors",
    "adapter_model.safetensors",
)


class Adapter(Struct, frozen=True, order=True):
    folder: str
    version: str  # of its files, so that a retrained adapter gets a new worker
    size: int = 0  # of its weights on disk


def adapter_files(folder: Path) -> tuple[Path, Path]:
    """Its config and its weights."""
    if not folder.is_dir():
        raise ValueError(
            f"{folder} is not a folder" if folder.exists() else f"the folder {folder} is missing"
        )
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
