"""The ingress's end: a port that takes replies to the calls that it has made, and nothing else."""

import asyncio
import hmac
import itertools
import secrets
import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

import orjson

from serve_app.cluster.replies import plain, wire
from serve_app.cluster.replies.wire import FrameProtocol, ReturnAddress
from serve_app.engine.calls import Head
from serve_app.errors import DroverError, EngineLost

_GREETING_S = 30


class IncomingReply:
    """Iterating gives the body as it arrives, and then raises the error that ended it, if any."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.connection: _Connection | None = None
        self.whole = False
        """The replica has sent all that it will, and been told that it arrived."""
        self._head: Head | None = None
        self._unread: list[bytes] = []
        self._taken = 0
        self._ended = False
        self._error: DroverError | None = None
        self._changed = asyncio.Event()

    async def head(self) -> Head:
        while self._head is None:
            if self._ended:
                raise self._error or EngineLost("the engine ended without a reply")
            await self._wait()
        return self._head

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        while not self._unread:
            if self._ended:
                raise self._error or StopAsyncIteration
            await self._wait()
        data = b"".join(self._unread)
        self._unread.clear()
        self._taken += len(data)
        if self._taken >= wire.WINDOW // 4 and self.connection:
            self.connection.send(wire.TAKEN, self.number, b"%d" % self._taken)
            self._taken = 0
        return data

    def end(self, error: DroverError | None) -> None:
        if not self._ended:
            self._ended, self._error = True, error
            self._changed.set()

    def take(self, connection: "_Connection", kind: int, payload: bytes) -> None:
        if self._ended:
            return
        if self.connection and (connection is not self.connection or kind == wire.HEAD):
            # Serve sends a call again if it does not hear that a replica has accepted it.
            self.end(EngineLost("two replicas answered the request"))
            return
        self.connection = connection
        if kind == wire.BODY:
            self._unread.append(payload)
        elif kind == wire.HEAD:
            self._head = plain.from_plain(Head, orjson.loads(payload))
        elif kind == wire.END:
            self.whole = True
            connection.send(wire.RECEIVED, self.number)
            self.end(plain.error_from_plain(orjson.loads(payload)) if payload else None)
        self._changed.set()

    async def _wait(self) -> None:
        self._changed.clear()
        await self._changed.wait()


class Receiver:
    def __init__(self, host: str) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family)
        self.address = ReturnAddress(host, self._listener.getsockname()[1], secrets.token_hex(16))
        self.replies: dict[int, IncomingReply] = {}
        self.unread_tokens: dict[str, int] = {}
        """The prompt tokens that each connected replica has yet to read."""
        self.on_silence: Callable[[str], None] = lambda replica: None
        """Told of each replica whose node has stopped answering."""
        self._numbers = itertools.count(1)

    async def serve(self) -> asyncio.Server:
        return await asyncio.get_running_loop().create_server(
            lambda: _Connection(self),
            sock=self._listener,
            ssl=wire.tls(ssl.Purpose.CLIENT_AUTH),
            backlog=1024,
        )

    @contextmanager
    def expect(self) -> Iterator[IncomingReply]:
        reply = IncomingReply(next(self._numbers))
        self.replies[reply.number] = reply
        try:
            yield reply
        finally:
            del self.replies[reply.number]


class _Connection(FrameProtocol):
    def __init__(self, receiver: Receiver) -> None:
        super().__init__()
        self.replica = ""
        self._receiver = receiver
        self._greeting: bytes | None = b""
        """What has arrived of it, until it is whole and right."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._timeout = asyncio.get_running_loop().call_later(_GREETING_S, self.transport.abort)

    def data_received(self, data: bytes) -> None:
        if self._greeting is not None:
            expected = wire.GREETING + self._receiver.address.secret.encode()
            self._greeting += data
            if len(self._greeting) < len(expected):
                return
            if not hmac.compare_digest(self._greeting[: len(expected)], expected):
                self.transport.abort()
                return
            self._timeout.cancel()
            data, self._greeting = self._greeting[len(expected) :], None
        super().data_received(data)

    def frame_received(self, kind: int, number: int, payload: bytes) -> None:
        if reply := self._receiver.replies.get(number):
            reply.take(self, kind, payload)
        elif kind == wire.NAME:
            self.replica = payload.decode()
        elif kind == wire.UNREAD:
            self._receiver.unread_tokens[self.replica] = int(payload)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timeout.cancel()
        self._receiver.unread_tokens.pop(self.replica, None)
        # A process that ends closes or resets its connections. Any other error is the network's.
        if self.replica and exc and not isinstance(exc, ConnectionError):
            self._receiver.on_silence(self.replica)
        for reply in self._receiver.replies.values():
            if reply.connection is self:
                reply.end(EngineLost("the replica went away during the request"))
