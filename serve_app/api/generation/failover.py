"""Running a generation to its end, on as many engines as that takes."""

import itertools
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import TypeVar

from serve_app.api import faults
from serve_app.api.generation.progress import Generation
from serve_app.api.http.body import Json
from serve_app.api.job import Order, parse_reply
from serve_app.api.sse import EventParser
from serve_app.errors import BadRequest, DroverError, EngineLost

G = TypeVar("G", bound=Generation)
MAX_STRAY_BYTES = 16


async def follow(
    generation: Generation, encode: Callable[[list[Json]], bytes], ending: Callable[[], bytes]
) -> AsyncGenerator[bytes, None]:
    """The client's stream: one piece for each that the engine sends. A cut one is continued."""
    job = generation.job
    try:
        while order := generation.next_order():
            try:
                async with aclosing(_attempt(generation, order)) as batches:
                    async for events in batches:
                        if data := encode(events):
                            yield data
                break
            except EngineLost as error:
                # One of several choices may have ended with no text at all.
                begun = generation.sent or generation.finished
                if begun and (obstacle := generation.obstacle()):
                    raise EngineLost(
                        f"The engine was lost, and the reply can't be continued because "
                        f"{obstacle}. Send the request again. The cause: {error.message}",
                    ) from None
                await job.recover(error, progressed=generation.sent > 0)
            except BadRequest as error:
                if generation.resumed and error.code == "context_length_exceeded":
                    break
                if generation.resumed:
                    raise EngineLost(
                        f"The engine was lost, and the reply can't be continued. {error.message}"
                    ) from None
                if generation.sent or not generation.repair(error):
                    raise
        last: list[Json] = []
        if not generation.finished:
            generation.finish(last)
        if data := (encode(last) if last else b"") + ending():
            yield data
    finally:
        generation.usage()


async def collect(make: Callable[[], G]) -> tuple[G, list[Json]]:
    """All the events of a reply that is not streamed. A cut one starts again."""
    generation = make()
    job, streamed = generation.job, generation.needs_stream()
    while True:
        events: list[Json] = []
        try:
            if streamed and (order := generation.next_order()):
                async with aclosing(_attempt(generation, order)) as batches:
                    async for batch in batches:
                        events += batch
            else:
                generation.feed(await job.fetch(generation.order), events)
                writing_s = (generation.timings or {}).get("predicted_ms", 0) / 1000
                job.record.first_token_s = max(0.0, job.elapsed() - writing_s)
            return generation, events
        except EngineLost as error:
            if error.code == faults.GAVE_UP:
                raise
            await job.recover(error)
        except faults.StrayByte:
            if streamed or generation.obstacle():
                raise
            streamed = True  # Only a stream gives the text that came before it.
            job.renew()
        except BadRequest as error:
            if not generation.repair(error):
                raise
        finally:
            generation.usage()
        repaired, generation = generation.order, make()
        generation.order = repaired


async def _attempt(generation: Generation, order: Order) -> AsyncGenerator[list[Json], None]:
    """Where the engine stops at a stray byte, this marks the place and has it go on."""
    stray: faults.StrayByte | None = None
    for strays in itertools.count():
        try:
            async with aclosing(_stream(generation, order)) as batches:
                async for events in batches:
                    yield events
            return
        except faults.StrayByte as error:
            if strays == MAX_STRAY_BYTES or generation.obstacle():
                raise
            stray = error
        except BadRequest as error:
            if stray is None:
                raise
            if error.code != "context_length_exceeded":
                raise stray from None
            break
        marks: list[Json] = []
        generation.insert(faults.REPLACEMENT, marks)
        if marks:
            yield marks
        if generation.stopped or not (onward := generation.next_order()):
            break
        order = onward
        generation.job.renew()
    if not generation.finished:
        last: list[Json] = []
        generation.finish(last)
        yield last


async def _stream(generation: Generation, order: Order) -> AsyncGenerator[list[Json], None]:
    job, parser = generation.job, EventParser()
    try:
        async with job.call(order) as reply:
            await job.accept(reply)
            async for chunk in reply.body:
                events: list[Json] = []
                failure = _feed(generation, parser.feed(chunk), events)
                if events:
                    yield events
                if failure:
                    raise failure
                if generation.stopped:
                    return
    except EngineLost:
        if generation.finished < generation.choices:
            raise
    if generation.finished < generation.choices:
        raise EngineLost("The engine's stream ended early.")


def _feed(generation: Generation, items: list[bytes], out: list[Json]) -> DroverError | None:
    for item in items:
        # Besides events, engines send `[DONE]` and `null`.
        if not item.startswith(b"{"):
            continue
        event = parse_reply(item)
        if "error" in event:
            return faults.from_engine(500, event, generation.job.facts.context)
        generation.feed(event, out)
        if generation.stopped:
            break
    return None
