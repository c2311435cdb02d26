"""The `node_key` that all the Macs share."""

import hashlib
from functools import lru_cache

from ..config.schema import Config
from . import SplitError


def shared_secret(config: Config) -> bytes:
    if not config.node_key:
        raise SplitError(
            "node_key is not set. Make one with `openssl rand -hex 32`, and put it in every Mac's config"
        )
    return _stretch(config.node_key)


@lru_cache(1)
def _stretch(key: str) -> bytes:
    """scrypt makes each guess costly, since a recorded handshake lets an attacker guess keys offline."""
    return hashlib.scrypt(key.encode(), salt=b"mlxd node_key", n=2**14, r=8, p=1, dklen=32)
