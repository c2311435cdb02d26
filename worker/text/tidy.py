"""Shows transformers a checkpoint's folder without what editors and macOS add to it."""

from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from ...protocol.checkpoint import LOADED_METADATA, TEMPLATES


@contextmanager
def tidied(folder: Path) -> Iterator[Path]:
    """transformers opens files by name, refuses a byte-order mark, and takes `._x.jinja` for a template.

    So an untidy folder is shown as a scratch one of links. A tidy one loads even if the disk is full.
    """
    entries = {*folder.glob("[!.]*"), *folder.glob(f"{TEMPLATES}[!.]*")} - {folder / TEMPLATES}
    marked = set(filter(_has_mark, entries))
    if not marked and not any(folder.glob(f"{TEMPLATES}.*")):
        yield folder
        return
    with TemporaryDirectory() as scratch:
        view = Path(scratch, folder.name)  # transformers keeps a checkpoint's code under its folder's name
        (view / TEMPLATES).mkdir(parents=True)
        for entry in entries:
            if entry in marked:
                (view / entry.relative_to(folder)).write_bytes(entry.read_bytes().removeprefix(BOM_UTF8))
            else:
                (view / entry.relative_to(folder)).symlink_to(entry.absolute())
        yield view


def _has_mark(path: Path) -> bool:
    if not (LOADED_METADATA.search(path.name) and path.is_file()):
        return False
    with path.open("rb") as stream:
        return stream.read(len(BOM_UTF8)) == BOM_UTF8
