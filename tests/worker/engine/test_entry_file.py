"""A cache entry's file is read back exactly, or else refused."""

from random import Random

import mlx.core as mx

from mlxd.worker.engine.runner import entry_file
from mlxd.worker.plan.ops import EntryKey, EntryKind
from support import mutations


def check_entry(random, folder):
    key, dtype = (
        EntryKey(random.choice(list(EntryKind)), b"p" * 16, b"1234"),
        random.choice([mx.bfloat16, mx.uint32]),
    )
    stored = [[mx.arange(2 * size).reshape(2, size).astype(dtype)] for size in (1, random.randrange(1, 4))]
    mx.eval(stored)
    entry_file.write(path := folder / f"{key.name}.kv", "weights", key, stored)
    written = path.read_bytes()
    path.write_bytes(damaged := mutations.mutated(random, written, [b"\0", b"\xff", b"\xff" * 4]))
    try:
        read = entry_file.assemble(entry_file.read(path, "weights"))
    except entry_file.BadEntryError:
        assert damaged != written
    else:
        assert [layer[0].tolist() for layer in read] == [layer[0].tolist() for layer in stored]
        assert entry_file.describe(path, "weights")[0] == key


def test_a_damaged_entry_is_never_misread(tmp_path):
    for seed in range(200):
        check_entry(Random(seed), tmp_path)
