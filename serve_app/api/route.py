"""What a route is: a function from a request body to a reply, which knows nothing of HTTP."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass

from serve_app.api.faults import openai_error
from serve_app.api.http.body import Json
from serve_app.api.job import Job
from serve_app.api.sse import data_events
from serve_app.errors import DroverError


def _error_event(error: DroverError) -> bytes:
    return data_events([openai_error(error)])


@dataclass(frozen=True, slots=True)
class Stream:
    chunks: AsyncGenerator[bytes, None]
    """Whole server-sent events. Nothing has reached an engine until the first is awaited."""
    error_event: Callable[[DroverError], bytes] = _error_event


@dataclass(frozen=True, slots=True)
class Route:
    path: str
    handle: Callable[[Job, Json], Awaitable[Json | Stream]]
    error_body: Callable[[DroverError], Json] = openai_error
