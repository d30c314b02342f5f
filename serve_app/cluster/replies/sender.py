"""A replica's end: one connection to each ingress replica that calls it."""

import asyncio
import logging
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager

import orjson

from serve_app.cluster.replies import plain, wire
from serve_app.cluster.replies.wire import FrameProtocol, ReturnAddress
from serve_app.engine.calls import Head
from serve_app.errors import DroverError, EngineLost

logger = logging.getLogger("drover.replica")
EngineReply = AbstractAsyncContextManager[tuple[Head, AsyncIterator[bytes]]]
_CONNECT_S = 5
_UNREAD_EVERY_S = 0.1


class _Outgoing:
    def __init__(self) -> None:
        self.waiting = 0
        """Bytes that were sent, and that the ingress's client has not taken."""
        self.received = False
        self.changed = asyncio.Event()


class _Connection(FrameProtocol):
    unsent_limit_s = 30  # This end sends enough to fill the buffers of a busy ingress.

    def __init__(self, on_lost: Callable[[], object]) -> None:
        super().__init__()
        self._on_lost = on_lost
        self._lost = False
        self._replies: dict[int, _Outgoing] = {}

    async def relay(self, number: int, reply: EngineReply) -> None:
        outgoing = self._replies[number] = _Outgoing()
        try:
            ending = b""
            try:
                async with reply as (head, body):
                    self.send(wire.HEAD, number, orjson.dumps(plain.to_plain(head)))
                    async for chunk in body:
                        self.send(wire.BODY, number, chunk)
                        outgoing.waiting += len(chunk)
                        while outgoing.waiting >= wire.WINDOW or self._lost:
                            await self._wait(outgoing)
            except DroverError as error:
                ending = orjson.dumps(plain.error_to_plain(error))
            self.send(wire.END, number, ending)
            # A replica that drains stops once its calls have ended, so this one waits.
            while not outgoing.received:
                await self._wait(outgoing)
        finally:
            self._replies.pop(number, None)

    async def _wait(self, outgoing: _Outgoing) -> None:
        if self._lost:
            raise EngineLost("the connection between the replica and the ingress was cut")
        outgoing.changed.clear()
        await outgoing.changed.wait()

    def frame_received(self, kind: int, number: int, payload: bytes) -> None:
        if outgoing := self._replies.get(number):
            if kind == wire.TAKEN:
                outgoing.waiting -= int(payload)
            elif kind == wire.RECEIVED:
                outgoing.received = True
            outgoing.changed.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost = True
        self._on_lost()
        for outgoing in self._replies.values():
            outgoing.changed.set()


class Sender:
    def __init__(self, replica: str, unread_tokens: Callable[[], int]) -> None:
        self._replica, self._unread_tokens = replica, unread_tokens
        self._connecting: dict[ReturnAddress, asyncio.Task[_Connection]] = {}
        self._connections: dict[ReturnAddress, _Connection] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._told = 0

    async def send(self, address: ReturnAddress, number: int, reply: EngineReply) -> None:
        """Returns once the ingress has all of it. Raises EngineLost if it can't get there."""
        if not (connection := self._connections.get(address)):
            if address not in self._connecting:
                self._connecting[address] = asyncio.create_task(self._connect(address))
            connection = await asyncio.shield(self._connecting[address])
        if not self._timer:
            self._look_again()
        await connection.relay(number, reply)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        for connection in self._connections.values():
            connection.transport.close()

    async def _connect(self, address: ReturnAddress) -> _Connection:
        try:
            async with asyncio.timeout(_CONNECT_S):
                transport, connection = await asyncio.get_running_loop().create_connection(
                    lambda: _Connection(lambda: self._connections.pop(address, None)),
                    address.host,
                    address.port,
                    ssl=wire.tls(ssl.Purpose.SERVER_AUTH),
                )
        except OSError as error:
            message = (
                f"the replica can't connect to the ingress at {address.host}:{address.port} "
                f"({str(error) or 'no answer'}); the cluster's nodes must reach each other's ports"
            )
            logger.warning(message)
            raise EngineLost(message, code="engine_restarting") from None
        finally:
            del self._connecting[address]
        if not transport.is_closing():
            transport.write(wire.GREETING + address.secret.encode())
            connection.send(wire.NAME, 0, self._replica.encode())
            connection.send(wire.UNREAD, 0, b"%d" % self._told)
            self._connections[address] = connection
        return connection

    def _look_again(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_UNREAD_EVERY_S, self._tell_unread)

    def _tell_unread(self) -> None:
        """Only a new call adds prompt tokens, so this stops once all have been read."""
        self._timer, unread = None, self._unread_tokens()
        if unread != self._told:
            self._told = unread
            for connection in self._connections.values():
                connection.send(wire.UNREAD, 0, b"%d" % unread)
        if unread:
            self._look_again()
