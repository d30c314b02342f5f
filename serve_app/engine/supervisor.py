"""A model's engine over the life of a replica: it serves, sleeps, wakes and is replaced."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal

from serve_app.engine.calls import Facts
from serve_app.engine.dispatch import Dispatcher
from serve_app.engine.multinode.group import Peer
from serve_app.engine.options.plan import Plan
from serve_app.engine.process.diagnosis import with_log
from serve_app.engine.prompt_cache.kv_store import KvStoreClient, fingerprint
from serve_app.engine.prompt_cache.slot_manager import SlotManager
from serve_app.engine.server import Engine
from serve_app.engine.serving import Serving
from serve_app.engine.warmup import Measured, cache_prompts, warm_up
from serve_app.errors import (
    DroverError,
    EngineError,
    EngineLost,
)

logger = logging.getLogger("drover.engine")

State = Literal["starting", "ready", "asleep", "restarting", "stopped"]

_MAX_BACKOFF_S = 30.0
_STABLE_S = 60.0


@dataclass(frozen=True, slots=True)
class Snapshot:
    state: State
    reason: str
    """Why it is restarting, or why it could not start."""
    pid: int | None
    busy: int
    """Slots in use."""
    queued: int
    last_used: float
    starts: int
    wakes: int
    restarts: int
    failures: int
    """Crashes, stalls and failed starts since it last worked."""
    peer_pids: tuple[int | None, ...] = ()
    prompts_not_kept: int = 0
    unread_tokens: int = 0
    """An estimate of the prompt tokens that running and queued calls have yet to read."""


def backoff_s(failures: int) -> float:
    """No wait after one failure, then half a second, doubling."""
    return min(_MAX_BACKOFF_S, 0.5 * 2.0 ** min(failures - 2, 10)) if failures > 1 else 0.0


class Supervisor:
    def __init__(
        self,
        plan: Plan,
        *,
        peers: Sequence[Peer] = (),
        on_change: Callable[[], None] | None = None,
        before_wake: Callable[[Callable[[], None]], Awaitable[None]] | None = None,
    ) -> None:
        """`before_wake` may hold up a wake. It gets a function that refuses calls meanwhile."""
        self._plan, self._peers = plan, peers
        self._on_change, self._before_wake = on_change, before_wake
        self._dispatcher = Dispatcher(plan, lambda: self.facts, self._not_ready_error)
        self.call = self._dispatcher.call
        self._store: KvStoreClient | None = None
        self._state: State = "starting"
        self._reason = ""
        self._facts: Facts | None = None
        self._engine: Engine | None = None
        self._supervising: asyncio.Task[None] | None = None
        self._falling_asleep: asyncio.Task[None] | None = None
        self._stopping: asyncio.Task[None] | None = None
        self._measured = Measured()
        self._starts = self._wakes = self._restarts = self._failures = 0
        self._not_kept_earlier = 0

    @property
    def facts(self) -> Facts:
        if not self._facts:
            raise self._not_ready_error()
        return self._facts

    async def start(self) -> None:
        """Try once. Raises ConfigError if trying again cannot help, and otherwise EngineError."""
        try:
            serving = await self._launch(warm=True)
        except BaseException as error:
            await self._close_store()
            if isinstance(error, DroverError) and not self._stopping:
                self._failures += 1
                self._set_state("starting", error.message)
            raise
        self._failures = 0
        self._serve(serving)
        self._supervising = asyncio.create_task(self._supervise(serving))

    async def stop(self) -> None:
        """Save caches and end the engine. Calls that are still running are lost."""
        self._stopping = self._stopping or asyncio.create_task(self._stop())
        await asyncio.shield(self._stopping)

    def snapshot(self) -> Snapshot:
        process = self._engine and self._engine.process
        group = self._engine and self._engine.group
        queue, serving = self._dispatcher.queue, self._dispatcher.serving
        return Snapshot(
            state=self._state,
            reason=self._reason,
            pid=process.pid if process and not process.exited.done() else None,
            busy=queue.busy,
            queued=queue.queued,
            last_used=self._dispatcher.last_used,
            starts=self._starts,
            wakes=self._wakes,
            restarts=self._restarts,
            failures=0 if serving and serving.has_worked else self._failures,
            peer_pids=tuple(group.pids) if group else (None,) * len(self._peers),
            prompts_not_kept=self._prompts_not_kept(),
            unread_tokens=queue.unread_tokens(),
        )

    def _prompts_not_kept(self) -> int:
        return self._not_kept_earlier + (self._engine.log.prompts_not_kept if self._engine else 0)

    def _not_ready_error(self) -> EngineLost:
        state = "restarting" if self._state == "ready" else self._state
        reason = self._reason.partition("\n")[0]
        message = f"the engine for {self._plan.name} is {state}" + (f": {reason}" if reason else "")
        return EngineLost(message, code="engine_restarting", retry_after_s=1)

    async def _launch(self, *, warm: bool) -> Serving:
        """Start a new engine. A wake skips the warm-up, since a call is already waiting."""
        if self._stopping:
            raise EngineError(f"{self._plan.name} has been stopped")
        self._not_kept_earlier = self._prompts_not_kept()
        engine = self._engine = Engine(self._plan, self._peers)
        self._starts += 1
        try:
            try:
                async with asyncio.timeout(self._plan.config.load_timeout_s):
                    facts = await engine.start()
                    if warm:
                        self._measured = await warm_up(engine, facts.context)
                        await self._open_store()
                    slot_manager = SlotManager(engine, self._store) if self._store else None
                    engine.log.serving = True
                    if warm:
                        await cache_prompts(engine, slot_manager)
            except (EngineLost, TimeoutError) as error:
                raise await engine.explain_failed_start(error) from None
            if self._stopping:
                raise EngineError(f"{self._plan.name} has been stopped")
        except BaseException:
            await engine.stop(graceful=False)
            raise
        self._facts = facts
        dispatcher = self._dispatcher
        dispatcher.queue.set_pace(engine.batch_size(), self._measured.prompt_rate)
        return Serving(
            engine,
            slot_manager,
            self._measured,
            warm=warm,
            open_calls=lambda: dispatcher.open_calls,
            recent_token_s=lambda: dispatcher.queue.token_s,
        )

    async def _open_store(self) -> None:
        plan = self._plan
        if not self._store and plan.config.kv_store and plan.task == "generate":
            self._store = KvStoreClient(plan, await asyncio.to_thread(fingerprint, plan))
        if self._store and self._measured.prompt_rate:
            self._store.prompt_rate = self._measured.prompt_rate

    async def _close_store(self) -> None:
        if store := self._store:
            self._store = None
            await store.close()

    def _serve(self, serving: Serving) -> None:
        self._dispatcher.serve(serving)
        self._set_state("ready")

    async def _supervise(self, serving: Serving) -> None:
        while True:
            began = time.monotonic()
            await self._until_idle_or_failed(serving)
            self._dispatcher.withdraw()
            if serving.has_worked or time.monotonic() - began > _STABLE_S:
                self._failures = 0
            engine = serving.engine
            if engine.failed.done():
                reason = with_log(f"it {engine.failed.result()}", engine.log.tail())
                # Or else a client that repeats a costly request could have the replica replaced.
                self._record_failure(reason, counts=not serving.detector.fired)
                await engine.stop(graceful=False)
            else:
                await self._sleep(serving)
            serving = await self._launch_until_it_works()
            self._serve(serving)

    async def _until_idle_or_failed(self, serving: Serving) -> None:
        failed, limit = serving.engine.failed, self._plan.config.sleep_after_s
        watching = asyncio.create_task(serving.watch())
        try:
            while not failed.done():
                left = limit
                if limit and not self._dispatcher.open_calls:
                    left = limit - (time.monotonic() - self._dispatcher.idle_since)
                    if left <= 0:
                        return
                await asyncio.wait([failed], timeout=left)
        finally:
            watching.cancel()

    async def _sleep(self, serving: Serving) -> None:
        """Stop the engine, and return when a call wants it."""
        self._dispatcher.hold()
        self._falling_asleep = asyncio.create_task(self._save_and_stop(serving))
        await asyncio.shield(self._falling_asleep)
        self._set_state("asleep")
        await self._dispatcher.wait_until_wanted()
        self._wakes += 1
        self._set_state("starting")
        if self._before_wake:
            await self._before_wake(partial(self._refuse_calls, "starting"))

    async def _launch_until_it_works(self) -> Serving:
        while True:
            restart = self._state == "restarting"
            if restart:
                await asyncio.sleep(backoff_s(self._failures))
                self._restarts += 1
            try:
                return await self._launch(warm=restart)
            except Exception as error:
                self._record_failure(str(error) or repr(error))

    def _record_failure(self, reason: str, *, counts: bool = True) -> None:
        self._failures += counts
        logger.error("restarting the engine for %s: %s", self._plan.name, reason)
        self._refuse_calls("restarting", reason)

    def _refuse_calls(self, state: State, reason: str = "") -> None:
        self._set_state(state, reason)
        self._dispatcher.refuse()

    async def _save_and_stop(self, serving: Serving) -> None:
        try:
            if serving.slot_manager:
                await serving.slot_manager.save_all()
        finally:
            await serving.engine.stop()

    async def _stop(self) -> None:
        serving = self._dispatcher.withdraw()
        if self._supervising:
            self._supervising.cancel()
            with suppress(asyncio.CancelledError):
                await self._supervising
        self._refuse_calls("stopped")
        if self._falling_asleep:
            await self._falling_asleep
        if serving:
            await self._save_and_stop(serving)
        elif self._engine:
            await self._engine.stop(graceful=False)
        await self._close_store()

    def _set_state(self, state: State, reason: str = "") -> None:
        if (state, reason) == (self._state, self._reason):
            return
        self._state, self._reason = state, reason
        if self._on_change:
            try:
                self._on_change()
            except Exception:
                logger.exception("could not report the state of %s", self._plan.name)
