"""Deletes a model from the Hugging Face cache, with what mlxd has cached for it."""

import os
import shutil
from contextlib import suppress

from huggingface_hub import DeleteCacheStrategy

from ...protocol.cache_folder import labelled_model, probe_prefix
from ..home import Home
from . import LibraryError
from .stored import StoredModel, size_on_disk


def remove(model: StoredModel, home: Home) -> int:
    """Deletes every revision. Returns the bytes that they and their cached prompts took."""
    size, cache = model.size, model.repository.parent
    snapshots = [] if model.variant else model.repository.glob("snapshots/*")
    model_folders = [*model.folders, *(each for root in snapshots for each in (root, *root.glob("*/")))]
    folders, nothing = frozenset(model.folders), frozenset()
    # The Hub's library knows which blobs other repositories share. It only logs a failure.
    if model.variant:
        DeleteCacheStrategy(
            size, frozenset(model.own_blobs), nothing, nothing, folders, cache_dir=cache
        ).execute()
    else:
        DeleteCacheStrategy(size, nothing, nothing, folders, nothing, cache_dir=cache).execute()
        shutil.rmtree(cache / ".locks" / model.repository.name, ignore_errors=True)
    if left := next(filter(os.path.lexists, folders), None):
        raise LibraryError(f"{left} could not be deleted: check its permissions")
    # Cached prompts go last, because a worker that a request has just started writes them while it runs.
    for subfolder in list(home.cache.glob("*/")):
        if (weights := labelled_model(subfolder)) and model.holds(weights):
            with suppress(FileNotFoundError):  # a worker may be trimming the cache
                size += size_on_disk(subfolder)
                shutil.rmtree(subfolder)
    for folder in model_folders:
        for probe_result in list(home.checks.glob(f"{probe_prefix(folder)}-*")):
            probe_result.unlink(missing_ok=True)
    return size
