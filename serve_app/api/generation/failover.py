"""Runs a generation to its end, on as many engines as that takes. The engine always streams."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace

from serve_app.api.body import Json
from serve_app.api.generation import resume
from serve_app.api.generation.base import Generation
from serve_app.api.generation.held_calls import HeldCalls
from serve_app.api.generation.sent import Overlap
from serve_app.api.request.engine_errors import (
    REPLACEMENT,
    ContextExceeded,
    StrayByte,
    UnparsedOutput,
    from_engine,
    parse_reply,
)
from serve_app.api.request.retry import RetryPolicy, retrying
from serve_app.api.request.revision import RevisionPin
from serve_app.api.request.stages import EngineRequest
from serve_app.api.sse import EventParser
from serve_app.errors import (
    BadRequest,
    Discarded,
    DroverError,
    EngineLost,
    EngineStalled,
    ModelChanged,
    Paused,
    Unavailable,
)

MAX_STRAY_BYTES = 16
MAX_DISCARDS = 3
"""How often a whole reply that can't be continued may be started again for another's sake."""
WITHHELD_WAIT_S = 1.0
"""How long a finished reply may wait for a slot in which to write its last characters again."""
_NOT_THE_WAY = (ModelChanged, Unavailable, ContextExceeded, EngineStalled)
"""Errors that would meet any other way of going on too."""


async def stream(
    generation: Generation, encode: Callable[[list[Json]], bytes], ending: Callable[[], bytes]
) -> AsyncGenerator[bytes, None]:
    """The client's stream: one piece for each that the engine sends. A cut one is continued."""
    held = HeldCalls.of(generation)
    try:
        async with aclosing(_Attempts(generation, whole=False).batches()) as batches:
            async for events in batches:
                if data := encode(held.feed(events) if held else events):
                    yield data
        if held and (data := encode(await held.rest(collect))):
            yield data
        if data := ending():
            yield data
    finally:
        generation.usage()


async def collect(generation: Generation) -> tuple[Generation, list[Json]]:
    """All the events of a whole reply, and the generation that gave them. A cut one restarts."""
    attempts, request = _Attempts(generation, whole=True), generation.request
    try:
        async for events in attempts.batches():
            attempts.collected += events
        first_token_s, events = attempts.first_token_s(), attempts.collected
        if held := HeldCalls.of(attempts.generation):
            events = held.feed(events) + await held.rest(collect)
    finally:
        attempts.generation.usage()
    request.record.first_token_s = first_token_s
    return attempts.generation, events


class _Attempts:
    """One generation's calls to engines, and what each failure means for the next call."""

    def __init__(self, generation: Generation, *, whole: bool) -> None:
        self.generation = generation
        self.collected: list[Json] = []
        self._whole = whole
        self._request = generation.request
        self._context_full = False
        self._strays = 0
        self._stray: StrayByte | None = None
        """Set while the reply is being continued after a stray byte."""
        self._inserted: list[Json] = []
        self._discards = 0
        self._seed: Json = {}
        self._ways: list[resume.Way] = []
        """Those not yet tried, for a stream that can't be continued as plain text."""
        self._planned: resume.Attempt | None = None
        """By the first of those. It is kept while an engine is waited for."""
        self._overlap: Overlap | None = None
        """Set until this attempt has passed what was already sent."""
        self._first_token_s: float | None = None

    def first_token_s(self) -> float:
        """Of a whole reply. Its events are buffered, so only the engine knows when they began."""
        if self._first_token_s is None:
            writing_s = (self.generation.timings or {}).get("predicted_ms", 0) / 1000
            self._first_token_s = max(0.0, self.generation.request.elapsed() - writing_s)
        return self._first_token_s

    def batches(self) -> AsyncGenerator[list[Json], None]:
        return retrying(self.generation.request.retries, self._attempt, self._recover)

    async def _attempt(self) -> AsyncGenerator[list[Json], None]:
        generation, parser = self.generation, EventParser()
        events, self._inserted = self._inserted, []
        if events:
            yield events
        if not (self._context_full or generation.stop_found) and (call := generation.next_call()):
            call = await self._prepared(call)
            buffered = self._whole and not generation.watches_stops
            try:
                async with self._request.send(call, buffered=buffered) as body:
                    async for chunk in body:
                        failure = await self._feed(parser.feed(chunk), events := [])
                        if events:
                            yield events
                        if failure:
                            raise failure
                        if generation.stop_found:
                            return
                    if generation.finished < generation.choices:
                        raise EngineLost("The engine's stream ended early.")
            except (EngineLost, Paused):
                if generation.finished < generation.choices:
                    raise
        if not generation.finished:
            generation.finish(events := [])
            yield events

    async def _prepared(self, call: EngineRequest) -> EngineRequest:
        generation, self._overlap = self.generation, None
        if not (generation.resumed or self._request.nested):
            # With no text to go on from, any revision will do.
            self._request = replace(self._request, pin=RevisionPin())
        if self._whole:
            return replace(call, restarts=self._discards < MAX_DISCARDS)
        if not generation.resumed:
            self._seed = resume.replay_seed(generation)
        elif not self._ways:
            return call
        else:
            self._planned = self._planned or await self._ways[0](self._request, generation, call)
            call, repeated = self._planned
            self._overlap = Overlap(repeated) if repeated else None
            if self._ways[0] is not resume.replay:
                return call
        return replace(call, body=call.body | self._seed)

    def _is_new(self, overlap: Overlap, event: Json) -> bool:
        """Takes what was already sent out of the event."""
        new = overlap.skip(event)
        if overlap.passed:
            self._overlap = None
            if self._ways[0] is resume.replay:
                self.generation.note_replayed()
        return new

    async def _feed(self, items: list[bytes], out: list[Json]) -> DroverError | None:
        """Returns the engine's error, so that the events before it can be sent first."""
        generation = self.generation
        has_stops = "stop" in generation.call.body
        for item in items:
            # Besides events, engines send `[DONE]` and `null`.
            if not item.startswith(b"{"):
                continue
            event = parse_reply(item)
            if "error" in event:
                request = generation.request
                return from_engine(500, event, request.facts.context, request.model.config)
            if "prompt_progress" in event:
                generation.note_progress(event["prompt_progress"])
                if self._ways and "choices" in event:
                    # It may hold the echo of a prefill. Its count may be the slot's last reply's.
                    event.pop("timings", None)
                elif not generation.call.body.get("return_progress"):
                    continue
            if self._overlap and not self._is_new(self._overlap, event):
                continue
            if has_stops and (call := generation.withheld_call(event)):
                await self._insert_withheld(call, out)
            generation.feed(event, out)
            if generation.stop_found:
                break
        return None

    async def _insert_withheld(self, call: EngineRequest, out: list[Json]) -> None:
        generation, request = self.generation, self._request
        # A record of its own keeps this call out of the request's usage and times.
        record = replace(request.record)
        retries = RetryPolicy(request.model, record, WITHHELD_WAIT_S)
        brief = replace(request, record=record, retries=retries, nested=True)
        try:
            again, _ = await collect(replace(generation, request=brief, call=call))
        except DroverError:
            return  # The reply is worth more than the last few characters of it.
        text = again.text()
        if text and not any(stop in text for stop in generation.call.body["stop"]):
            generation.insert(text, out)

    def _recover(self, error: DroverError) -> bool:
        generation = self.generation
        if isinstance(error, EngineLost):
            return self._recover_loss(error)
        if self._ways and not generation.sent and not isinstance(error, _NOT_THE_WAY):
            self._next_way(error)
        elif isinstance(error, Discarded):
            self._discards += 1
            self._start_again()
        elif isinstance(error, ModelChanged) and self._whole and not self._request.nested:
            self._start_again()
        elif isinstance(error, Paused):
            self.first_token_s()  # Later timings are those of the continuation.
        elif isinstance(error, StrayByte):
            if self._strays == MAX_STRAY_BYTES or generation.obstacle():
                raise error
            self._stray, self._strays = error, self._strays + 1
            generation.insert(REPLACEMENT, self._inserted)
        elif isinstance(error, UnparsedOutput):
            generation.repair(error)
        elif not isinstance(error, BadRequest):
            raise error
        elif not generation.resumed:
            generation.repair(error)
        elif error.code == "context_length_exceeded":
            self._context_full = True
        else:
            raise self._stray or EngineLost(
                f"The engine was lost, and the reply can't be continued. {error.message}"
            )
        return False

    def _start_again(self) -> None:
        self.generation, self.collected = replace(self.generation), []
        self._strays, self._first_token_s = 0, None

    def _recover_loss(self, error: EngineLost) -> bool:
        generation, self._stray = self.generation, None
        if self._whole:
            # Nothing has gone to the client, so any reply can start again.
            self._start_again()
            return False
        # One of several choices may have ended with no text at all.
        if (generation.sent or generation.finished) and generation.obstacle():
            if generation.choices > 1:
                raise self._given_up(error)
            self._ways, self._planned = [resume.go_on, resume.replay], None
        return generation.sent > 0

    def _next_way(self, error: DroverError) -> None:
        self._ways, self._planned = self._ways[1:], None
        if not self._ways:
            raise self._given_up(error)

    def _given_up(self, cause: DroverError) -> EngineLost:
        return EngineLost(
            "The engine was lost, and the reply can't be continued because "
            f"{self.generation.obstacle()}. Send the request again. The cause: {cause.message}",
        )
