import random
import resource
import shutil
import stat
import threading
import time
from types import SimpleNamespace

import mlx.core as mx
import pytest

from mlxd.protocol.commands import DiskCache
from mlxd.worker.engine.runner import entry_file
from mlxd.worker.engine.runner.disk import DiskTier
from mlxd.worker.engine.runner.store import Store
from mlxd.worker.plan.ops import EntryKey, EntryKind
from support import tiny
from support.worker import Worker, endless, random_tokens, raw

REQUEST = raw(random_tokens(random.Random(0), 600), 6, endless(temperature=0))


def serve_once(model, cache, request=REQUEST, max_bytes=10**9, **settings):
    with Worker(model, disk_cache=DiskCache(str(cache), max_bytes), **settings) as worker:
        return worker.run(request)


def files(cache):
    return sorted(cache.glob("*/*.kv"))


@pytest.mark.parametrize(("kind", "kv_bits"), [("full", None), ("window", 4), ("recurrent", None)])
def test_a_prefix_survives_a_restart_and_is_not_written_twice(tiny_model, tmp_path, kind, kv_bits):
    first = serve_once(tiny_model(kind), tmp_path, kv_bits=kv_bits)
    written = {path: path.stat().st_ino for path in files(tmp_path)}
    second = serve_once(tiny_model(kind), tmp_path, kv_bits=kv_bits)
    assert (second.tokens, second.usage.cached_tokens) == (first.tokens, 599)
    assert {path: path.stat().st_ino for path in files(tmp_path)} == written
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in tmp_path.glob("**/*"))


def test_a_model_that_was_deleted_while_loaded_leaves_no_prompts(tiny_model, tmp_path):
    model, cache = shutil.copytree(tiny_model("full"), tmp_path / "model"), tmp_path / "cache"
    with Worker(model, disk_cache=DiskCache(str(cache), 10**9)) as worker:
        shutil.rmtree(model)
        assert len(worker.run(REQUEST).tokens) == 6
    assert not list(cache.glob("*"))


@pytest.fixture(scope="module")
def filled_cache(tiny_model, tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    return serve_once(tiny_model("full"), cache), cache


def flip(offset):
    def damage(path, _):
        data = bytearray(path.read_bytes())
        data[offset] ^= 0x40
        path.write_bytes(data)

    return damage


@pytest.mark.parametrize(
    "damage",
    [
        flip(8),
        flip(200),
        flip(-100),
        lambda path, _: path.write_bytes(path.read_bytes()[:-1000]),
        lambda path, _: path.write_bytes(b""),
        lambda path, other: shutil.copy(other, path),
    ],
    ids=["version", "header", "arrays", "cut", "empty", "swapped"],
)
def test_a_bad_file_costs_a_miss_and_is_replaced(tiny_model, filled_cache, tmp_path, damage):
    first, cache = filled_cache
    shutil.copytree(cache, tmp_path, dirs_exist_ok=True)
    damage(*sorted(files(tmp_path), key=lambda path: -path.stat().st_size)[:2])
    with Worker(tiny_model("full"), disk_cache=DiskCache(str(tmp_path), 10**9)) as worker:
        second = worker.run(REQUEST)
        assert second.tokens == first.tokens and second.usage.cached_tokens <= 256
        worker.evict()
        assert worker.run(REQUEST).usage.cached_tokens == 599


def test_other_weights_or_settings_never_hit(tmp_path):
    model, cache = tiny.build("full", tmp_path / "model"), tmp_path / "cache"
    serve_once(model, cache)
    assert serve_once(model, cache, kv_bits=8).usage.cached_tokens == 0
    old = files(cache)
    tiny.build("full", model, seed=1)
    serve_once(model, cache, raw([1, 2], 1))
    (new_folder,) = {path.parent for path in files(cache)} - {path.parent for path in old}
    for path in old:
        shutil.copy(path, new_folder)
    assert serve_once(model, cache).usage.cached_tokens == 0


def test_the_size_limit_drops_the_least_recently_used(tiny_model, tmp_path):
    requests = [raw(random_tokens(random.Random(seed), 600), 1) for seed in range(6)]
    with Worker(tiny_model("full"), disk_cache=DiskCache(str(tmp_path), 1_000_000)) as worker:
        for request in requests:
            worker.run(request)
            assert sum(path.stat().st_size for path in files(tmp_path)) <= 1_000_000
        worker.evict()
        assert [worker.run(requests[index]).usage.cached_tokens for index in (-1, 0)] == [599, 0]


def test_a_disk_that_cannot_be_written_or_is_cleared_costs_only_misses(tiny_model, tmp_path):
    (tmp_path / "file").touch()
    expected = serve_once(tiny_model("full"), tmp_path / "file").tokens
    with Worker(tiny_model("full"), disk_cache=DiskCache(str(tmp_path / "cache"), 10**9)) as worker:
        worker.run(REQUEST)
        worker.evict()
        shutil.rmtree(tmp_path / "cache")
        outcome = worker.run(REQUEST)
        assert (outcome.tokens, outcome.usage.cached_tokens) == (expected, 0)
        worker.assert_accounts_balance()
    assert files(tmp_path / "cache")


def test_a_nearly_full_disk_stops_the_cache_from_growing_and_says_so(
    tiny_model, tmp_path, monkeypatch, caplog
):
    requests = [raw(random_tokens(random.Random(seed), 600), 1) for seed in range(7)]
    with Worker(tiny_model("full"), disk_cache=DiskCache(str(tmp_path), 10**9)) as worker:
        for request in requests[:4]:
            worker.run(request)
        worker.evict()
        size = sum(path.stat().st_size for path in files(tmp_path))
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**12, free=10**9))
        for request in requests[4:]:
            worker.run(request)
        worker.evict()
        assert 0.7 * size < sum(path.stat().st_size for path in files(tmp_path)) < 1.05 * size
        assert worker.run(requests[-1]).usage.cached_tokens == 599
    assert caplog.text.count("stopped growing") == 1


def test_a_passing_failure_to_read_costs_a_miss_and_not_the_entry(tiny_model, filled_cache, tmp_path):
    shutil.copytree(filled_cache[1], tmp_path, dirs_exist_ok=True)
    before, limits = (
        {path: path.stat().st_ino for path in files(tmp_path)},
        resource.getrlimit(resource.RLIMIT_NOFILE),
    )
    with Worker(tiny_model("full"), disk_cache=DiskCache(str(tmp_path), 10**9)) as worker:
        outcome = worker.submit(REQUEST)
        worker.engine.executor.pressure = lambda now: 0  # on Linux it opens a file
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))  # too many open files
        try:
            while not outcome.progress:
                worker.step()
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        worker.drain()
    assert (outcome.tokens, outcome.usage.cached_tokens) == (filled_cache[0].tokens, 0)
    assert {path: path.stat().st_ino for path in files(tmp_path)} == before


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16, mx.float32, mx.uint32])
def test_every_type_of_array_comes_back_exactly(tmp_path, dtype):
    entry, array = (
        EntryKey(EntryKind.SPAN, b"", b"1234"),
        (mx.random.uniform(shape=(1, 2, 3, 4)) * 99).astype(dtype),
    )
    stored = [[], [array, array.swapaxes(1, 2), array[:, :, :0]]]
    mx.eval(stored)
    entry_file.write(path := tmp_path / f"{entry.name}.kv", "weights", entry, stored)
    empty, arrays = entry_file.assemble(entry_file.read(path, "weights"))
    assert not empty
    assert all(a.dtype == dtype and mx.array_equal(a, b) for a, b in zip(arrays, stored[1], strict=True))


def test_requests_that_arrive_together_read_a_shared_prefix_once(tiny_model, filled_cache, tmp_path):
    shutil.copytree(filled_cache[1], tmp_path, dirs_exist_ok=True)
    with Worker(tiny_model("full"), disk_cache=DiskCache(str(tmp_path), 10**9)) as worker:
        outcomes = [worker.submit(REQUEST) for _ in range(4)]
        worker.step()
        assert 0 < worker.service.stats().prefix_bytes < 1.1 * sum(f.stat().st_size for f in files(tmp_path))
        worker.drain()
        worker.assert_accounts_balance()
    assert [outcome.usage.cached_tokens for outcome in outcomes] == [599] * 4


def test_an_entry_that_is_evicted_while_it_is_written_is_free_before_the_plan_goes_on(tmp_path):
    began, ended = threading.Event(), []

    class SlowDisk(DiskTier):
        def keep(self, key, stored, trimmed):
            began.set()
            time.sleep(0.1)
            ended.append(key)
            return super().keep(key, stored, trimmed)

    key = EntryKey(EntryKind.SPAN, b"", bytes(4))
    store = Store(SlowDisk(DiskCache(str(tmp_path), 10**9), "0" * 32, tmp_path), lambda: None)
    mx.eval(store.entries.setdefault(key, [[mx.zeros(8)]]))
    store.write([key])
    began.wait()
    store.drop([key])
    assert ended == [key]
    store.close()
