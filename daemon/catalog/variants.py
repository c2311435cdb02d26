"""A repository may hold one model in several precisions, each in a subfolder such as `4bit/`: its variants.

`OWNER/MODEL/4bit` names a variant. Where the root has no model, `OWNER/MODEL` names the preferred one.
"""

import re
from collections.abc import Collection
from pathlib import Path

# A pull leaves this in a revision whose root has no model. A root that was never fetched looks the same.
NO_ROOT_MODEL = ".no-root-model"
_USUAL_BITS = 4  # the precision that most conversions are published in


def variants_among(paths: Collection[str]) -> list[str]:
    """The variants in a listing of relative paths, the preferred first: the smallest of 4 bits or more."""
    if "modules.json" in paths:  # an embedder's subfolders are the stages of one model
        return []
    folders = {path.partition("/")[0] for path in paths if re.fullmatch(r"[^./][^/]*/tokenizer[^/]*", path)}
    return sorted((folder for folder in folders if f"{folder}/config.json" in paths), key=_preference)


def variants_in(folder: Path) -> list[str]:
    files = (file for each in ("modules.json", "*/config.json", "*/tokenizer*") for file in folder.glob(each))
    return [
        name for name in variants_among({str(f.relative_to(folder)) for f in files}) if name.isprintable()
    ]


def place_in_cache(folder: Path) -> tuple[Path, str] | None:
    """For a model's folder in the Hugging Face cache, its repository, and its variant or ""."""
    for snapshot, variant in ((folder, ""), (folder.parent, folder.name)):
        if snapshot.parent.name == "snapshots" and snapshot.parent.parent.name.startswith("models--"):
            return snapshot.parent.parent, variant
    return None


def _preference(variant: str) -> tuple[bool, int, str]:
    number = re.search(r"(?i)(\d+)[-_]?bit|(?:q|fp?|int)(\d+)", variant)
    bits = int(number[1] or number[2]) if number else 0
    return bits < _USUAL_BITS, abs(bits - _USUAL_BITS), variant
