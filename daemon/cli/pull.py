"""`mlxd pull`."""

from fnmatch import fnmatchcase
from pathlib import Path

import click
from huggingface_hub import HfApi, snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import disable_progress_bars, httpx

from ..config.checkpoint import Unusable, read_checkpoint
from ..config.units import format_size
from .display import json_option, print_json

_DESCRIPTIONS = ["*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt", "*.py"]
_WEIGHTS = ["model*.safetensors", "*/model*.safetensors", "mtp*.safetensors"]
_OTHER_RUNTIMES = ["original/*", "onnx/*", "openvino/*", "metal/*"]  # the same weights over again


@click.command()
@click.argument("name")
@click.option("--quiet", is_flag=True, help="Show only the progress bar.")
@json_option
def pull(name: str, quiet: bool, as_json: bool) -> None:
    """Download NAME, such as mlx-community/Qwen3-4B-4bit, to the Hugging Face cache.

    Run it again to resume a download, or to get the latest revision. For a gated model, set HF_TOKEN.
    """
    try:
        checkpoint = read_checkpoint(_download(name))
    except HFValidationError:
        raise click.ClickException(f"{name!r} is not a Hugging Face name, which reads OWNER/MODEL") from None
    except GatedRepoError:
        raise click.ClickException(
            f"{name} is gated: accept its terms on its page, and set HF_TOKEN"
        ) from None
    except RepositoryNotFoundError:
        raise click.ClickException(
            f"Hugging Face has no model {name}. If it is private, set HF_TOKEN"
        ) from None
    except (OSError, httpx.HTTPError) as error:
        raise click.ClickException(f"{name} could not be downloaded: {error}") from None
    except Unusable as error:
        raise click.ClickException(f"{name} cannot be served: {error}") from None
    if as_json:
        print_json({"name": name, "folder": checkpoint.folder, "size": checkpoint.size})
    elif not quiet:
        click.echo(f"{name} ({format_size(checkpoint.size)}) is in {checkpoint.folder}")


def _download(name: str) -> Path:
    files = [file.rfilename for file in HfApi().model_info(name).siblings or []]
    if not any(fnmatchcase(file, pattern) for file in files for pattern in _WEIGHTS):
        raise Unusable("it has no safetensors weights. Look for an MLX conversion of it")
    # The weights come last, so a folder that has them all is whole.
    with disable_progress_bars():
        snapshot_download(name, allow_patterns=_DESCRIPTIONS, ignore_patterns=_OTHER_RUNTIMES)
    return Path(snapshot_download(name, allow_patterns=_WEIGHTS, ignore_patterns=_OTHER_RUNTIMES))
