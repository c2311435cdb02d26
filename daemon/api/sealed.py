"""A thought that the client carries, unread, to the next turn: a signature, or "encrypted" content.

This is an encoding, not encryption. The client may already write any history that it likes.
"""

from base64 import b64decode, b64encode

_MARK = "mlxd"  # four base64 digits, so the whole is base64 too


def seal(thought: str) -> str:
    return _MARK + b64encode(thought.encode()).decode()


def unseal(sealed: str) -> str:
    """Empty for what another server sealed."""
    try:
        return b64decode(sealed.removeprefix(_MARK)).decode() if sealed.startswith(_MARK) else ""
    except ValueError:
        return ""
