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
    """Admits only peers that know the secret. Call it before `bind`, and stop the result at the end.

    The socket's context must have no other server.
    """
    socket.maxmsgsize = max_message_bytes  # or ZeroMQ buffers a handshake of any size, before it checks a key
    authenticator = ThreadAuthenticator(zmq.Context.shadow(socket.context.underlying))
    authenticator.start()
    authenticator.configure_curve_callback("*", _OnlyClient(_key_pair(secret, b"client")[0]))
    socket.curve_publickey, socket.curve_secretkey = _key_pair(secret, b"server")
    socket.curve_server = True
    return authenticator


def prove(socket: zmq.Socket, secret: bytes) -> None:
    """Makes a client's socket prove that it knows the secret. Call it before `connect`."""
    socket.curve_serverkey = _key_pair(secret, b"server")[0]
    socket.curve_publickey, socket.curve_secretkey = _key_pair(secret, b"client")
