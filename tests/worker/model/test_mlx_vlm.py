"""The families that come from mlx-vlm, an optional extra. `test_zoo.py` judges their results."""

import codecs
import json
import shutil

import pytest

from mlxd.daemon.catalog.architectures import why_unsupported
from mlxd.protocol import extras
from mlxd.protocol.commands import Load
from mlxd.protocol.events import Channel
from mlxd.protocol.generation import Chat, Constraint, Generation, Message, Sampling, Thinking
from mlxd.worker.model import loading
from support import zoo
from support.worker import Worker


def test_without_the_extra_the_reason_names_the_command(monkeypatch):
    monkeypatch.setattr(extras, "requires", lambda name: ['mlx-vlm==0.0.1; extra == "vlm"'])
    assert " mlx-vlm==0.0.1`" in why_unsupported({"model_type": "glm5_next"})


def test_an_untidy_folder_is_served_with_a_budget_and_a_schema_and_its_code_never_runs(tmp_path):
    folder = zoo.build("glm5_next", tmp_path)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')", encoding="utf-8")
    config = json.loads((folder / "config.json").read_bytes())
    config["auto_map"] = dict.fromkeys(("AutoConfig", "AutoModel", "AutoProcessor"), "own.Code")
    (folder / "config.json").write_bytes(codecs.BOM_UTF8 + json.dumps(config).encode())
    shutil.copy(folder / "model.safetensors", folder / "backup.safetensors")
    request = Generation(
        Chat((Message("user", "Hi"),)),
        Sampling(seed=1),
        thinking=Thinking(enabled=True, budget=4),
        constraint=Constraint("json_schema", json.dumps({"enum": [{"ready": True}]})),
        max_tokens=80,
    )
    with Worker(folder) as worker:
        outcome = worker.run(request)
    content = "".join(text for channel, text in outcome.pieces if channel == Channel.CONTENT)
    assert json.loads(content) == {"ready": True}

    (folder / "config.json").write_text(json.dumps(config | {"model_file": "own.py"}), encoding="utf-8")
    with pytest.raises(ValueError, match="trust_remote_code"):
        loading.load(Load(str(folder)))
    assert not (tmp_path / "ran").exists()
