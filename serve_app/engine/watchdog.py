"""Detects a stalled engine: one that has work, but sends nothing and finishes no batch."""

import asyncio
import time
from contextlib import suppress

from serve_app.engine.process.client import Exchange
from serve_app.engine.server import Engine
from serve_app.errors import EngineError

# A batch deep in a long context, on a shared machine, can be this much slower than the warm-up.
_SLOWDOWN = 10
UNKNOWN_RATE = 100.0


class Watchdog:
    """Adds up the time for which calls have waited since the engine last made progress.

    The sum is kept when calls end, so clients that give up and retry do not hide a stall.
    """

    def __init__(self, engine: Engine, prompt_rate: float | None) -> None:
        self._engine = engine
        self._limit = engine.plan.config.stall_timeout_s
        self._interval_s = min(self._limit / 5, 5.0)
        # Within one batch the only sign of life is CPU time, which a spinning engine has too.
        self._batch_s = _SLOWDOWN * engine.batch_size() / (prompt_rate or UNKNOWN_RATE)
        self._served = False
        self._pieces: dict[Exchange, int] = {}
        self._decodes: bytes | None = None
        self._cpu_s = 0.0

    def note_output(self) -> None:
        """Count the output of a call that ended between two checks."""
        self._served = True

    async def run(self) -> None:
        """Fail the engine if it stalls. Runs until then, or until it is cancelled."""
        no_output_s = no_cpu_s = 0.0
        while no_cpu_s < self._limit and no_output_s < max(self._limit, self._batch_s):
            began = time.monotonic()
            await asyncio.sleep(self._interval_s)
            waiting = self._has_work()
            if self._sent_output() or (waiting and await self._ran_a_batch()):
                no_output_s = no_cpu_s = 0.0
            elif waiting:
                # Time for which this process was itself held up is not the engine's fault.
                passed = min(time.monotonic() - began, 2 * self._interval_s)
                no_output_s += passed
                no_cpu_s = 0.0 if await self._used_cpu(passed) else no_cpu_s + passed
        self._engine.fail(f"made no progress for {self._limit:g} s (`stall_timeout_s`)")

    def _has_work(self) -> bool:
        process = self._engine.process
        waiting = any(exchange.waiting for exchange in self._engine.exchanges)
        return waiting or bool(process and process.is_suspended())

    def _sent_output(self) -> bool:
        served, self._served = self._served, False
        before, self._pieces = self._pieces, {e: e.pieces for e in self._engine.exchanges}
        return served or any(count > before.get(e, 0) for e, count in self._pieces.items())

    async def _ran_a_batch(self) -> bool:
        """Whether the engine's count of decoded batches has changed since the last check."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self._interval_s):
                progress = await self._engine.progress()
            if progress:
                before, self._decodes = self._decodes, progress.batches
                return before != self._decodes
        return False

    async def _used_cpu(self, passed: float) -> bool:
        before = self._cpu_s
        with suppress(EngineError, TimeoutError):
            async with asyncio.timeout(self._interval_s):
                self._cpu_s = await self._engine.cpu_seconds()
        return self._cpu_s - before > 0.05 * passed
