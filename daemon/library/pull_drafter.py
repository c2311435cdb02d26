"""Fetches the drafter that is published for a model which has just been pulled."""

import re
from collections.abc import Iterator

from huggingface_hub import HfApi, ModelInfo
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RepositoryNotFoundError

from ...protocol.checkpoint import read_json
from ...protocol.drafters import drafter_kind, own_head_files, possible_kinds, why_mismatched
from ..catalog.checkpoint import Checkpoint
from ..catalog.discovery import find_models, hugging_face_cache
from ..catalog.drafter_finder import DrafterFinder, base_name
from ..config.units import format_size
from . import LibraryError, Unsuitable, hub
from .fit import why_too_large
from .names import split_name
from .pull import Report, pull
from .stored import repository_folder


def pull_drafter(name: str, model: Checkpoint, budget: int, report: Report) -> str:
    """Returns a sentence for the user, or "" if there was nothing to fetch. A failure is such a sentence."""
    config = read_json(model.folder / "config.json")
    if model.kind != "generate" or model.unsupported or why_too_large(model.memory, budget):
        return ""
    outcome = ""
    try:
        with hub.explained("Hugging Face could not be asked"):
            if own_head_files(model.folder):
                return ""
            # If the model has a drafter on disk, that one is updated, and no second one is fetched.
            owned = DrafterFinder(find_models([hugging_face_cache()]).values()).find(model).best
            for candidate in _candidates(name, model):
                found = _look_up(candidate)
                if not found or (owned and not repository_folder(found.id).exists()):
                    continue
                own = hub.read_remote_json(found.id, found.sha, "config.json")
                if drafter_kind(own) == "draft_model" or why_mismatched(own, config):
                    continue
                try:
                    pulled = pull(found.id, budget, False, report, beside=model.memory)
                    size = format_size(pulled.checkpoint.size)
                    return " ".join([f"Its drafter {found.id} ({size}) was fetched too.", *pulled.notes])
                except Unsuitable:  # a later one may be smaller
                    outcome = "Its drafter was left out, as the two would not fit in memory together."
    except LibraryError as error:
        return f"No drafter was fetched, and the model works without one. {error}"
    return outcome


def _look_up(name: str) -> ModelInfo | None:
    try:
        return HfApi().model_info(name)
    except (RepositoryNotFoundError, HFValidationError):
        return None
    except HfHubHTTPError as error:
        if error.response.status_code == 403:  # a mirror's answer for a name that it does not carry
            return None
        raise


def _candidates(name: str, model: Checkpoint) -> Iterator[str]:
    """The names that drafters are published under: the fastest kind, then the smallest and likeliest."""
    owner, base = name.partition("/")[0], base_name(split_name(name)[0])
    precisions = [f"{model.quantization_bits}bit", "4bit", "bf16"] if model.quantization_bits else ["bf16"]
    # A quantization-aware (`-qat`) model does best with its own assistant, but can use the original's.
    original = re.sub(r"(?i)[-_]qat$", "", base)
    names = {
        "mtp": [f"{each}/{base}-MTP-{bits}" for each in (owner, "mlx-community") for bits in precisions],
        "assistant": [
            *(
                f"mlx-community/{each}-assistant-{bits}"
                for each in (base, original)
                for bits in ("bf16", "4bit")
            ),
            f"google/{original}-assistant",
        ],
        "dflash": [
            f"z-lab/{each}-DFlash{ending}"
            for each in _z_lab_spellings(original)
            for ending in ("", "-b16", "-UltraChat")
        ],
    }
    yield from (f"{each}/{original}-DFlash2" for each in ("incoai", "z-lab"))
    for kind in possible_kinds(read_json(model.folder / "config.json")):
        yield from dict.fromkeys(names[kind])


def _z_lab_spellings(base: str) -> list[str]:
    """z-lab may drop `-Instruct`, and writes `gemma4` for `gemma-4` and `LLaMA3.1` for `Llama-3.1`."""
    joined = re.sub(r"^([A-Za-z]+)-(?=\d[\d.]*-)", r"\1", base).replace("Llama", "LLaMA")
    return [base, joined, re.sub(r"(?i)-instruct$", "", base)]
