import re
import sys
from pathlib import Path

import pytest
from mlx_lm import models


@pytest.fixture
def edit_mlx_lm(tmp_path, monkeypatch):
    """`edit_mlx_lm(old, new)` edits a copy of the source of mlx-lm's models, or of one `file`."""
    source, copy = Path(models.__path__[0]), tmp_path / "edited"
    copy.mkdir()

    def imported():
        return [
            name
            for name in sys.modules
            if name.startswith("mlx_lm.models.") and name != "mlx_lm.models.cache"
        ]

    def edit(old, new, file="*"):
        texts = {each.name: each.read_text(encoding="utf-8") for each in source.glob(f"{file}.py")}
        whole = re.compile(re.escape(old) + r"(?!_)")  # `self.rope` is not `self.rope_theta`
        edited = {name: whole.sub(new, text) for name, text in texts.items() if whole.search(text)}
        assert edited, f"mlx-lm no longer has {old}"
        for name, text in edited.items():
            (copy / name).write_text(text, encoding="utf-8")
        monkeypatch.setattr(models, "__path__", [str(copy), str(source)])
        for name in imported():
            monkeypatch.delitem(sys.modules, name)
            monkeypatch.delattr(models, name.rpartition(".")[2], raising=False)

    yield edit
    if any(copy.iterdir()):
        for name in imported():
            del sys.modules[name]
            vars(models).pop(name.rpartition(".")[2], None)
