"""Responses that are generated after their request has been answered, by any ingress replica."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import orjson

from serve_app.api import sse
from serve_app.api.body import Json
from serve_app.api.http.inside import call_inside
from serve_app.api.parsing.fields import Fields
from serve_app.api.protocol import Renderer, Route, Stream
from serve_app.api.protocols.openai.responses.renderer import error_event, new_response
from serve_app.api.protocols.openai.responses.request import ResponseRequest
from serve_app.api.protocols.openai.responses.turn import Turn
from serve_app.api.request.leased import work_through
from serve_app.api.request.periodic import run_with_step
from serve_app.api.request.service import Service
from serve_app.api.request.stages import ApiRequest, ResolvedRequest
from serve_app.database.rows import Lease
from serve_app.errors import TOKENS_USED_UP, DroverError, StorageDown, TooManyRequests, Unauthorized

if TYPE_CHECKING:
    from serve_app.database.responses import ResponseStore

AT_ONCE = 64
"""In one ingress replica."""
MOST_WAITING = 1000
"""Of one key."""
EVENTS_S = 0.1
"""How often a stream's events are saved, and looked for."""
_INTERRUPTED = "The generation was lost after its stream had begun. Send the request again."


async def enqueue(
    request: ResolvedRequest, turn: Turn, asked: ResponseRequest, *, stream: bool
) -> Json | Stream:
    store, owner = turn.store, request.key.tenant
    assert store
    if await store.unfinished(owner) >= MOST_WAITING:
        raise TooManyRequests(
            f"This API key has {MOST_WAITING} responses waiting. Let some of them end.",
            code="queue_full",
            retry_after_s=5,
        )
    queued = new_response(request.name, asked.repeated | {"background": True, "status": "queued"})
    settings = {name: value for name, value in turn.fields.values.items() if name != "input"}
    more = {"model": request.model.name, "previous_response_id": turn.previous_id}
    await turn.keep(queued, settings | more)
    store.added.set()
    if not stream:
        return queued
    request.cleanup.close()  # The generation needs the key's place more than its reader does.
    return Stream(follow(store, owner, queued["id"], -1), _Replay())


async def follow(
    store: "ResponseStore", owner: str, response_id: str, after: int
) -> AsyncGenerator[bytes, None]:
    """A stream's events from the one that follows number `after`, until the response has ended."""
    ended = False
    while True:
        if events := [orjson.loads(each) for each in await store.events(response_id, after)]:
            after = events[-1]["sequence_number"]
            yield sse.named_events(events)
        elif ended:
            return
        else:
            found = await store.get(owner, response_id)
            if not (ended := not found or found.finished):
                await asyncio.sleep(EVENTS_S)


class _Replay(Renderer):
    def reply(self, events: list[Json]) -> Json:
        return dict(events[-1]["response"])

    def stream(self, events: list[Json]) -> bytes:
        return sse.named_events(events)

    def stream_error(self, error: DroverError) -> bytes:
        return self.stream([{"type": "error", "sequence_number": 0} | error_event(error)])


async def work(service: Service) -> None:
    if service.storage:
        store = service.storage.responses
        await work_through(store, partial(_run, service, store), AT_ONCE)


async def _run(service: Service, store: "ResponseStore", lease: Lease) -> None:
    if not (found := await store.work(lease)):
        return None
    body, response = found
    route = Route("/v1/responses", partial(_generate, store, lease, response))
    while True:
        if await store.event_count(lease.id):
            # Its readers have seen text that a second attempt would not repeat.
            return await _fail(store, lease, response, "server_error", _INTERRUPTED)
        try:
            # The request that queued it has counted against the rate.
            key = replace(service.keys.owner(lease.owner), requests_per_minute=None)
        except Unauthorized as error:
            if service.keys.file_is_unusable():
                raise  # A key file that is broken will be mended.
            return await _fail(store, lease, response, "server_error", error.message)
        reply = await call_inside(service, route, key, orjson.dumps(body), batch=False)
        if reply.status == 200:
            return None
        code, message = (orjson.loads(reply.body)["error"][name] for name in ("code", "message"))
        if code == StorageDown.code:
            raise StorageDown(message)
        if code == TOKENS_USED_UP:
            return await _fail(store, lease, response, "rate_limit_exceeded", message)
        if "retry-after" not in reply.headers:
            code = "server_error" if reply.status >= 500 else "invalid_prompt"
            return await _fail(store, lease, response, code, message)
        await asyncio.sleep(float(reply.headers["retry-after"]))


async def _generate(
    store: "ResponseStore", lease: Lease, queued: Json, request: ApiRequest, body: Json
) -> Json:
    async def unchanged(response: Json) -> Json:
        return response

    resolved = request.resolve(body, "generate")
    turn = await Turn.read(request, Fields(body))
    same = {name: queued[name] for name in ("id", "created_at", "model", "store", "background")}
    admitted, running = await resolved.admit(), queued | {"status": "in_progress"}
    await store.advance(lease, running, [])
    asked = await turn.parse(**same)
    result = await asked.answer(admitted, unchanged, stream=bool(body.get("stream")))
    if isinstance(result, Stream):
        await _save_stream(store, lease, result)
    else:
        await store.advance(lease, result, [])
    return {}


async def _save_stream(store: "ResponseStore", lease: Lease, stream: Stream) -> None:
    """Many events go into one transaction, and none waits for the next token."""
    parser, unsaved = sse.EventParser(), list[Json]()

    async def read() -> None:
        async with aclosing(stream.chunks) as chunks:
            async for chunk in chunks:
                unsaved.extend(map(orjson.loads, parser.feed(chunk)))

    async def save() -> None:
        # The last event is saved together with the response.
        if events := [each for each in unsaved if each["type"] != "response.completed"]:
            await store.advance(lease, None, events)
            del unsaved[: len(events)]

    await run_with_step(read(), save, EVENTS_S)
    await store.advance(lease, unsaved[-1]["response"], unsaved)


async def _fail(store: "ResponseStore", lease: Lease, response: Json, code: str, why: str) -> None:
    failed = response | {"status": "failed", "error": {"code": code, "message": why}}
    event = {"type": "response.failed", "sequence_number": await store.event_count(lease.id)}
    await store.advance(lease, failed, [event | {"response": failed}])
