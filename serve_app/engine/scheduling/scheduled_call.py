"""One call under the scheduler: it reports the engine's progress, and pauses when it is told to.

To pause is to hang up. The engine keeps what it has read, so a prompt that is sent again goes on
from there, and the caller sees one stream. A reply that has begun is continued by the ingress.
"""

import asyncio
import math
import re
import time
from collections.abc import Awaitable, Callable
from typing import Self

import orjson

from serve_app.engine.calls import Call
from serve_app.engine.process.client import Exchange
from serve_app.engine.scheduling.policy import (
    OPENING_TOKENS,
    SMALLEST_PIECE,
    Job,
    Stage,
    lone_piece_size,
    piece_size,
)
from serve_app.engine.scheduling.slot_queue import SlotQueue
from serve_app.errors import Discarded, DroverError, EngineLost, Paused

_READ_COST = 0.25
"""Of a prompt token, in generated tokens."""
_TURN_S = 0.5
_TURN_EVENTS = 4
_TURN_OVER_REREADING = 3
_MOST_LOST = 0.25
"""A prompt of which the engine has forgotten this much over its pauses is not paused again."""
_PIECES_TURN_S = 1.0
_CACHE = re.compile(rb'("prompt_progress": ?\{[^}]*"cache": ?)\d+')


class ScheduledCall:
    """Joins the queue when it is made. After `start`, iterating gives the body of the reply."""

    def __init__(
        self, call: Call, queue: SlotQueue, unread: int, *, cuttable: bool = False
    ) -> None:
        self._call, self._queue = call, queue
        live = call.streamed and not (call.buffered or call.background)
        self.job = Job(call.flow, call.share, call.slots, call.streamed, call.resumed, live, unread)
        self.cuttable = cuttable
        """Whether the prompt can be read in pieces."""
        self.cached_between: tuple[int, int] | None = None
        """The least and the most of the prompt that the engine holds, by its last report."""
        self._moved = asyncio.Event()
        self._error: DroverError | None = None
        self._exchange: Exchange | None = None
        self._send: Callable[[], Awaitable[Exchange]] | None = None
        self._in_engine = False
        self._prompt_paused = False
        self._obstacles: tuple[bytes, ...] = ()
        self._continues = False
        self._partial_event = b""
        self._sent_at = self._reported_at = 0.0
        self._turn_ends = math.inf
        self._processed = 0
        self._lost = 0
        self._first_report = True
        self._between_pieces = False
        self._turn_began = 0.0
        self._cached_at_first: int | None = None
        self._hide_pieces = False
        self._shared = call.continues
        """Whether others are likely to come: there are several keys, or one has come already."""
        if call.slots:
            queue.enter(self.job, self)
        else:
            self.job.stage = Stage.RUNNING

    @property
    def has_slots(self) -> bool:
        return self.job.stage is not Stage.WAITING

    async def wait_for_slots(self) -> None:
        await self._wait_while(Stage.WAITING)

    async def wait_for_turn(self) -> None:
        await self._wait_while(Stage.WAITING, Stage.HELD)

    async def start(
        self, send: Callable[[], Awaitable[Exchange]], obstacles: tuple[bytes, ...] | None
    ) -> int:
        """Returns the reply's status. `send` must give its exchange to `watch` before it sends.

        The reply can't be continued once it holds any of `obstacles`, or at all if they are None.
        """
        self._send, self._obstacles = send, obstacles or ()
        self._continues = self._call.continues and obstacles is not None
        return await self._open()

    def watch(self, exchange: Exchange) -> None:
        self._exchange, self._in_engine = exchange, True
        self._sent_at, self._first_report = time.monotonic(), True
        self._turn_began, self.job.pausable_from = self._sent_at, math.inf
        exchange.on_end(self._ended)
        if self._call.streamed and self._call.slots:
            exchange.on_data = self._observe

    def needs_pieces(self) -> bool:
        wanted = self.cuttable and self.job.unread >= 2 * SMALLEST_PIECE
        queue = self._queue
        return wanted and queue.batches_are_slow() and (self._shared or queue.has_live_streams())

    def next_piece(self, last: int) -> int:
        queue = self._queue
        if queue.has_live_streams():
            return piece_size(queue.token_s, last)
        return lone_piece_size(queue.token_s, queue.batch)

    def note_piece(self, piece: Exchange, progress: dict[str, int], total: int) -> bool:
        """Take a report on a piece of a prompt of `total` tokens. Returns whether it hung up."""
        self._hide_pieces = True
        self._count(progress, total)
        return self._hang_up_for_pieces(piece, progress)

    def note_piece_end(self, tokens: int, took_s: float) -> None:
        if tokens >= SMALLEST_PIECE:
            self._queue.token_s = took_s / tokens
        elif not tokens:
            self.cuttable = False

    async def give_way(self) -> None:
        """Between two pieces, let other prompts go first. This may end the call's exchange."""
        job, now = self.job, time.monotonic()
        if now - self._turn_began >= _PIECES_TURN_S:
            job.last_turn = now
        self._first_report = self._between_pieces = True
        job.in_pieces = self.cuttable
        try:
            job.pausable_from = now if self.cuttable else math.inf
            self._queue.schedule()
            job.pausable_from = math.inf
            if job.stage is Stage.HELD:
                await self._wait_while(Stage.HELD)
                self._turn_began = time.monotonic()
        finally:
            self._between_pieces = False

    def close(self) -> None:
        """Hang up. The slots come free when the engine is done with the call."""
        self.job.pausable_from, self._prompt_paused = math.inf, False
        if self._in_engine and self._exchange:
            self._exchange.abandon()
        else:
            self._queue.leave(self.job)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        assert self._exchange
        while True:
            try:
                data = await self._exchange.__anext__()
            except StopAsyncIteration:
                # Some builds end a stream in good order when they are hung up on.
                last = (self._exchange.tail or b"").rstrip().rpartition(b"\n\n")[2]
                if not self._prompt_paused or (last and b'"prompt_progress":' not in last):
                    raise
                await self._wait_to_resume(EngineLost("the engine ended a prompt early"))
            except EngineLost as error:
                await self._wait_to_resume(error)
            else:
                return self._without_pieces(data) if self._hide_pieces else data
            if (status := await self._open()) != 200:
                raise EngineLost(f"the engine answered a paused prompt with the status {status}")

    def moved(self) -> None:
        self._moved.set()
        job = self.job
        if not (self._in_engine and self._exchange and job.stage in (Stage.WAITING, Stage.HELD)):
            return
        if self._between_pieces and job.stage is Stage.HELD:
            return
        self._in_engine, job.pausable_from = False, math.inf
        self._exchange.abandon()
        if job.written:
            kind = Discarded if job.wasteful else Paused
            self._error = kind("the reply was paused, to give its slot to another request")
            self._queue.leave(job)
        else:
            self._prompt_paused = self._shared = True

    def refuse(self, error: DroverError) -> None:
        self._error = error
        self._moved.set()

    async def _wait_while(self, *stages: Stage) -> None:
        while self.job.stage in stages:
            if self._error:
                raise self._error
            self._moved.clear()
            await self._moved.wait()

    async def _open(self) -> int:
        assert self._send
        while True:
            try:
                return await (await self._send()).head()
            except EngineLost as error:
                await self._wait_to_resume(error)

    async def _wait_to_resume(self, error: EngineLost) -> None:
        """Raises, unless the exchange was cut to pause the prompt."""
        if cause := self._error or (self._exchange and self._exchange.error):
            raise cause from None
        if not self._prompt_paused:
            raise error
        await self.wait_for_turn()
        self._prompt_paused = False

    def _without_pieces(self, data: bytes) -> bytes:
        """Usage is taken from the first report, which must not count the pieces as cached."""
        data, found = _CACHE.subn(rb"\g<1>%d" % (self._cached_at_first or 0), data)
        self._hide_pieces = not found
        return data

    def _ended(self, _: Exchange) -> None:
        if self._in_engine:
            self._in_engine = False
            if self._prompt_paused:
                return
            if not self._call.streamed:
                self.job.served += self.job.unread * _READ_COST
            self._queue.leave(self.job)

    def _observe(self, data: bytes) -> None:
        """This runs for every token, so it only counts and searches."""
        job = self.job
        if self._partial_event or not data.endswith(b"\n\n"):
            events, end, self._partial_event = (self._partial_event + data).rpartition(b"\n\n")
            data = events + end
        if job.stage is Stage.READING and not self._has_read_prompt(data):
            return
        before, count = job.written, data.count(b"\n\n")
        job.written += count
        job.served += count
        if before < OPENING_TOKENS <= job.written:
            self._queue.changed()
        if self._continues:
            for obstacle in self._obstacles:
                if obstacle in data:
                    self._continues, job.pausable_from = False, math.inf
            job.wasteful = not self._continues
        if job.written >= _TURN_EVENTS and (self._continues or self._call.restarts):
            job.pausable_from, job.wasteful = self._turn_ends, not self._continues

    def _has_read_prompt(self, events: bytes) -> bool:
        job, now = self.job, time.monotonic()
        job.pausable_from = math.inf
        self._queue.changed()
        last = events.rstrip().rpartition(b"\n\n")[2].removeprefix(b"data: ")
        if b'"prompt_progress":' in last:
            self._note_progress(orjson.loads(last)["prompt_progress"], now)
            return False
        if not last.startswith(b"{"):
            return False  # Some builds begin a stream with `null`.
        self._prompt_paused = False  # The engine may have finished before it saw a hang-up.
        job.served += job.unread * _READ_COST
        job.stage, job.unread = Stage.RUNNING, 0
        # Where the cache did not keep a paused reply, longer turns limit what reading it costs.
        rereading_s = now - self._sent_at if self._call.resumed else 0
        self._turn_ends = now + _TURN_S + _TURN_OVER_REREADING * rereading_s
        return True

    def _note_progress(self, progress: dict[str, int], now: float) -> None:
        job = self.job
        total, cached, processed = (progress.get(n, 0) for n in ("total", "cache", "processed"))
        batch_s, self._reported_at = 0 if self._first_report else now - self._reported_at, now
        if (tokens := self._count(progress, total)) >= SMALLEST_PIECE and batch_s:
            self._queue.token_s = batch_s / tokens
        if processed - cached >= self._queue.turn_tokens:
            # Even if it is paused during the next batch, the engine may read two more.
            job.last_turn = now + 3 * batch_s
            # The next stream is joined to this one, so this one must end with a whole event.
            if self._call.rereads and self._lost <= _MOST_LOST * total and not self._partial_event:
                job.pausable_from = now
        if self._exchange and self._hang_up_for_pieces(self._exchange, progress):
            self._prompt_paused, self._exchange.tail = True, self._exchange.tail or b""

    def _count(self, progress: dict[str, int], total: int) -> int:
        """Returns the tokens read since the last report."""
        job, cached, processed = self.job, progress.get("cache", 0), progress.get("processed", 0)
        if self._first_report:
            self._lost += max(0, self._processed - cached)
            self._first_report, self._processed = False, cached
            self.cuttable &= self._lost <= _MOST_LOST * total
        if self._cached_at_first is None:
            self._cached_at_first = cached
        tokens = max(0, processed - self._processed)
        job.served += tokens * _READ_COST
        job.unread, job.begun, self._processed = max(0, total - processed), True, processed
        most = min(progress.get("total", 0), processed + 2 * self._queue.batch)
        self.cached_between = processed, most
        return tokens

    def _hang_up_for_pieces(self, exchange: Exchange, progress: dict[str, int]) -> bool:
        left = progress.get("total", 0) - progress.get("processed", 0)
        # The engine may read two more batches, and a piece and an end must remain after those.
        if left <= 2 * (self._queue.batch + SMALLEST_PIECE) or not self.needs_pieces():
            return False
        # The next piece must not be sent before this slot is free, or it would get another.
        exchange.half_close()
        return True
