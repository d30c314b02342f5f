"""HTTP to llama-server over its Unix socket.

Every token passes through here, and it needs two things that client libraries do not offer:
a half-closed connection to learn when the engine has dropped a call, and a retry when the
engine's short listen queue is full. Each call has its own connection, which costs microseconds.
"""

import asyncio
import re
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self, cast

import orjson

from serve_app.engine.process.pacing import pacer
from serve_app.errors import DroverError, EngineLost

_HIGH_WATER = 65536
_EAGER_PIECES = 3
"""The first token is among them: a role event may come alone before it."""
_FAST_BYTES = 32768
"""An engine that writes this much between two reads could fill the socket while it rests."""
_TAIL_BYTES = 2048
_MAX_REFUSALS = 200
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)")


class Exchange(asyncio.Protocol):
    """One request and its reply. Iterating gives the body as it arrives."""

    def __init__(self, on_end: Callable[["Exchange"], None] | None = None) -> None:
        self.status = 0
        self.complete = False
        self.ended = False
        """The engine is done with it: the reply is complete, or the connection is closed."""
        self.abandoned = False
        self.error: DroverError | None = None
        """Set it to have this raised if the reply is cut."""
        self.pieces = 0
        """How many times part of the body has arrived."""
        self.tail: bytes | None = None
        """Set it to b"" to have the end of the body kept here."""
        self.on_data: Callable[[bytes], None] | None = None
        """Gets each part of the body as it arrives, however slow the reader is."""
        self.window_s = 0.0
        """Set it to have the tokens after the first gathered for up to this long."""
        self._eager = _EAGER_PIECES
        self._resting_fd: int | None = None
        self._callbacks = [on_end] if on_end else []
        self._transport: asyncio.Transport | None = None
        self._changed = asyncio.Event()
        self._unparsed = b""
        self._unread = b""
        self._chunked = False
        self._bytes_left = 0
        self._paused = False
        self._never_read = False

    @property
    def waiting(self) -> bool:
        """Whether it waits for the engine, as opposed to waiting for a slow reader."""
        return not self.ended and not self._paused

    def on_end(self, callback: Callable[["Exchange"], None]) -> None:
        """Have `callback` run when the exchange ends, before those that were added earlier."""
        self._callbacks.append(callback)

    async def head(self) -> int:
        while not self.status:
            await self._wait_for_data()
        return self.status

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        while not self._unread:
            if self.complete:
                raise StopAsyncIteration
            await self._wait_for_data()
        data, self._unread = self._unread, b""
        if self._paused and self._transport and not self.ended:
            self._paused = False
            self._transport.resume_reading()
        return data

    def abandon(self) -> None:
        """Hang up, so that the engine stops working on the request.

        Before the reply has begun, the slot is still in use, so only our side is closed. The
        exchange then ends when the engine hangs up too, writes any of the body, or is stopped.
        """
        if self.ended:
            return
        self.abandoned = True
        transport = self._transport
        if transport and not self.pieces and not transport.get_write_buffer_size():
            with suppress(OSError):
                transport.write_eof()
                return
        # Once a reply is under way, the engine's next write fails and it stops there.
        self.close()

    def half_close(self) -> None:
        """Have the engine stop, and go on reading. The exchange ends once it has noticed."""
        if self._transport and not self.ended:
            with suppress(OSError):
                self._transport.write_eof()

    def close(self) -> None:
        if self.ended:
            return
        self.ended = True
        if self._resting_fd is not None:
            pacer().wake(self._resting_fd)
        if self._transport:
            self._transport.abort()
        self._changed.set()
        while self._callbacks:
            self._callbacks.pop()(self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if self.ended:
            self._transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        # A Unix socket is reset, not just closed, when its peer goes without reading the request.
        self._never_read = isinstance(exc, ConnectionError) and not self.status
        self.close()

    def data_received(self, data: bytes) -> None:
        if self._unparsed:
            data, self._unparsed = self._unparsed + data, b""
        if not self.status:
            head, found, body = data.partition(b"\r\n\r\n")
            if not found:
                self._unparsed = data
                return
            self._read_head(head.lower())
            data = body
        if self._chunked:
            data = self._unchunk(data)
        else:
            self._bytes_left -= len(data)
            self.complete = self._bytes_left <= 0
        if data:
            self.pieces += 1
            self._unread += data
            if self.tail is not None:
                self.tail = (self.tail + data)[-_TAIL_BYTES:]
            if self.on_data and not (self.complete or self.abandoned):
                self.on_data(data)
        if self.complete or (data and self.abandoned):
            self.close()
            return
        if len(self._unread) >= _HIGH_WATER and self._transport and not self._paused:
            self._paused = True
            self._transport.pause_reading()
        elif self.window_s and data and b'"prompt_progress":' not in data:
            self._eager -= 1
            if self._eager <= 0 and len(data) < _FAST_BYTES and self._transport:
                self._rest(self._transport)
        self._changed.set()

    def _rest(self, transport: asyncio.Transport) -> None:
        if self._resting_fd is None and not self._paused:
            transport.pause_reading()
            self._resting_fd = fd = transport.get_extra_info("socket").fileno()
            pacer().rest(fd, self.window_s, self._end_rest)

    def _end_rest(self) -> None:
        self._resting_fd = None
        if self._transport and not self.ended and not self._paused:
            self._transport.resume_reading()

    def _read_head(self, head: bytes) -> None:
        self.status = int(head[9:12])
        self._chunked = b"\r\ntransfer-encoding: chunked" in head
        if not self._chunked and (length := _LENGTH.search(head)):
            self._bytes_left = int(length[1])

    def _unchunk(self, data: bytes) -> bytes:
        parts = []
        at, end = 0, len(data)
        while at < end:
            if not self._bytes_left:
                # The search starts past the line end that closes the chunk before.
                line_end = data.find(b"\r\n", at + 1)
                if line_end < 0:
                    self._unparsed = data[at:]
                    break
                self._bytes_left = int(data[at:line_end], 16)
                if not self._bytes_left:
                    self.complete = True
                    break
                at = line_end + 2
            part = data[at : at + self._bytes_left]
            parts.append(part)
            at += len(part)
            self._bytes_left -= len(part)
        return b"".join(parts)

    async def _wait_for_data(self) -> None:
        if self.ended and self.error:
            raise self.error
        if self._never_read:
            message = "the engine stopped before it took the request"
            raise EngineLost(message, code="engine_restarting", retry_after_s=1)
        if self.ended:
            raise EngineLost("the engine stopped before it finished the reply")
        self._changed.clear()
        await self._changed.wait()


class Client:
    def __init__(self, address: str) -> None:
        self._address = address

    async def send(self, exchange: Exchange, path: str, body: bytes | None) -> None:
        """POST the body, or GET without one. An OSError means that the engine got nothing."""
        request = (
            b"%s %s HTTP/1.1\r\nHost: engine\r\nConnection: close\r\n"
            b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%s"
        ) % (b"GET" if body is None else b"POST", path.encode(), len(body or b""), body or b"")
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.setblocking(False)
            await self._connect(sock, exchange)
            # Sent before the transport exists, so that the engine works while that is set up.
            sent = sock.send(request)
        except BaseException:
            sock.close()
            raise
        loop = asyncio.get_running_loop()
        transport, _ = await loop.create_unix_connection(lambda: exchange, sock=sock)
        if sent < len(request) and not exchange.ended:
            transport.write(memoryview(request)[sent:])

    async def fetch(self, path: str, body: Any = None) -> tuple[int, bytes]:
        """A whole small reply, for Drover's own calls. Raises EngineLost."""
        exchange = Exchange()
        try:
            await self.send(exchange, path, None if body is None else orjson.dumps(body))
            return await exchange.head(), b"".join([piece async for piece in exchange])
        except OSError as error:
            raise EngineLost(f"the engine does not answer: {error.strerror}") from None
        finally:
            exchange.close()

    async def _connect(self, sock: socket.socket, exchange: Exchange) -> None:
        refusals = 0
        while not exchange.ended:
            try:
                return sock.connect(self._address)
            except BlockingIOError:
                pass
            except ConnectionRefusedError:
                # On macOS this also means a full queue. If the engine has died, the wait lets
                # its exit be noticed, which ends the exchange.
                if (refusals := refusals + 1) > _MAX_REFUSALS:
                    raise
            await asyncio.sleep(0.002)
        raise ConnectionAbortedError
