"""Tells a wedged engine from a busy one by what it gets done."""

import asyncio
import re
import time
from contextlib import suppress

from serve_app.engine.process.client import Exchange
from serve_app.engine.server import Engine
from serve_app.errors import EngineError, EngineLost

_DECODES = re.compile(rb"^llamacpp:n_decode_total (\S+)", re.MULTILINE)
# A batch deep in a long context, on a shared machine, can be this much slower than the warm-up.
_SLOWDOWN = 10
_UNKNOWN_RATE = 100.0


class Watchdog:
    """Adds up the time for which calls have waited since the engine last achieved anything.

    The sum outlasts the calls, so clients that give up and retry do not hide a stall.
    """

    def __init__(self, engine: Engine, prompt_rate: float | None) -> None:
        self._engine = engine
        self._limit = engine.plan.config.stall_timeout_s
        self._tick = min(self._limit / 5, 5.0)
        # Within one batch the only sign of life is CPU time, which a spinning engine has too.
        self._batch_s = _SLOWDOWN * engine.batch_size() / (prompt_rate or _UNKNOWN_RATE)
        self._served = False
        self._pieces: dict[Exchange, int] = {}
        self._decodes: bytes | None = None
        self._cpu_s = 0.0

    def served(self) -> None:
        self._served = True

    async def run(self) -> None:
        """Fail the engine if it stalls. Runs until then, or until it is cancelled."""
        quiet_s = motionless_s = 0.0
        while motionless_s < self._limit and quiet_s < max(self._limit, self._batch_s):
            began = time.monotonic()
            await asyncio.sleep(self._tick)
            owed = self._owes_work()
            if self._delivered() or (owed and await self._decoded()):
                quiet_s = motionless_s = 0.0
            elif owed:
                # Time for which this process was itself held up is not the engine's fault.
                passed = min(time.monotonic() - began, 2 * self._tick)
                quiet_s += passed
                motionless_s = 0.0 if await self._computing(passed) else motionless_s + passed
        self._engine.fail(f"made no progress for {self._limit:g} s (`stall_timeout_s`)")

    def _owes_work(self) -> bool:
        process = self._engine.process
        waiting = any(exchange.waiting for exchange in self._engine.exchanges)
        return waiting or bool(process and process.frozen())

    def _delivered(self) -> bool:
        served, self._served = self._served, False
        before, self._pieces = self._pieces, {e: e.pieces for e in self._engine.exchanges}
        return served or any(count > before.get(e, 0) for e, count in self._pieces.items())

    async def _decoded(self) -> bool:
        """Whether it has run a batch since it was last asked: a prompt, or a silent reply."""
        with suppress(EngineLost, TimeoutError):
            async with asyncio.timeout(self._tick):
                _, metrics = await self._engine.client.fetch("/metrics")
            if match := _DECODES.search(metrics):
                before, self._decodes = self._decodes, match[1]
                return before != self._decodes
        return False

    async def _computing(self, passed: float) -> bool:
        before = self._cpu_s
        with suppress(EngineError, TimeoutError):
            async with asyncio.timeout(self._tick):
                self._cpu_s = await self._engine.cpu_seconds()
        return self._cpu_s - before > 0.05 * passed
