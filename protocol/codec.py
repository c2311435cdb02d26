"""Messages to MessagePack and back, checked against their types."""

from importlib.metadata import version
from pathlib import Path

import msgspec
import xxhash

from .commands import Command
from .events import Report


def installed_version() -> str:
    # An install from git changes the messages without changing the release number.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return f"{version('mlxd')}+{xxhash.xxh32_hexdigest(sources)}"


VERSION = installed_version()

encode = msgspec.msgpack.encode
decode_command = msgspec.msgpack.Decoder(Command).decode
decode_report = msgspec.msgpack.Decoder(Report).decode
