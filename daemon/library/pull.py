"""Downloads one model of a repository to the Hugging Face cache, and replaces files that are damaged."""

import filecmp
import glob
import hashlib
import os
import secrets
import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import RepoFile, snapshot_download
from huggingface_hub.errors import GatedRepoError
from tqdm.auto import tqdm

from ...protocol.drafters import drafter_kind
from ..catalog.architectures import why_unsupported
from ..catalog.checkpoint import Checkpoint, Unusable, loaded_bytes, read_checkpoint
from ..catalog.discovery import hugging_face_cache
from ..catalog.variants import NO_ROOT_MODEL
from ..config.units import format_size
from . import LibraryError, Unsuitable, hub
from .child import DownloadProgress
from .fit import why_too_large
from .stored import repository_folder

_REPORT_SECONDS = 0.25
_HASH_THREADS = 4  # about what it takes for SHA-256 to keep up with a Mac's SSD

Report = Callable[[DownloadProgress], None]


@dataclass(frozen=True)
class Pulled:
    name: str  # with the variant, if one was chosen
    checkpoint: Checkpoint
    notes: list[str]  # sentences for the user


def pull(name: str, budget: int, force: bool, report: Report, beside: int = 0) -> Pulled:
    """Reports several times a second. Unless forced, it may raise `Unsuitable`, and then fetches nothing.

    For a drafter, `beside` is the memory that its target model takes.
    """
    with hub.explained(f"{name} could not be downloaded"):
        try:
            model = hub.find_model(name, budget)
            download = _Download(model, report)
            if download.missing and not force:
                _check_suitable(model, budget, beside)
            notes = download.run()
            if model.name != name:
                (download.snapshot / NO_ROOT_MODEL).touch()
                notes.append(f"{name} has the variants {', '.join(model.variants)}. {model.name} was chosen.")
            checkpoint = read_checkpoint(download.snapshot / model.variant)
        except GatedRepoError:
            raise LibraryError(f"{name} is gated: accept its terms on its page, and set HF_TOKEN") from None
        except Unusable as error:
            raise LibraryError(f"{name} cannot be served: {error}") from None
    return Pulled(model.name, checkpoint, notes)


def _check_suitable(model: hub.RemoteModel, budget: int, beside: int) -> None:
    config = model.read_config()
    is_drafter = drafter_kind(config) not in (None, "draft_model")
    reason = why_unsupported(config) if config and not is_drafter else None
    if reason := reason or why_too_large(beside + loaded_bytes(model.weight_bytes, config), budget):
        raise Unsuitable(f"{model.name} would not load: {reason}")


class _Download:
    def __init__(self, model: hub.RemoteModel, report: Report) -> None:
        self._model, self._report = model, report
        self._repository = repository_folder(model.repository)
        self.snapshot = self._repository / "snapshots" / model.commit
        self.missing = [file for file in model.files if not self._local_copy(file).exists()]
        self._total, self._completed = _size(model.files), 0

    def run(self) -> list[str]:
        """Returns a sentence for each file that was repaired."""
        self._check_disk(self.missing)
        damaged = self._find_damaged()
        self._check_disk(self.missing + damaged)
        notes = [
            f"Repaired {file.path}, which was not as published. The old file is kept as {self._keep(file)}."
            for file in damaged
        ]
        self._fetch(damaged, force=True)
        for link in (self.snapshot / file.path for file in damaged):
            if link.is_symlink() and not _linked_blob(link):  # the library leaves a link to the user's file
                link.unlink()
        # The shards come last, so a folder that has them all is whole.
        absent = [file for file in self._model.files if not (self.snapshot / file.path).exists()]
        self._fetch([file for file in absent if file.path not in self._model.shards])
        self._fetch([file for file in absent if file.path in self._model.shards])
        for file in self._model.files:  # `stored.was_altered` compares a file's time with its link's
            if (link := self.snapshot / file.path).is_symlink():
                os.utime(link, follow_symlinks=False)
        # Files were fetched by commit, which moves no reference. So `main` moves only to a whole model.
        (self._repository / "refs").mkdir(exist_ok=True)
        (self._repository / "refs/main").write_text(self._model.commit, "utf-8")
        self._report(DownloadProgress(self._model.name, self._total, self._total))
        return notes

    def _keep(self, file: RepoFile) -> Path:
        """Damage cannot be told from the user's own edit, so a file is backed up before it is replaced.

        That holds for a blob too, since a program that saves over a link writes to the blob. The file stays
        in its place meanwhile, so a repair that fails or is stopped leaves the model as it was.
        """
        local = self._local_copy(file)
        for earlier in self.snapshot.glob(f"{glob.escape(file.path)}.*.bak"):
            if earlier.is_file() and filecmp.cmp(earlier, local, shallow=False):
                return earlier
        is_blob = _linked_blob(local) or not local.is_relative_to(self.snapshot)
        source = local.resolve() if is_blob else local
        kept = self.snapshot / f"{file.path}.{time.time_ns()}.bak"
        kept.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(source, kept, follow_symlinks=False)  # the download is a new file, so this one stays
        except OSError:  # exFAT and network shares have no hard links
            # Until it is whole, the copy is named like a partial download, so that it is swept like one.
            partial = self._repository / "blobs" / f"{_listed_hash(file)}.{secrets.token_hex(4)}.incomplete"
            shutil.copyfile(source, partial, follow_symlinks=False)
            partial.rename(kept)
        return kept

    def _local_copy(self, file: RepoFile) -> Path:
        """A snapshot links to blobs, which are named by their hash. An earlier revision may have the blob."""
        link = self.snapshot / file.path
        return link if link.exists() else self._repository / "blobs" / _listed_hash(file)

    def _check_disk(self, files: list[RepoFile]) -> None:
        cache, needed = hugging_face_cache(), _size(files)
        free = shutil.disk_usage(next(folder for folder in (cache, *cache.parents) if folder.exists())).free
        if needed > free:
            raise LibraryError(
                f"{self._model.name} needs {format_size(needed)} in {cache}, and {format_size(free)} is free"
            )

    def _find_damaged(self) -> list[RepoFile]:
        present, damaged = [file for file in self._model.files if file not in self.missing], []
        with ThreadPoolExecutor(_HASH_THREADS) as threads:
            checks = [threads.submit(_is_intact, self._local_copy(file), file) for file in present]
            for file, check in zip(present, checks, strict=True):
                if self._wait(check):
                    self._completed += file.size
                else:
                    damaged.append(file)
        return damaged

    def _fetch(self, files: list[RepoFile], force: bool = False) -> None:
        if not files:
            return
        bars: list[tqdm] = []
        size = _size([file for file in files if force or file in self.missing])
        with open(os.devnull, "w", encoding="utf-8") as nowhere, ThreadPoolExecutor(1) as thread:

            class HiddenBar(tqdm):
                def __init__(self, *arguments: Any, **options: Any) -> None:
                    super().__init__(*arguments, **options | {"file": nowhere})
                    bars.append(self)

            download = thread.submit(
                snapshot_download,
                self._model.repository,
                revision=self._model.commit,
                allow_patterns=[glob.escape(file.path) for file in files],
                force_download=force,
                tqdm_class=HiddenBar,
            )
            # The library keeps one bar for the bytes that have arrived, and another for those written.
            self._wait(download, lambda: min(size, max((int(b.n) for b in bars if b.unit == "B"), default=0)))
        self._completed += size

    def _wait(self, work: Future[Any], arrived: Callable[[], int] = int) -> Any:
        while wait([work], _REPORT_SECONDS).not_done:
            self._report(DownloadProgress(self._model.name, self._completed + arrived(), self._total))
        return work.result()


def _is_intact(path: Path, file: RepoFile) -> bool:
    """A blob is named by the ETag that it was served with: SHA-256, git's id, or a mirror's plain SHA-1."""
    if path.stat().st_size != file.size:
        return False
    expected = {_listed_hash(file), _linked_blob(path)}
    hashes = [hashlib.sha1(b"blob %d\0" % file.size), hashlib.sha256(), hashlib.sha1()]
    for digest in hashes[1:] if file.lfs else hashes:
        with path.open("rb") as stream:
            if hashlib.file_digest(stream, digest.copy).hexdigest() in expected:
                return True
    return False


def _linked_blob(path: Path) -> str | None:
    return path.readlink().name if path.is_symlink() and path.readlink().parent.name == "blobs" else None


def _listed_hash(file: RepoFile) -> str:
    return file.lfs.sha256 if file.lfs else file.blob_id


def _size(files: list[RepoFile]) -> int:
    return sum(file.size for file in files)
