import shutil
from pathlib import Path

import pytest

from mlxd.worker.model import probe_store
from mlxd.worker.model.network import Network
from support.worker import Worker, raw


def records(checks):
    """Warnings and timings lie beside them, in files with a suffix."""
    return [file for file in checks.iterdir() if not file.suffix]


def serve(folder, checks, **settings):
    with Worker(folder, checks_folder=str(checks), **settings) as worker:
        spec, outcomes = worker.service.model.spec, [worker.submit(raw([5] * size, 6)) for size in (3, 20)]
        worker.drain()
    return spec.can_batch, spec.can_undo, spec.can_select, [outcome.tokens for outcome in outcomes]


@pytest.mark.parametrize(("kind", "settings"), [("full", {"kv_bits": 8}), ("window", {}), ("recurrent", {})])
def test_a_load_that_skips_the_checks_gives_the_same_model(tiny_model, tmp_path, kind, settings):
    checked = serve(tiny_model(kind), tmp_path, **settings)
    (record,) = records(tmp_path)
    written = record.stat().st_mtime_ns
    assert serve(tiny_model(kind), tmp_path, **settings) == checked
    assert record.stat().st_mtime_ns == written


def test_other_weights_a_damaged_record_and_a_failed_check_are_checked_again(tiny_model, tmp_path):
    serve(tiny_model("opaque"), tmp_path)
    serve(tiny_model("mamba"), tmp_path)  # it cannot undo a draft
    checked = serve(tiny_model("full"), tmp_path)
    (record,) = records(tmp_path)
    record.write_text(record.read_text().replace('["norm",', '["nors",'))
    assert serve(tiny_model("full"), tmp_path) == checked
    serve(tiny_model("full", seed=1), tmp_path)
    assert len(records(tmp_path)) == 2


def test_a_copy_of_a_checked_model_runs_no_pass_while_it_loads(tiny_model, tmp_path, monkeypatch):
    checks, copy = tmp_path / "checks", shutil.copytree(tiny_model("recurrent"), tmp_path / "copy")
    with Worker(tiny_model("recurrent"), checks_folder=str(checks)) as worker:
        spec = worker.service.model.spec
    monkeypatch.delattr(Network, "run")
    with Worker(copy, checks_folder=str(checks)) as worker:
        assert worker.service.model.spec == spec


def test_a_change_to_any_file_of_the_worker_voids_what_is_remembered(tmp_path, monkeypatch):
    worker = shutil.copytree(
        Path(probe_store.__file__).parents[1], tmp_path / "worker", ignore=shutil.ignore_patterns("*.pyc")
    )
    monkeypatch.setattr(probe_store, "__file__", str(worker / "model" / "probe_store.py"))
    digests = {probe_store._code_digest()}
    assert digests == {probe_store._CODE}
    for name in ("device.py", "text_model.py", "masks.py"):
        with next(worker.rglob(name)).open("a") as file:
            file.write("\n")
        digests.add(probe_store._code_digest())
    assert len(digests) == 4
