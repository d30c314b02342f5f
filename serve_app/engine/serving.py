"""An engine that is ready for calls, and the objects that last as long as it does."""

import asyncio
from collections.abc import Callable
from functools import partial

from serve_app.engine.calls import Call
from serve_app.engine.options.arguments import engine_threads
from serve_app.engine.process.client import Exchange
from serve_app.engine.prompt_cache.slot_manager import SlotManager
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
    ) -> None:
        self.engine, self.slot_manager = engine, slot_manager
        self.has_worked = False
        """Whether it has finished a call."""
        self.detector = StallDetector(engine, self._speed, open_calls)
        self._watchdog = Watchdog(engine, measured.prompt_rate)
        self._measured, self._warm = measured, warm

    async def watch(self) -> None:
        """Fail the engine if it stalls. Runs until it is cancelled."""
        await asyncio.gather(self._watchdog.run(), self.detector.run())

    async def send(self, call: Call, scheduled: ScheduledCall) -> Exchange:
        """An OSError means that the engine got nothing."""
        engine, body = self.engine, call.body
        exchange = engine.exchange(partial(self._finish, call))
        scheduled.watch(exchange)
        exchange.window_s = call.window_s
        try:
            if self.slot_manager and call.slots:
                body = await self.slot_manager.assign(call, exchange)
            self.detector.watch(call, scheduled.job, exchange)
            await engine.client.send(exchange, call.path, body)
        except BaseException as error:
            if isinstance(error, ConnectionRefusedError | FileNotFoundError):
                engine.fail(f"stopped listening ({error.strerror})")
            exchange.close()
            raise
        return exchange

    def _finish(self, call: Call, exchange: Exchange) -> None:
        if call.slots and exchange.status == 200 and exchange.pieces:
            self._watchdog.note_output()
            self.has_worked |= exchange.complete

    def _speed(self) -> Speed:
        config, footprint = self.engine.plan.config, self.engine.plan.footprint
        return Speed(
            token_s=1 / (self._measured.prompt_rate or UNKNOWN_RATE),
            batch=self.engine.batch_size(),
            answers_while_computing=self._measured.answers_while_computing,
            gpu=bool(config.gpus),
            one_thread=not config.gpus and engine_threads(self.engine.plan) == 1,
            speculates=config.speculates,
            cold=not (self._warm or self.has_worked),
            cache_bytes=config.prompt_cache,
            saving_bytes=self.engine.slot_actions * footprint.kv_cache // config.slots,
        )
