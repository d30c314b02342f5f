"""A route served over a WebSocket. Each message is one request, with a POST's limits and log."""

import asyncio
from contextlib import closing, suppress
from functools import partial

from starlette.responses import JSONResponse
from starlette.types import Message, Receive, Scope, Send
from starlette.websockets import WebSocket, WebSocketDisconnect

from serve_app.api.body import Json, parse_body
from serve_app.api.error_replies import error_body, error_headers
from serve_app.api.http.endpoint import Endpoint
from serve_app.api.http.headers import secrets_in
from serve_app.api.protocol import Route, Session, SocketRoute
from serve_app.api.request.service import Service
from serve_app.api.sse import EventParser
from serve_app.errors import DroverError, Forbidden

IDLE_S = 900
"""A connection that is silent for this long is closed, since it holds memory and a replica."""
MOST_WAITING = 32


class SocketEndpoint:
    def __init__(self, service: Service, route: SocketRoute) -> None:
        self._service, self._route = service, route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        socket = WebSocket(scope, receive, send)
        if error := self._refusal(socket):
            if "websocket.http.response" in scope.get("extensions", {}):
                refusal = JSONResponse(error_body(error), error.status, error_headers(error))
                await socket.send_denial_response(refusal)
            else:
                await socket.close(1008)
            return
        await socket.accept()
        with closing(self._route.open(self._service)) as session:
            await _Conversation(self._service, self._route.path, socket, session).run()

    def _refusal(self, socket: WebSocket) -> DroverError | None:
        try:
            self._service.keys.identify(secrets_in(dict(socket.scope["headers"])))
        except DroverError as error:
            return error
        # Browsers apply no CORS to WebSockets, so any page could use a server that has no keys.
        origin = socket.headers.get("origin")
        allowed = {each.rstrip("/") for each in self._service.config.cors_origins}
        own = origin and origin.partition("://")[2] == socket.headers.get("host")
        if origin and not own and allowed.isdisjoint((origin, "*")):
            return Forbidden("This origin is not in `cors_origins`.", code="origin_not_allowed")
        return None


class _Conversation:
    def __init__(self, service: Service, path: str, socket: WebSocket, session: Session) -> None:
        self._service, self._socket, self._session = service, socket, session
        self._route = Route(path, session.handle)
        self._waiting: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._waiting_bytes = 0
        self._left = asyncio.Event()

    async def run(self) -> None:
        reader = asyncio.create_task(self._read())
        try:
            with suppress(TimeoutError):
                while (data := await asyncio.wait_for(self._waiting.get(), IDLE_S)) is not None:
                    self._waiting_bytes -= len(data)
                    if not self._left.is_set():
                        await self._answer(data)
            with suppress(RuntimeError, WebSocketDisconnect, OSError):  # The client may be gone.
                await self._socket.close(1008 if self._left.is_set() else 1000)
        finally:
            reader.cancel()

    async def _read(self) -> None:
        """Reads on during a request, since that is how a hang-up is noticed."""
        most = self._service.config.limits.max_body
        try:
            while (message := await self._socket.receive())["type"] == "websocket.receive":
                if self._waiting.qsize() == MOST_WAITING or self._waiting_bytes > most:
                    break
                data = message.get("bytes") or (message.get("text") or "").encode()
                self._waiting_bytes += len(data)
                self._waiting.put_nowait(data)
        finally:
            self._left.set()
            self._waiting.put_nowait(None)

    async def _answer(self, data: bytes) -> None:
        unread: list[Message] = [{"type": "http.request", "body": data}]
        parser, whole = EventParser(), False

        async def receive() -> Message:
            if unread:
                return unread.pop()
            await self._left.wait()
            return {"type": "http.disconnect"}

        async def send(message: Message) -> None:
            nonlocal whole
            if message["type"] == "http.response.start":
                whole = message["status"] != 200
                return
            try:
                for event in [message["body"]] if whole else parser.feed(message["body"]):
                    await self._socket.send_text(event.decode())
            except (WebSocketDisconnect, RuntimeError) as error:
                raise OSError from error

        endpoint = Endpoint(self._service, self._route, partial(self._render_error, data))
        await endpoint(self._socket.scope, receive, send)

    def _render_error(self, data: bytes, error: DroverError) -> Json:
        try:
            body = parse_body(data, self._service.config.limits)
        except DroverError:
            body = {}
        return self._session.render_error(body, error)
