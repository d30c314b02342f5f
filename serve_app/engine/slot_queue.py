"""Who gets the next free slot."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from serve_app.engine.calls import Call
from serve_app.errors import DroverError


@dataclass(slots=True, eq=False)
class _Waiter:
    slots: int
    turn: asyncio.Future[DroverError | None]


class SlotQueue:
    """Interactive calls before background ones, tenants in turn, and otherwise in order.

    The call whose turn it is holds up the rest until it has all its slots, so a wide one
    cannot starve.
    """

    def __init__(self, slots: int) -> None:
        self.busy = 0
        self.queued = 0
        self._slots = slots
        # For each priority, the tenants in the order of their turns.
        self._lines: tuple[dict[str, deque[_Waiter]], ...] = ({}, {})

    def take_now(self, slots: int) -> bool:
        if slots and (self.queued or self.busy + slots > self._slots):
            return False
        self.busy += slots
        return True

    async def take(self, call: Call) -> None:
        waiter = _Waiter(call.slots, asyncio.get_running_loop().create_future())
        line = self._lines[call.background]
        line.setdefault(call.tenant, deque()).append(waiter)
        self.queued += 1
        self._grant()
        try:
            # Shielded, so that only this class settles a turn and the counts stay exact.
            error = await asyncio.shield(waiter.turn)
        except asyncio.CancelledError:
            if not waiter.turn.done():
                self._remove(line, call.tenant, waiter)
                self._grant()
            elif waiter.turn.result() is None:
                self.release(call.slots)
            raise
        if error:
            raise error

    def release(self, slots: int) -> None:
        self.busy -= slots
        if self.queued:
            self._grant()

    def refuse_all(self, error: Callable[[], DroverError]) -> None:
        for line in self._lines:
            for waiters in line.values():
                for waiter in waiters:
                    waiter.turn.set_result(error())
            line.clear()
        self.queued = 0

    def _grant(self) -> None:
        while line := self._lines[0] or self._lines[1]:
            tenant, waiters = next(iter(line.items()))
            waiter = waiters[0]
            if self.busy + waiter.slots > self._slots:
                return
            self._remove(line, tenant, waiter)
            if waiters:
                line[tenant] = line.pop(tenant)
            self.busy += waiter.slots
            waiter.turn.set_result(None)

    def _remove(self, line: dict[str, deque[_Waiter]], tenant: str, waiter: _Waiter) -> None:
        line[tenant].remove(waiter)
        if not line[tenant]:
            del line[tenant]
        self.queued -= 1
