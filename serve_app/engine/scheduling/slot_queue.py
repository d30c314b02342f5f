"""One engine's calls, and the moments at which the policy is asked about them."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Protocol

from serve_app.engine.calls import Flow
from serve_app.engine.scheduling.policy import (
    GAP_S,
    Job,
    Stage,
    order_prompts,
    share_slots,
    updated_leads,
)
from serve_app.errors import DroverError

_TICK_S = 0.1
_TURN_S = 1.0
_FORGET_S = 2.0
"""Leads outlast a wait by this long, since a paused call is away for a moment."""


class Member(Protocol):
    def moved(self) -> None:
        """Its job's stage has been changed."""

    def refuse(self, error: DroverError) -> None: ...


class SlotQueue:
    def __init__(self, slots: int) -> None:
        self.busy = 0
        self.queued = 0
        self.short_tokens = 0
        """A prompt with no more than this left to read is not worth pausing."""
        self.turn_tokens = 0
        """What a long prompt reads before it may be paused."""
        self._slots = slots
        self._members: dict[Job, Member] = {}
        self._leads: dict[Flow, float] = {}
        self._served: defaultdict[Flow, float] = defaultdict(float)
        self._last_wait = -math.inf
        self._timer: asyncio.Handle | None = None
        self.set_pace(512, None)

    def set_pace(self, batch: int, prompt_rate: float | None) -> None:
        self.batch = batch
        self.token_s = 1 / prompt_rate if prompt_rate else 0.0
        """How long a prompt's token has lately taken."""
        # The engine reads up to two more batches before it acts on a hang-up.
        self.short_tokens = max(2 * batch, round(_TURN_S * (prompt_rate or 0)))
        self.turn_tokens = max(1, self.short_tokens - 2 * batch)

    def batches_are_slow(self) -> bool:
        return self.batch * self.token_s > GAP_S

    def has_live_streams(self) -> bool:
        return any(job.live and job.stage is Stage.RUNNING for job in self._members)

    def unread_tokens(self) -> int:
        return sum(job.unread for job in self._members)

    def enter(self, job: Job, member: Member) -> None:
        # What was served before this job came is not held against anyone.
        self._update_leads(time.monotonic())
        self._members[job] = member
        self.queued += 1
        self.schedule()

    def leave(self, job: Job) -> None:
        if self._members.pop(job, None) is None:
            return
        # Every call counts for something, so that flows of empty ones take turns too.
        self._served[job.flow] += (job.served + 1) / job.weight
        if job.stage is Stage.WAITING:
            self.queued -= 1
        else:
            self.busy -= job.slots
        self.schedule()

    def changed(self) -> None:
        """Have the policy look again, once the caller has returned to the event loop."""
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_soon(self.schedule)

    def refuse_all(self, error: Callable[[], DroverError]) -> None:
        """Refuse the calls that are not in the engine."""
        for job, member in list(self._members.items()):
            if job.stage in (Stage.WAITING, Stage.HELD):
                del self._members[job]
                self.busy -= job.slots if job.stage is Stage.HELD else 0
                member.refuse(error())
        self.queued = 0

    def schedule(self) -> None:
        """Have the policy look again now."""
        if self._timer:
            self._timer.cancel()
        now, jobs, moved = time.monotonic(), self._members, []
        self._update_leads(now)
        if self.queued:
            start, pause = share_slots(jobs, self._leads, self._slots, now)
            for job in pause:
                job.stage = Stage.WAITING
            for job in start:
                job.stage = Stage.HELD if job.streamed else Stage.RUNNING
                job.last_turn = min(job.last_turn, now)
            self.queued += len(pause) - len(start)
            self.busy += sum(job.slots for job in start) - len(pause)
            moved += pause + start
        start, pause = order_prompts(jobs, self.short_tokens, now)
        for job in pause:
            job.stage = Stage.HELD
        for job in start:
            job.stage = Stage.READING
        self._timer = None
        if self.queued or any(job.stage is Stage.HELD for job in jobs):
            self._timer = asyncio.get_running_loop().call_later(_TICK_S, self.schedule)
        if self.queued:
            self._last_wait = math.inf
        # These come last, since a member that leaves has this method run again.
        for member in [jobs[job] for job in moved + pause + start]:
            member.moved()

    def _update_leads(self, now: float) -> None:
        waiting = set()
        for job in self._members:
            if job.served:
                self._served[job.flow] += job.served / job.weight
                job.served = 0
            if job.stage is Stage.WAITING:
                waiting.add(job.flow)
        if not waiting:
            self._last_wait = min(self._last_wait, now)
        if now - self._last_wait < _FORGET_S:
            self._leads = updated_leads(self._leads, self._served, waiting)
        else:
            self._leads = {}
        self._served.clear()
