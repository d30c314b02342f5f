"""An engine's reply as few handle messages: each one costs far more than the bytes in it."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field

from serve_app.engine.calls import Call, Head
from serve_app.errors import DroverError

MAX_MESSAGE = 2**20
# The first token is among the first few chunks: a role event may come alone before it.
_EAGER_MESSAGES = 3


@dataclass(slots=True)
class ReplicaRequest:
    """A call, with what the router and the replica need to know beside it."""

    call: Call
    slots: int
    avoid: frozenset[str] = frozenset()
    shared: bool = False
    states: Mapping[str, str] = field(default_factory=dict)
    """The replicas that are not ready, and what they are instead."""
    window_s: float = 0.05
    waited_s: float = 0.0
    taken_by: str = ""
    """The router sets these two."""


@dataclass(frozen=True, slots=True)
class ReplyMessage:
    body: bytes
    head: Head | None = None
    error: DroverError | None = None
    last: bool = False
    replica: str = ""


class Relay:
    """Reads the engine eagerly, so that its slot comes free the moment the reply ends."""

    def __init__(self, replica: str, window_s: float) -> None:
        self._replica = replica
        self._window_s = window_s
        self._buffer = bytearray()
        self._head: Head | None = None
        self._sent = 0
        self._due = asyncio.Event()
        self._room = asyncio.Event()
        self._next_send = 0.0
        self._timer: asyncio.TimerHandle | None = None

    async def messages(
        self, reply: AbstractAsyncContextManager[tuple[Head, AsyncIterator[bytes]]]
    ) -> AsyncGenerator[ReplyMessage, None]:
        loop = asyncio.get_running_loop()
        reader = loop.create_task(self._read(reply))
        reader.add_done_callback(lambda _: self._due.set())
        try:
            while True:
                if not reader.done() and len(self._buffer) < MAX_MESSAGE:
                    await self._due.wait()
                message = self._take(reader)
                self._next_send = loop.time() + self._window_s
                yield message
                if message.last:
                    return
        finally:
            reader.cancel()

    def _take(self, reader: "asyncio.Task[DroverError | None]") -> ReplyMessage:
        self._due.clear()
        if self._timer:
            self._timer.cancel()
            self._timer = None
        body = bytes(self._buffer[:MAX_MESSAGE])
        del self._buffer[:MAX_MESSAGE]
        if self._buffer:
            self._due.set()
        self._room.set()
        head, self._head = self._head, None
        self._sent += 1
        last = reader.done() and not self._buffer
        return ReplyMessage(body, head, reader.result() if last else None, last, self._replica)

    async def _read(
        self, reply: AbstractAsyncContextManager[tuple[Head, AsyncIterator[bytes]]]
    ) -> DroverError | None:
        loop = asyncio.get_running_loop()
        try:
            async with reply as (self._head, body):
                async for chunk in body:
                    self._buffer += chunk
                    if self._sent < _EAGER_MESSAGES or loop.time() >= self._next_send:
                        self._due.set()
                    elif self._timer is None:
                        self._timer = loop.call_at(self._next_send, self._due.set)
                    while len(self._buffer) >= MAX_MESSAGE:
                        self._room.clear()
                        self._due.set()
                        await self._room.wait()
        except DroverError as error:
            return error
        return None
