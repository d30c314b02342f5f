"""An engine's reply as few handle messages: each one costs far more than the bytes in it."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AbstractAsyncContextManager

from serve_app.cluster.routing.messages import MAX_MESSAGE, ReplyMessage
from serve_app.engine.calls import Head
from serve_app.errors import DroverError

# The first token is among the first few chunks: a role event may come alone before it.
_EAGER_MESSAGES = 3


class Relay:
    """Reads the engine eagerly, so that its slot comes free the moment the reply ends."""

    def __init__(self, replica: str, window_s: float, *, buffered: bool = False) -> None:
        """Unless it is `buffered`, the first messages do not wait for the window."""
        self._replica = replica
        self._window_s = window_s
        self._buffer = bytearray()
        self._head: Head | None = None
        self._eager = 0 if buffered else _EAGER_MESSAGES
        self._due = asyncio.Event()
        self._drained = asyncio.Event()
        self._next_send = 0.0
        self._timer: asyncio.TimerHandle | None = None

    async def messages(
        self, reply: AbstractAsyncContextManager[tuple[Head, AsyncIterator[bytes]]]
    ) -> AsyncGenerator[ReplyMessage, None]:
        loop = asyncio.get_running_loop()
        self._next_send = loop.time() + self._window_s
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
        self._drained.set()
        head, self._head = self._head, None
        # Progress events come before the first token, which must still go at once.
        if self._eager > 0 and b'"prompt_progress":' not in body:
            self._eager -= 1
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
                    if self._eager > 0 or loop.time() >= self._next_send:
                        self._due.set()
                    elif self._timer is None:
                        self._timer = loop.call_at(self._next_send, self._due.set)
                    while len(self._buffer) >= MAX_MESSAGE:
                        self._drained.clear()
                        self._due.set()
                        await self._drained.wait()
        except DroverError as error:
            return error
        return None
