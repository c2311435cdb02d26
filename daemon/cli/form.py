"""A multipart form with one file, which is sent as it is read."""

import secrets
from collections.abc import Iterator
from typing import IO, Any


class Form:
    def __init__(self, file: IO[bytes], **fields: Any) -> None:
        self._file, self._fields, self._boundary = file, fields, secrets.token_hex(16)
        self.content_type = f"multipart/form-data; boundary={self._boundary}"

    def __iter__(self) -> Iterator[bytes]:
        opening = f"--{self._boundary}\r\nContent-Disposition: form-data; name="
        for name, value in self._fields.items():
            yield f'{opening}"{name}"\r\n\r\n{value}\r\n'.encode()
        yield f'{opening}"file"; filename="file"\r\n\r\n'.encode()
        yield from iter(lambda: self._file.read(1 << 20), b"")
        yield f"\r\n--{self._boundary}--\r\n".encode()
