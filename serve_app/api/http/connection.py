"""One client's ASGI connection: sending, keep-alive comments, and noticing that it has left."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress

import orjson
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Send

from serve_app.api.body import Json
from serve_app.api.http.headers import ignored_header
from serve_app.api.protocol import Renderer
from serve_app.api.request.record import RequestRecord

_STREAM_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}


class Connection:
    """When the client leaves, this sets `left` and cancels the task that serves the request."""

    def __init__(
        self, receive: Receive, send: Send, record: RequestRecord, timeout_s: float
    ) -> None:
        self.left = False
        self.ignored: set[str] = set()
        self.limit_headers: Callable[[], dict[str, str]] = dict
        self.streaming = False
        """Whether a stream's status line has gone out."""
        self._receive = receive
        self._send = send
        self._record = record
        self._timeout_s = timeout_s
        self._stream_headers = _STREAM_HEADERS
        self._keep_alive = b""
        self._keepalive_s = 0.0
        self._loop = asyncio.get_running_loop()
        self._owner = asyncio.current_task()
        self._watcher: asyncio.Task[None] | None = None
        self._comment: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._written_at = 0.0
        self._writing = False

    def watch(self) -> None:
        """Starts listening for a hang-up. The body must have been read, or this would take it."""
        self._watcher = self._loop.create_task(self._wait_for_hang_up())

    def open_stream(self, renderer: Renderer, keepalive_s: float) -> None:
        """Sends nothing yet. One timer both fills silences and drops a client that won't read."""
        self._stream_headers = {"content-type": renderer.media_type} | _STREAM_HEADERS
        self._keep_alive = renderer.keep_alive
        self._keepalive_s = keepalive_s if renderer.keep_alive else 0
        self._written_at = self._loop.time()
        self._timer = self._loop.call_later(self._tick_s(), self._tick)

    def close(self) -> None:
        for pending in (self._watcher, self._comment, self._timer):
            if pending:
                pending.cancel()

    async def reply(self, status: int, body: Json, headers: Mapping[str, str]) -> None:
        data = orjson.dumps(body)
        self.close()
        own = {"content-type": "application/json", "content-length": str(len(data))}
        await self._send(self._start(status, {**own, **headers}))
        await self._send({"type": "http.response.body", "body": data})

    async def write(self, data: bytes) -> None:
        if self._comment:
            await self._comment
        self._writing, self._written_at = True, self._loop.time()
        try:
            if not self.streaming:
                self.streaming = True
                await self._send(self._start(200, self._stream_headers))
            await self._send({"type": "http.response.body", "body": data, "more_body": True})
        except OSError:
            raise ClientDisconnect from None
        self._writing = False

    async def end(self, data: bytes = b"") -> None:
        if self._comment or not self.streaming:
            await self.write(b"")
        self.close()
        await self._send({"type": "http.response.body", "body": data})

    def _start(self, status: int, headers: Mapping[str, str]) -> Message:
        headers = {**headers, **self.limit_headers()}
        pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
        request_id = self._record.request_id.encode()
        # Anthropic's SDK reads the second.
        pairs += [(b"x-request-id", request_id), (b"request-id", request_id)]
        if self.ignored:
            pairs.append((b"x-drover-ignored", ignored_header(self.ignored).encode()))
        if self._record.replica:
            pairs.append((b"x-drover-replica", self._record.replica.encode()))
        return {"type": "http.response.start", "status": status, "headers": pairs}

    async def _wait_for_hang_up(self) -> None:
        with suppress(Exception):
            while (await self._receive())["type"] != "http.disconnect":
                pass
        self._abandon()

    def _abandon(self) -> None:
        if self._owner and not self.left:
            self.left = True
            self._owner.cancel()

    def _tick_s(self) -> float:
        return min(self._keepalive_s or self._timeout_s, self._timeout_s)

    def _tick(self) -> None:
        quiet_s = self._loop.time() - self._written_at
        wait_s = self._tick_s()
        if self._writing:
            if quiet_s >= self._timeout_s:
                self._abandon()
                return
        elif quiet_s < self._keepalive_s - 0.002:
            wait_s = min(wait_s, self._keepalive_s - quiet_s)
        elif self._keepalive_s:
            start, self.streaming = not self.streaming, True
            self._writing, self._written_at = True, self._loop.time()
            self._comment = self._loop.create_task(self._send_comment(start))
        self._timer = self._loop.call_later(wait_s, self._tick)

    async def _send_comment(self, start: bool) -> None:
        try:
            if start:
                await self._send(self._start(200, self._stream_headers))
            await self._send(
                {"type": "http.response.body", "body": self._keep_alive, "more_body": True}
            )
        except OSError:
            self._abandon()
        self._writing, self._comment = False, None
