"""A route served over a WebSocket. Each message is one request, with a POST's limits and log."""

import asyncio
from collections import deque
from contextlib import closing, suppress

import orjson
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
        self._limits = service.config.limits
        self._route = Route(path, session.handle)
        self._waiting: deque[bytes] = deque()
        self._arrived, self._left = asyncio.Event(), asyncio.Event()
        # The reader sends too, and events must go out in the order in which they were numbered.
        self._sending = asyncio.Lock()

    async def run(self) -> None:
        reader = asyncio.create_task(self._read())
        try:
            with suppress(TimeoutError, OSError):
                while not self._left.is_set():
                    await self._step()
            with suppress(RuntimeError, WebSocketDisconnect, OSError):  # The client may be gone.
                await self._socket.close(1008 if self._left.is_set() else 1000)
        finally:
            reader.cancel()

    async def _step(self) -> None:
        self._arrived.clear()
        own = self._session.follow_up()
        await self._send_notices()
        if own:
            await self._answer(orjson.dumps(own), own=True)
        elif self._waiting:
            await self._answer(self._waiting.popleft(), own=False)
        else:
            await asyncio.wait_for(self._arrived.wait(), IDLE_S)

    async def _read(self) -> None:
        """Reads on during a request, for a hang-up and for messages that can't wait."""
        try:
            with suppress(TimeoutError, OSError):
                while (message := await self._socket.receive())["type"] == "websocket.receive":
                    data = message.get("bytes") or (message.get("text") or "").encode()
                    if self._session.intercept(self._parsed(data)):
                        await self._send_notices()
                    elif self._has_room():
                        self._waiting.append(data)
                    else:
                        break
                    self._arrived.set()
        finally:
            self._left.set()
            self._arrived.set()

    def _has_room(self) -> bool:
        size = sum(map(len, self._waiting))
        return len(self._waiting) < MOST_WAITING and size <= self._limits.max_body

    async def _answer(self, data: bytes, *, own: bool) -> None:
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
            elif not whole:
                await self._send(parser.feed(message["body"]))
            elif not own:  # The client would take this error for that of its own next request.
                await self._send([message["body"]])

        def refuse(error: DroverError) -> Json:
            return self._session.refuse(self._parsed(data), error)

        await Endpoint(self._service, self._route, refuse)(self._socket.scope, receive, send)

    async def _send_notices(self) -> None:
        async with asyncio.timeout(self._limits.client_timeout_s):
            await self._send(EventParser().feed(self._session.notices()))

    async def _send(self, events: list[bytes]) -> None:
        if not events:
            return
        try:
            async with self._sending:
                for event in events:
                    await self._socket.send_text(event.decode())
        except (WebSocketDisconnect, RuntimeError) as error:
            raise OSError from error

    def _parsed(self, data: bytes) -> Json:
        """Empty for a bad message, which gets its error when its turn comes."""
        try:
            return parse_body(data, self._limits)
        except DroverError:
            return {}
