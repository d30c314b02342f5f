"""What a reply connection carries: a greeting from the replica, and then frames both ways."""

import asyncio
import os
import socket
import ssl
import struct
from dataclasses import dataclass
from typing import cast

GREETING = b"drover replies 1\n"
"""The ingress's secret follows it. A change to the frames needs a new number here, and a
new `PROTOCOL`. HEAD holds plain data as JSON, as does an END that is an error."""

# From the replica. NAME comes first, and it and UNREAD belong to no call.
NAME, UNREAD, HEAD, BODY, END = range(5)
# From the ingress: its client has taken this many more bytes, and the whole reply has arrived.
TAKEN, RECEIVED = range(5, 7)

WINDOW = 2**20
"""Bytes of one reply that may wait in the ingress for a slow client."""

_HEADER = struct.Struct("!BQI")
"""The kind of a frame, the number of its call, and the length of the rest."""
# The kernel ends an idle connection whose other end has been silent for five seconds. A busy
# process is not taken for silent, since its kernel still answers. TCP_KEEPALIVE is macOS's name.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 2, "TCP_KEEPALIVE": 2, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": 3}


@dataclass(frozen=True, slots=True)
class ReturnAddress:
    """Where an ingress replica takes replies. It travels only inside Serve's own calls."""

    host: str
    port: int
    secret: str


class FrameProtocol(asyncio.Protocol):
    """Writes all the frames of one turn of the event loop together."""

    transport: asyncio.Transport
    unsent_limit_s = 5
    """How long data may wait for the other end, be that silent or only not reading."""

    def __init__(self) -> None:
        self._unparsed = b""
        self._unsent: list[bytes] = []

    def frame_received(self, kind: int, number: int, payload: bytes) -> None:
        raise NotImplementedError

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        sock = transport.get_extra_info("socket")
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in (_KEEP_ALIVE | {"TCP_USER_TIMEOUT": self.unsent_limit_s * 1000}).items():
            if hasattr(socket, name):
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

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
