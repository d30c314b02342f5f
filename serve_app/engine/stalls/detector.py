"""Watches a silent engine's loop, and fails the engine when a call holds that up.

The loop answers /metrics between its steps, and it samples on one thread. So a request for
/metrics that stays open while one thread runs alone shows a step that is stuck outside the model.
"""

import asyncio
import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property

from serve_app.engine.calls import Call
from serve_app.engine.process.client import Exchange
from serve_app.engine.scheduling.policy import Job, Stage
from serve_app.engine.server import Engine
from serve_app.engine.stalls import blame
from serve_app.engine.stalls.blame import Observed, Phase, Speed
from serve_app.engine.stalls.thread_clock import ThreadClock
from serve_app.errors import EngineStalled, Interrupted, Suspected

_TICK_S = 0.5
_QUIET_S = 1.25
"""Between two requests for /metrics. Only after a second with no answer does it see hang-ups."""
_HANG_UP_S = 2.0
"""A working engine has noticed a hang-up after this long."""
_MEDIA = (b'"image_url"', b'"input_audio"', b'"multimodal_data"')


@dataclass(eq=False)
class _Sent:
    call: Call
    job: Job
    exchange: Exchange
    sent_at: float
    left_at: float = math.inf
    pieces: int = 0

    @cached_property
    def costly(self) -> tuple[str, ...]:
        return blame.costly_fields(self.call.body)

    @cached_property
    def media(self) -> bool:
        return any(mark in self.call.body for mark in _MEDIA)

    @cached_property
    def reports_progress(self) -> bool:
        return self.call.rereads and b'"return_progress"' in self.call.body

    def observed(self, context: int) -> Observed:
        job, size = self.job, len(self.call.body)
        # A token is at least a byte. With several prompts, the job follows only the first.
        phase, unread, exact = Phase.WRITING, size, job.streamed and self.call.rereads
        if not self.exchange.status:
            phase = Phase.SENT
        elif job.stage is Stage.RUNNING:
            unread = 0 if exact else size
        elif exact and job.begun:
            phase, unread = Phase.READING if job.unread else Phase.FIRST_TOKEN, job.unread
        depth = min(context, size // 3 + job.written)
        gone = self.exchange.ended or self.exchange.abandoned
        unreported = job.streamed and not (job.written or self.reports_progress)
        return Observed(phase, bool(self.costly), unread, depth, self.media, gone, unreported)


class StallDetector:
    def __init__(
        self, engine: Engine, speed: Callable[[], Speed], open_calls: Callable[[], int]
    ) -> None:
        self.fired = False
        """Whether it has failed the engine, which is then no fault of the engine's."""
        self._engine, self._speed, self._open_calls = engine, speed, open_calls
        self._sent: dict[Job, _Sent] = {}
        self._clock = ThreadClock(engine.process.pid if engine.process else None)
        self._has_calls = asyncio.Event()
        self._finished_one = False
        self._preparing_s = 0.0
        self._preparing: list[_Sent] = []

    def watch(self, call: Call, job: Job, exchange: Exchange) -> None:
        """Call it just before the call is sent."""
        if exchange.ended:
            return
        sent = self._sent[job] = _Sent(call, job, exchange, time.monotonic())
        exchange.on_end(lambda _: self._ended(sent))
        self._has_calls.set()

    async def run(self) -> None:
        """Runs until it has failed the engine, or is cancelled."""
        while not self.fired:
            if not self._sent:
                self._has_calls.clear()
                await self._has_calls.wait()
            await asyncio.sleep(_TICK_S)
            if self._sent and not self._gave_output():
                await self._examine()
                await asyncio.sleep(0 if self.fired else _QUIET_S - _TICK_S)

    def _ended(self, sent: _Sent) -> None:
        sent.left_at = time.monotonic()
        if self._sent.get(sent.job) is sent and (sent.exchange.complete or not sent.call.slots):
            del self._sent[sent.job]
            self._finished_one |= bool(sent.call.slots) and sent.exchange.status == 200

    def _gave_output(self) -> bool:
        found, self._finished_one = self._finished_one, False
        for sent in self._sent.values():
            found |= bool(sent.call.slots) and sent.exchange.pieces > sent.pieces
            sent.pieces = sent.exchange.pieces
        if found:
            self._preparing = []
            self._forget_those_that_left(time.monotonic() - _HANG_UP_S)
        return found

    def _forget_those_that_left(self, before: float) -> None:
        self._sent = {job: sent for job, sent in self._sent.items() if sent.left_at > before}

    async def _examine(self) -> None:
        """Returns when the loop shows that it runs, or the engine has been failed."""
        asked_at, speed, stuck_s = time.monotonic(), self._speed(), 0.0
        earlier_s = self._clock.lone_thread_s()
        asking = asyncio.create_task(self._engine.progress())
        try:
            while not (await asyncio.wait([asking], timeout=_TICK_S))[0]:
                stuck_s += self._clock.lone_thread_s()
                if self._gave_output() or self._judge(asked_at, speed, stuck_s):
                    return
        finally:
            asking.cancel()
        if (progress := asking.result()) and not progress.processing:
            self._forget_those_that_left(asked_at)
            self._time_preparation(earlier_s)
        else:
            self._preparing = []

    def _judge(self, asked_at: float, speed: Speed, stuck_s: float) -> bool:
        # A call that came later waits behind the request for /metrics.
        earlier = (s for s in self._sent.values() if s.call.slots and s.sent_at <= asked_at)
        calls = {sent.observed(self._engine.plan.context): sent for sent in earlier}
        found = blame.suspects(calls, speed, stuck_s, self._open_calls())
        if not found:
            return False
        fields = " or ".join(f"'{name}'" for name in calls[found[0]].costly)
        advice = (
            f"Simplify its {fields}: long enums, large repeat counts and ambiguous rules cost most."
        )
        self._fail([calls[each] for each in found], stuck_s, advice)
        return True

    def _time_preparation(self, used_s: float) -> None:
        """Templates and tokenizing run outside the loop and hold up no one, so they get long."""
        unanswered = [sent for sent in self._sent.values() if not sent.exchange.status]
        self._preparing = [sent for sent in self._preparing if sent in unanswered]
        self._preparing_s += used_s
        if not self._preparing:
            self._preparing, self._preparing_s = unanswered, 0.0
        elif self._preparing_s >= max(blame.ALONE_S, self._engine.plan.config.stall_timeout_s / 2):
            self._fail(self._preparing, self._preparing_s, "Shorten its messages, tools or schema.")

    def _fail(self, suspects: Collection[_Sent], stuck_s: float, advice: str) -> None:
        self.fired, name = True, self._engine.plan.name
        lost = f"the engine for {name} was restarted, because a request stalled it"
        for exchange in self._engine.exchanges:
            exchange.error = Interrupted(lost)
        for sent in suspects:
            sent.exchange.error = (
                Suspected(lost)
                if len(suspects) > 1
                else EngineStalled(
                    f"This request stalled the engine for '{name}' for {stuck_s:.0f} s, so it was "
                    f"stopped, and it would do so again. {advice}"
                )
            )
        ids = " or ".join(sent.call.request_id or "with no id" for sent in suspects)
        self._engine.fail(f"was stalled for {stuck_s:.0f} s by the request {ids}")
