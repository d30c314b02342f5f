"""An engine that is ready for calls, and the objects that last as long as it does."""

import asyncio
from collections.abc import Callable
from functools import partial

from serve_app.engine.calls import Call
from serve_app.engine.options.arguments import engine_threads
from serve_app.engine.process.client import Exchange
from serve_app.engine.prompt_cache.slot_manager import Assignment, SlotManager
from serve_app.engine.scheduling.pieces import Pieces
from serve_app.engine.scheduling.policy import Job
from serve_app.engine.scheduling.scheduled_call import ScheduledCall
from serve_app.engine.server import Engine
from serve_app.engine.stalls.blame import Speed
from serve_app.engine.stalls.detector import StallDetector
from serve_app.engine.warmup import Measured
from serve_app.engine.watchdog import UNKNOWN_RATE, Watchdog


class Serving:
    def __init__(
        self,
        engine: Engine,
        slot_manager: SlotManager | None,
        measured: Measured,
        *,
        warm: bool,
        open_calls: Callable[[], int],
        recent_token_s: Callable[[], float],
    ) -> None:
        self.engine, self.slot_manager = engine, slot_manager
        self.has_worked = False
        """Whether it has finished a call."""
        self.detector = StallDetector(engine, self._speed, open_calls)
        self._watchdog = Watchdog(engine, measured.prompt_rate)
        self._measured, self._warm, self._recent_token_s = measured, warm, recent_token_s

    async def watch(self) -> None:
        """Fail the engine if it stalls. Runs until it is cancelled."""
        await asyncio.gather(self._watchdog.run(), self.detector.run())

    async def send(self, call: Call, scheduled: ScheduledCall, pieces: Pieces) -> Exchange:
        """An OSError means that the engine got nothing."""
        exchange, assigned = self.engine.exchange(partial(self._finish, call)), Assignment()
        scheduled.watch(exchange)
        exchange.window_s = call.window_s
        pieces.remember()
        try:
            if self.slot_manager and call.slots:
                assigned = await self.slot_manager.assign(call, pieces.request, exchange)
            # Only the engine knows how much of a restored cache fits the prompt.
            if scheduled.needs_pieces() and not assigned.restored:
                self.detector.watch(call, scheduled.job, exchange)
                send = partial(self._send_piece, scheduled.job, assigned)
                await pieces.read(self.engine.client, exchange, send)
            await self._post(scheduled.job, assigned, call, exchange)
        except BaseException:
            exchange.close()
            raise
        return exchange

    async def _send_piece(self, job: Job, assigned: Assignment, piece: Call) -> Exchange:
        exchange = self.engine.exchange(partial(self._finish, piece))
        await self._post(job, assigned, piece, exchange)
        return exchange

    async def _post(self, job: Job, assigned: Assignment, call: Call, exchange: Exchange) -> None:
        self.detector.watch(call, job, exchange)
        try:
            await self.engine.client.send(exchange, call.path, assigned.body(call))
        except BaseException as error:
            if isinstance(error, ConnectionRefusedError | FileNotFoundError):
                self.engine.fail(f"stopped listening ({error.strerror})")
            exchange.close()
            raise

    def _finish(self, call: Call, exchange: Exchange) -> None:
        if call.slots and exchange.status == 200 and exchange.pieces:
            self._watchdog.note_output()
            self.has_worked |= exchange.complete

    def _speed(self) -> Speed:
        config, footprint = self.engine.plan.config, self.engine.plan.footprint
        return Speed(
            token_s=1 / (self._measured.prompt_rate or UNKNOWN_RATE),
            batch=self.engine.batch_size(),
            recent_token_s=self._recent_token_s(),
            answers_while_computing=self._measured.answers_while_computing,
            gpu=bool(config.gpus),
            one_thread=not config.gpus and engine_threads(self.engine.plan) == 1,
            speculates=config.speculates,
            cold=not (self._warm or self.has_worked),
            cache_bytes=config.prompt_cache,
            saving_bytes=self.engine.slot_actions * footprint.kv_cache // config.slots,
        )
