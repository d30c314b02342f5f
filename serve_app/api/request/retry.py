"""The only loop that sends a request again, and the policy that says when it may."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import TypeVar

from serve_app.api.access.admission import queue_timeout
from serve_app.api.backend import ModelInfo
from serve_app.api.error_replies import FAILOVER_EXHAUSTED
from serve_app.api.request.record import RequestRecord
from serve_app.errors import DroverError, EngineLost, Interrupted, Paused, Suspected

T = TypeVar("T")
Recover = Callable[[DroverError], bool]
"""Gets the next attempt ready and says whether the failed one gained tokens, or raises."""

MAX_LOSSES = 5
MAX_LOSSES_IN_A_ROW = 3
"""Engines lost under one request with no token gained."""
MAX_INTERRUPTIONS = 8
"""Restarts for a stall that a request may go through before they count as its losses."""
PAUSES_S = (0.01, 0.025, 0.05, 0.1, 0.2)
DYING_S = 0.1
"""How long a killed engine's socket may still accept connections."""
RESUME_WAIT_S = 3600.0
"""How long a paused reply may wait to go on, which also ends it if its model has no replica."""


class RetryPolicy:
    """How long one request may wait for an engine, and how many engines it may lose."""

    def __init__(self, model: ModelInfo, record: RequestRecord, wait_s: float) -> None:
        self.avoid: frozenset[str] = frozenset()
        """The replicas that have failed under this request."""
        self.resuming = False
        """Whether the last call was paused."""
        self.suspected = 0
        """The stalls that this request may have caused."""
        self._interruptions = 0
        self._model = model
        self._record = record
        self._wait_s = wait_s
        self._last_loss = "", 0.0
        self._losses_in_a_row = 0
        self._had_slot = False
        self.renew()

    def renew(self) -> None:
        """Give the next call the whole time to wait, since the last one did reach an engine."""
        self._deadline = time.monotonic() + self._wait_s
        self._pauses = 0

    def note_slot(self) -> None:
        """An engine has begun this attempt."""
        self._had_slot = True

    def time_left(self) -> float:
        return max(0.001, self._deadline - time.monotonic())

    def wait_for_slot_s(self) -> float:
        return max(RESUME_WAIT_S, self._wait_s) if self.resuming else self.time_left()

    def pause_after(self, error: DroverError, *, progressed: bool) -> float:
        """Seconds until the next attempt. Raises if there should be none."""
        if isinstance(error, Paused):
            self.resuming, self._losses_in_a_row = True, 0
        elif isinstance(error, EngineLost):
            if self.resuming or self._had_slot:
                self.renew()  # The time that it spent with a working engine does not count.
            self.resuming = self._had_slot = False
            now, (last, last_at) = time.monotonic(), self._last_loss
            self.avoid |= {error.replica} - {""}
            if isinstance(error, Interrupted) and self._interruptions < MAX_INTERRUPTIONS:
                self._interruptions += 1
                self._record.failovers += 1
                self.suspected += isinstance(error, Suspected)
                self.renew()
                return 0
            same_death = error.replica and error.replica == last and now - last_at < DYING_S
            if not progressed and (error.code == "engine_restarting" or same_death):
                # It reached no live engine, so it can't have harmed one.
                return self._wait_for_an_engine(error)
            self._count_loss(error, progressed)
            self._last_loss = error.replica, now
        self.renew()
        return 0

    def _wait_for_an_engine(self, error: EngineLost) -> float:
        pause_s = PAUSES_S[min(self._pauses, len(PAUSES_S) - 1)]
        if self.time_left() <= pause_s:
            raise queue_timeout(self._model, error.message)
        self._pauses += 1
        self._record.queued_s += pause_s
        return pause_s

    def _count_loss(self, error: EngineLost, progressed: bool) -> None:
        self._losses_in_a_row = 0 if progressed else self._losses_in_a_row + 1
        losses = self._record.failovers + 1 - self._interruptions
        if self._losses_in_a_row >= MAX_LOSSES_IN_A_ROW or losses >= MAX_LOSSES:
            raise EngineLost(
                f"{losses} engines were lost under this request, so it is not tried again: it may "
                f"be what crashes them. The last cause: {error.message}",
                code=FAILOVER_EXHAUSTED,
            )
        self._record.failovers += 1


async def retrying(
    policy: RetryPolicy, attempt: Callable[[], AsyncGenerator[T, None]], recover: Recover
) -> AsyncGenerator[T, None]:
    """What each attempt yields, until one ends without an error."""
    while True:
        try:
            async with aclosing(attempt()) as items:
                async for item in items:
                    yield item
            return
        except DroverError as error:
            await asyncio.sleep(policy.pause_after(error, progressed=recover(error)))


def only_losses(error: DroverError) -> bool:
    """The `Recover` of a call that can simply be sent again."""
    if not isinstance(error, EngineLost):
        raise error
    return False


async def retried(
    policy: RetryPolicy, call: Callable[[], Awaitable[T]], recover: Recover = only_losses
) -> T:
    """`retrying`, for a call with one result."""

    async def attempt() -> AsyncGenerator[T, None]:
        yield await call()

    (result,) = [result async for result in retrying(policy, attempt, recover)]
    return result
