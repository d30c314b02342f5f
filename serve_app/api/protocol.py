"""The interface between a protocol's folder and the rest of the API.

A protocol parses requests, and renders replies, streams and errors. Keys, queues, engines and
failover are the same for all protocols, and none of their business.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response

from serve_app.api import sse
from serve_app.api.body import Json
from serve_app.api.error_replies import error_body
from serve_app.api.generation import failover
from serve_app.api.generation.base import Generation
from serve_app.api.parsing import threads
from serve_app.api.parsing.fields import Fields
from serve_app.api.request.resources import ResourceRequest
from serve_app.api.request.service import Service
from serve_app.api.request.stages import AdmittedRequest, ApiRequest
from serve_app.config.ingress import IngressConfig
from serve_app.errors import DroverError


class Renderer(ABC):
    """Writes one generation's events in a protocol's form, as a whole reply or as a stream."""

    media_type = "text/event-stream; charset=utf-8"
    keep_alive = sse.COMMENT
    """What a stream that has been silent for a while is sent. Empty for nothing."""

    @abstractmethod
    def reply(self, events: list[Json]) -> Json:
        """The whole reply, from all of the events."""

    @abstractmethod
    def stream(self, events: list[Json]) -> bytes:
        """The next part of the stream."""

    def stream_end(self) -> bytes:
        return b""

    def stream_error(self, error: DroverError) -> bytes:
        """The last part of a stream that fails after its status line has been sent."""
        return sse.data_events([error_body(error)])


@dataclass(frozen=True, slots=True)
class Parsed:
    """What a protocol makes of a request to generate."""

    prepare: Callable[[AdmittedRequest], Awaitable[Generation]]
    """Checks the request against what the model turned out to support."""
    renderer: Callable[[Generation], Renderer]
    stream: bool


@dataclass(frozen=True, slots=True)
class Stream:
    chunks: AsyncGenerator[bytes, None]
    """Nothing reaches an engine until the first chunk is awaited."""
    renderer: Renderer


Handler = Callable[[ApiRequest, Json], Awaitable[Json | Stream]]


@dataclass(frozen=True, slots=True)
class Route:
    """A POST with a JSON body. It counts against the key's limits, and is logged."""

    path: str
    handle: Handler
    aliases: tuple[str, ...] = ()
    """More paths. Logs and metrics show the first."""


@dataclass(frozen=True, slots=True)
class InfoRoute:
    """A route that needs a key, reads no body and wakes no model."""

    path: str
    answer: Callable[..., Json | str]
    """Takes the key's `Catalog`, and the path's parameters by name. A string goes out as text."""
    methods: tuple[str, ...] = ("GET",)
    aliases: tuple[str, ...] = ()
    query: tuple[str, ...] = ()
    """The query's parameters that `answer` takes too, when they are given."""
    headers: tuple[str, ...] = ()
    """The same for headers, with `_` in place of `-`."""
    public: bool = False
    """It needs no key, and `answer` gets no `Catalog`."""


@dataclass(frozen=True, slots=True)
class ResourceRoute:
    """One method of a route that needs a key, and counts against none of its limits."""

    method: str
    path: str
    answer: Callable[[ResourceRequest], Awaitable[Json | Response]]
    aliases: tuple[str, ...] = ()


class Session(ABC):
    """What one WebSocket keeps between its requests."""

    @abstractmethod
    def intercept(self, body: Json) -> bool:
        """Sees each message as it arrives. True if it is no request, and has been dealt with."""

    @abstractmethod
    async def handle(self, request: ApiRequest, body: Json) -> Json | Stream:
        """A stream of server-sent events, each of which goes out as one message."""

    @abstractmethod
    def refuse(self, body: Json, error: DroverError) -> Json:
        """The message for a request that has failed before its stream began."""

    @abstractmethod
    def follow_up(self) -> Json | None:
        """Called whenever no request is open. Gives one of the session's own, which runs next."""

    @abstractmethod
    def notices(self) -> bytes:
        """Server-sent events that go out now, beside any request's stream."""

    @abstractmethod
    def close(self) -> None: ...


@dataclass(frozen=True, slots=True)
class SocketRoute:
    """A WebSocket on which each message is a request."""

    path: str
    open: Callable[[Service], Session]
    aliases: tuple[str, ...] = ()


AnyRoute = Route | InfoRoute | ResourceRoute | SocketRoute


@dataclass(frozen=True, slots=True)
class ApiProtocol:
    routes: tuple[AnyRoute, ...]
    render_error: Callable[[DroverError], Json] = error_body
    prefix: str | None = None
    """Unknown paths and methods under it get this protocol's errors too."""
    workers: tuple[Callable[[Service], Coroutine[Any, Any, None]], ...] = ()
    """These run for as long as an ingress replica does."""


def generating(parse: Callable[[Fields, IngressConfig], Parsed]) -> Handler:
    """The handler of a route that generates. A bad request is refused before it wakes a model."""

    async def handle(request: ApiRequest, body: Json) -> Json | Stream:
        resolved = request.resolve(body, "generate")
        fields = Fields(body, ignored=request.ignored)
        parsed = await threads.parsed(body, lambda: parse(fields, request.config))
        return await respond(await resolved.admit(), parsed)

    return handle


async def respond(request: AdmittedRequest, parsed: Parsed) -> Json | Stream:
    generation = await parsed.prepare(request)
    if parsed.stream:
        renderer = parsed.renderer(generation)
        return Stream(failover.stream(generation, renderer.stream, renderer.stream_end), renderer)
    generation, events = await failover.collect(generation)
    return parsed.renderer(generation).reply(events)
