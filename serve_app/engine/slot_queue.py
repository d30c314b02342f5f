"""The order in which waiting calls get the engine's slots."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from serve_app.engine.calls import Call
from serve_app.errors import DroverError


@dataclass(slots=True, eq=False)
class _Waiter:
    slots: int
    granted: asyncio.Future[DroverError | None]


class SlotQueue:
    """Interactive calls before background ones, tenants in turn, and otherwise in order.

    The call whose turn it is holds up the others until it has all its slots, so one that needs
    several cannot starve.
    """

    def __init__(self, slots: int) -> None:
        self.busy = 0
        self.queued = 0
        self._slots = slots
        # For each priority, the tenants in the order of their turns.
        self._queues: tuple[dict[str, deque[_Waiter]], ...] = ({}, {})

    def take_now(self, slots: int) -> bool:
        if slots and (self.queued or self.busy + slots > self._slots):
            return False
        self.busy += slots
        return True

    async def take(self, call: Call) -> None:
        waiter = _Waiter(call.slots, asyncio.get_running_loop().create_future())
        queue = self._queues[call.background]
        queue.setdefault(call.tenant, deque()).append(waiter)
        self.queued += 1
        self._grant()
        try:
            # Shielded, so that cancelling can't cancel the future and leave the counts wrong.
            error = await asyncio.shield(waiter.granted)
        except asyncio.CancelledError:
            if not waiter.granted.done():
                self._remove(queue, call.tenant, waiter)
                self._grant()
            elif waiter.granted.result() is None:
                self.release(call.slots)
            raise
        if error:
            raise error

    def release(self, slots: int) -> None:
        self.busy -= slots
        if self.queued:
            self._grant()

    def refuse_all(self, error: Callable[[], DroverError]) -> None:
        for queue in self._queues:
            for waiters in queue.values():
                for waiter in waiters:
                    waiter.granted.set_result(error())
            queue.clear()
        self.queued = 0

    def _grant(self) -> None:
        while queue := self._queues[0] or self._queues[1]:
            tenant, waiters = next(iter(queue.items()))
            waiter = waiters[0]
            if self.busy + waiter.slots > self._slots:
                return
            self._remove(queue, tenant, waiter)
            if waiters:
                queue[tenant] = queue.pop(tenant)
            self.busy += waiter.slots
            waiter.granted.set_result(None)

    def _remove(self, queue: dict[str, deque[_Waiter]], tenant: str, waiter: _Waiter) -> None:
        queue[tenant].remove(waiter)
        if not queue[tenant]:
            del queue[tenant]
        self.queued -= 1
