"""ZeroMQ sockets between Macs. CURVE encrypts them, and each end proves that it knows a shared secret."""

import hmac

import zmq
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils import z85


def _key_pair(secret: bytes, role: bytes) -> tuple[bytes, bytes]:
    private = z85.encode(hmac.digest(secret, role, "sha256"))
    return zmq.curve_public(private), private


class _OnlyClient:
    def __init__(self, public: bytes) -> None:
        self._public = public

    def callback(self, domain: str, key: bytes) -> bool:
        return hmac.compare_digest(key, self._public)


def guard(socket: zmq.Socket, secret: bytes, max_message_bytes: int) -> ThreadAuthenticator:
    """Call before `bind`, on a socket whose context has no other server. Stop the result at the end."""
    socket.maxmsgsize = max_message_bytes  # or ZeroMQ buffers a handshake of any size, before it checks a key
    authenticator = ThreadAuthenticator(zmq.Context.shadow(socket.context.underlying))
    authenticator.start()
    authenticator.configure_curve_callback("*", _OnlyClient(_key_pair(secret, b"client")[0]))
    socket.curve_publickey, socket.curve_secretkey = _key_pair(secret, b"server")
    socket.curve_server = True
    return authenticator


def prove(socket: zmq.Socket, secret: bytes) -> None:
    """Call before `connect`."""
    socket.curve_serverkey = _key_pair(secret, b"server")[0]
    socket.curve_publickey, socket.curve_secretkey = _key_pair(secret, b"client")
