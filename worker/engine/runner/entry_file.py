"""One cache entry as one file: a preamble, a MessagePack header, and the arrays' bytes."""

import math
import os
import struct
from pathlib import Path
from typing import Any, BinaryIO

import mlx.core as mx
import msgspec
import numpy as np
import xxhash

from ....protocol.cache_folder import FORMAT_VERSION
from ...model.kv.batch import Stored
from ...plan.footprint import ENTRY_OVERHEAD
from ...plan.ops import EntryKey, EntryKind

_MAGIC = b"mlxd-kv\0"
_PREAMBLE = struct.Struct("<8sIIQ")  # magic, format version, header size, header checksum
_MAX_HEADER = 1 << 20  # bytes; far more than any real header, so a damaged size allocates little
_DTYPE_NAMES = {dtype: name for name, dtype in vars(mx).items() if isinstance(dtype, mx.Dtype)}


class BadEntryError(OSError):
    """The file is damaged, of another version or of other weights."""


class _Part(msgspec.Struct, array_like=True):
    dtype: str
    shape: list[int]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * getattr(mx, self.dtype).size


class _Header(msgspec.Struct, array_like=True):
    identity: str
    kind: EntryKind
    parent: bytes
    tokens: bytes
    nbytes: int
    layers: list[list[_Part]]
    checksum: int


# Bytes as they were read, with the type and shape that the engine's thread gives them.
Unpacked = list[list[tuple[mx.array, _Part]]]


def _raw(array: Any) -> memoryview | bytes:
    view = memoryview(array)
    return view if view.c_contiguous else view.tobytes()


def entry_bytes(stored: Stored) -> int:
    return ENTRY_OVERHEAD + sum(array.nbytes for layer in stored for array in layer)


def write(path: Path, identity: str, key: EntryKey, stored: Stored) -> None:
    checksum = xxhash.xxh3_64()
    for layer in stored:
        for array in layer:
            checksum.update(_raw(array))
    layers = [[_Part(_DTYPE_NAMES[a.dtype], list(a.shape)) for a in layer] for layer in stored]
    header = msgspec.msgpack.encode(
        _Header(identity, key.kind, key.parent, key.tokens, entry_bytes(stored), layers, checksum.intdigest())
    )
    # No fsync: after a power cut the checksums find what did not reach the disk.
    partial = path.with_suffix(f".{os.getpid()}.partial")
    try:
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(_PREAMBLE.pack(_MAGIC, FORMAT_VERSION, len(header), xxhash.xxh3_64_intdigest(header)))
            file.write(header)
            file.writelines(_raw(array) for layer in stored for array in layer)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _read_header(file: BinaryIO, path: Path, identity: str) -> tuple[_Header, EntryKey]:
    magic, version, size, checksum = _PREAMBLE.unpack(file.read(_PREAMBLE.size).ljust(_PREAMBLE.size))
    if (magic, version) != (_MAGIC, FORMAT_VERSION) or size > _MAX_HEADER:
        raise BadEntryError("not an entry of this version")
    if xxhash.xxh3_64_intdigest(packed := file.read(size)) != checksum:
        raise BadEntryError("the header is damaged")
    header = msgspec.msgpack.decode(packed, type=_Header)
    key = EntryKey(header.kind, header.parent, header.tokens)
    if header.identity != identity or key.name != path.stem:
        raise BadEntryError("the entry belongs elsewhere")
    return header, key


def describe(path: Path, identity: str) -> tuple[EntryKey, int]:
    """The entry's key, and its size in memory."""
    with path.open("rb") as file:
        header, key = _read_header(file, path, identity)
    return key, header.nbytes


def read(path: Path, identity: str) -> Unpacked:
    checksum, layers = xxhash.xxh3_64(), []
    with path.open("rb") as file:
        header, _ = _read_header(file, path, identity)
        for parts in header.layers:
            layers.append([])
            for part in parts:
                checksum.update(data := file.read(part.nbytes))
                layers[-1].append((mx.array(np.frombuffer(data, np.uint8)), part))
    if checksum.intdigest() != header.checksum:
        raise BadEntryError("the arrays are damaged")
    return layers


def assemble(unpacked: Unpacked) -> Stored:
    """Call this on the engine's thread: a lazy array cannot be evaluated on another."""
    stored = [
        [raw.view(getattr(mx, part.dtype)).reshape(part.shape) for raw, part in layer] for layer in unpacked
    ]
    mx.eval(stored)
    return stored
