"""Tells versions of files apart by their metadata. Hashing a model's weights would take seconds."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from .errors import Fault, RequestError

Stamp = tuple[int, ...]


def stamp(path: Path) -> Stamp:
    """Empty if the path cannot be reached. Any write changes a file's ctime, which no program can set."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@dataclass(frozen=True)
class Stamps:
    """Some paths as they were at one moment. A folder's stamp changes when a file comes or goes."""

    entries: tuple[tuple[Path, Stamp], ...] = ()

    @classmethod
    def of(cls, paths: Iterable[Path]) -> Self:
        return cls(tuple((path, stamp(path)) for path in paths))

    def __add__(self, other: "Stamps") -> "Stamps":
        return Stamps(self.entries + other.entries)

    @property
    def version(self) -> str:
        """It stays the same when the files' folder is renamed."""
        return hashlib.sha256(repr([each for _, each in self.entries]).encode()).hexdigest()

    def changed(self) -> Path | None:
        """The first path that is no longer as it was."""
        return next((path for path, before in self.entries if stamp(path) != before), None)

    def check(self) -> None:
        if path := self.changed():
            what = "was changed" if stamp(path) else "went missing"
            raise RequestError(f"{path} {what} while the model was using it", Fault.UNAVAILABLE)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """All that the block reads is of this version. A change replaces any error that it caused."""
        self.check()
        try:
            yield
        finally:
            self.check()
