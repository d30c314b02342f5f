"""What a reply connection carries: a greeting from the replica, and then frames both ways."""

import asyncio
import os
import socket
import ssl
import struct
from dataclasses import dataclass
from typing import cast

import orjson

from serve_app import errors
from serve_app.errors import DroverError

GREETING = b"drover replies 1\n"
"""The ingress's secret follows it. A change to the frames needs a new number here."""

# From the replica. NAME comes first, and it and UNREAD belong to no call.
NAME, UNREAD, HEAD, BODY, END = range(5)
# From the ingress: its client has taken this many more bytes, and the whole reply has arrived.
TAKEN, RECEIVED = range(5, 7)

WINDOW = 2**20
"""Bytes of one reply that may wait in the ingress for a slow client."""

_HEADER = struct.Struct("!BQI")
"""The kind of a frame, the number of its call, and the length of the rest."""
_ERROR_FIELDS = ("message", "code", "param", "retry_after_s")
_KEEP_ALIVE_S = 30


@dataclass(frozen=True, slots=True)
class ReturnAddress:
    """Where an ingress replica takes replies. It travels only inside Serve's own calls."""

    host: str
    port: int
    secret: str


class FrameProtocol(asyncio.Protocol):
    """Writes all the frames of one turn of the event loop together."""

    transport: asyncio.Transport

    def __init__(self) -> None:
        self._unparsed = b""
        self._unsent: list[bytes] = []

    def frame_received(self, kind: int, number: int, payload: bytes) -> None:
        raise NotImplementedError

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        # The connection outlasts pauses in traffic, during which a firewall could forget it.
        sock = transport.get_extra_info("socket")
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if hasattr(socket, "TCP_KEEPIDLE"):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEP_ALIVE_S)

    def data_received(self, data: bytes) -> None:
        data, at = self._unparsed + data, 0
        while (start := at + _HEADER.size) <= len(data):
            kind, number, length = _HEADER.unpack_from(data, at)
            if start + length > len(data):
                break
            at = start + length
            self.frame_received(kind, number, data[start:at])
        self._unparsed = data[at:]

    def send(self, kind: int, number: int, payload: bytes = b"") -> None:
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush)
        self._unsent += _HEADER.pack(kind, number, len(payload)), payload

    def _flush(self) -> None:
        frames, self._unsent = self._unsent, []
        if not self.transport.is_closing():
            self.transport.write(b"".join(frames))


def encode_error(error: DroverError) -> bytes:
    kind = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
    return orjson.dumps([kind.__name__, {name: getattr(error, name) for name in _ERROR_FIELDS}])


def decode_error(payload: bytes) -> DroverError:
    name, fields = orjson.loads(payload)
    error: DroverError = getattr(errors, name, DroverError)(fields.pop("message"))
    vars(error).update(fields)
    return error


def tls(purpose: ssl.Purpose) -> ssl.SSLContext | None:
    """A cluster that encrypts Ray's traffic gets the same for replies, with Ray's certificates."""
    if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
        return None
    context = ssl.create_default_context(purpose, cafile=os.environ["RAY_TLS_CA_CERT"])
    context.load_cert_chain(os.environ["RAY_TLS_SERVER_CERT"], os.environ["RAY_TLS_SERVER_KEY"])
    context.verify_mode = ssl.CERT_REQUIRED
    # gRPC takes certificates that newer Pythons would refuse for a missing extension.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context
