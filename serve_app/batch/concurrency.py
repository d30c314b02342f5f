"""How many requests to keep open."""

import asyncio
import math
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

_ASSUMED_SLOTS = 64
"""Used when /v1/models gives no slot count. Too many cost a 429, and too few waste slots."""


def target_concurrency(names: Iterable[str], models: Mapping[str, Mapping[str, Any]]) -> int:
    """Enough to fill these models' slots and queue behind them, which makes them scale up.

    It covers one more replica than each has, so a new one is busy before the list shows it.
    """
    wanted = {}
    for name in names:
        # A name that is not listed may still reach the default model.
        entries = [models[name]] if name in models else list(models.values()) or [{}]
        largest = max(entries, key=_model_concurrency)
        wanted[largest.get("id")] = _model_concurrency(largest)
    return sum(wanted.values())


def _model_concurrency(entry: Mapping[str, Any]) -> int:
    slots, replicas = entry.get("slots"), entry.get("replicas")
    slots = slots if isinstance(slots, int) and slots > 0 else _ASSUMED_SLOTS
    return 2 * slots * (1 + max(1, replicas if isinstance(replicas, int) else 0))


class ConcurrencyLimiter:
    """Limits open requests. After a 429, the limit is the number that the endpoint accepted.

    Halving would leave slots idle: the refusal already says how many fit. The limit then grows
    by one with each reply, once the time that the endpoint asked for has passed.
    """

    def __init__(self) -> None:
        self.limit = math.inf
        self.open = 0
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._frozen_until = 0.0
        self._reopening: asyncio.TimerHandle | None = None

    async def enter(self) -> None:
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting.append(turn)
        self._admit()
        await turn

    def leave(self) -> None:
        self.open -= 1
        if asyncio.get_running_loop().time() >= self._frozen_until:
            self.limit += 1
        self._admit()

    def leave_refused(self, wait_s: float) -> None:
        loop = asyncio.get_running_loop()
        self.open -= 1
        self.limit = self.open
        self._frozen_until = max(self._frozen_until, loop.time() + wait_s)
        if self._reopening:
            self._reopening.cancel()
        self._reopening = loop.call_at(self._frozen_until, self._reopen)

    def _reopen(self) -> None:
        self.limit += 1
        self._admit()

    def _admit(self) -> None:
        while self._waiting and self.open < self.limit:
            turn = self._waiting.popleft()
            if not turn.done():
                self.open += 1
                turn.set_result(None)
