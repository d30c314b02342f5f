"""A model's engine over the life of a replica: it serves, sleeps, wakes and is replaced."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from serve_app.engine.calls import Call, Facts, Head
from serve_app.engine.multinode.group import Peer
from serve_app.engine.options import wordpiece
from serve_app.engine.options.plan import Plan
from serve_app.engine.process.client import Exchange
from serve_app.engine.process.diagnosis import with_log
from serve_app.engine.prompt_cache.conversations import Conversations
from serve_app.engine.prompt_cache.kv_store import KvStore
from serve_app.engine.server import Engine
from serve_app.engine.slot_queue import SlotQueue
from serve_app.engine.warmup import cache_prompts, warm_up
from serve_app.engine.watchdog import Watchdog
from serve_app.errors import BadRequest, DroverError, EngineError, EngineLost, Unavailable

logger = logging.getLogger("drover.engine")

State = Literal["starting", "ready", "asleep", "restarting", "stopped"]

_LONGEST_BACKOFF_S = 30.0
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


@dataclass(frozen=True, slots=True)
class _Serving:
    engine: Engine
    watchdog: Watchdog
    conversations: Conversations | None


def backoff_s(failures: int) -> float:
    """No wait after one failure, then half a second, doubling."""
    return min(_LONGEST_BACKOFF_S, 0.5 * 2.0 ** min(failures - 2, 10)) if failures > 1 else 0.0


class Supervisor:
    facts: Facts
    """Known once `start` has returned."""

    def __init__(
        self, plan: Plan, *, peers: Sequence[Peer] = (), on_change: Callable[[], None] | None = None
    ) -> None:
        self._plan, self._peers = plan, peers
        self._on_change = on_change
        self._queue = SlotQueue(plan.config.slots)
        self._store = KvStore(plan) if plan.config.kv_store and plan.task == "generate" else None
        self._rewrites = wordpiece.applies(plan)
        self._state: State = "starting"
        self._reason = ""
        self._engine: Engine | None = None
        self._serving: _Serving | None = None
        self._life: asyncio.Task[None] | None = None
        self._retiring: asyncio.Task[None] | None = None
        self._stopping: asyncio.Task[None] | None = None
        self._wanted = asyncio.Event()
        # Clear from the moment it begins to sleep until the wake has succeeded or failed.
        self._awake = asyncio.Event()
        self._awake.set()
        self._prompt_rate: float | None = None
        self._calls = 0
        self._last_used = time.time()
        self._idle_since = time.monotonic()
        self._starts = self._wakes = self._restarts = self._failures = 0

    async def start(self) -> None:
        """One attempt. Raises EngineError, or ConfigError where another would fail too."""
        try:
            serving = await self._launch(warm=True)
        except BaseException as error:
            if self._store:
                await self._store.close()
            if isinstance(error, DroverError) and not self._stopping:
                self._failures += 1
                self._enter("starting", error.message)
            raise
        self._failures = 0
        self._serve(serving)
        self._life = asyncio.create_task(self._live(serving))

    async def stop(self) -> None:
        """Save caches and end the engine. Calls that are still running are lost."""
        self._stopping = self._stopping or asyncio.create_task(self._stop())
        await asyncio.shield(self._stopping)

    def snapshot(self) -> Snapshot:
        process = self._engine and self._engine.process
        group = self._engine and self._engine.group
        return Snapshot(
            state=self._state,
            reason=self._reason,
            pid=process.pid if process and not process.exited.done() else None,
            busy=self._queue.busy,
            queued=self._queue.queued,
            last_used=self._last_used,
            starts=self._starts,
            wakes=self._wakes,
            restarts=self._restarts,
            failures=self._failures,
            peer_pids=tuple(group.pids) if group else (None,) * len(self._peers),
        )

    @asynccontextmanager
    async def call(self, call: Call) -> AsyncIterator[tuple[Head, AsyncIterator[bytes]]]:
        """Wait for a slot and the engine's status. Leaving the context stops the generation."""
        began = time.monotonic()
        self._calls += 1
        self._last_used = time.time()
        try:
            if self._rewrites:
                call = replace(call, body=await wordpiece.rewritten(call.path, call.body))
            serving = self._serving
            if not serving or not self._queue.take_now(call.slots):
                serving = await self._admit(call)
            queued_s = time.monotonic() - began
            exchange = await self._send(serving, call)
            try:
                yield Head(await exchange.head(), queued_s), exchange
            finally:
                exchange.abandon()
        finally:
            self._calls -= 1
            self._last_used = time.time()
            self._idle_since = time.monotonic()

    async def _admit(self, call: Call) -> _Serving:
        """Wait until the call has its slots and an engine."""
        name, config = self._plan.name, self._plan.config
        if call.slots > config.slots:
            raise BadRequest(f"this needs {call.slots} slots, and {name} has {config.slots}")
        if not self._serving and self._awake.is_set():
            raise self._absent()
        self._wanted.set()
        timeout = config.queue_timeout_s if call.timeout_s is None else call.timeout_s
        held = self._queue.take_now(call.slots)
        try:
            async with asyncio.timeout(timeout):
                if not held:
                    await self._queue.take(call)
                    held = True
                await self._awake.wait()
            if not self._serving:
                raise self._absent()
        except BaseException as error:
            if held:
                self._queue.release(call.slots)
            if not isinstance(error, TimeoutError):
                raise
            what = "was still waking" if held else "had no free slot"
            message = f"{name} {what} after {timeout:.3g} s; try again later"
            raise Unavailable(message, code="queue_timeout", retry_after_s=1) from None
        return self._serving

    async def _send(self, serving: _Serving, call: Call) -> Exchange:
        """Hand the call to the engine. Its slots come free when the engine is done with it."""
        engine, body = serving.engine, call.body
        exchange = engine.exchange(partial(self._ended, serving, call))
        try:
            if serving.conversations and call.slots:
                body = await serving.conversations.place(call, exchange)
            await engine.client.send(exchange, call.path, body)
        except OSError as error:
            if isinstance(error, ConnectionRefusedError | FileNotFoundError):
                engine.fail(f"stopped listening ({error.strerror})")
            exchange.close()
            raise self._absent() from None
        except BaseException:
            exchange.close()
            raise
        return exchange

    def _ended(self, serving: _Serving, call: Call, exchange: Exchange) -> None:
        if serving.conversations:
            serving.conversations.finish(exchange)
        if call.slots and exchange.status == 200 and exchange.pieces:
            serving.watchdog.served()
            if exchange.complete and serving is self._serving:
                self._failures = 0
        self._queue.release(call.slots)

    def _absent(self) -> EngineLost:
        state = "restarting" if self._state == "ready" else self._state
        reason = self._reason.partition("\n")[0]
        message = f"the engine for {self._plan.name} is {state}" + (f": {reason}" if reason else "")
        return EngineLost(message, code="engine_restarting", retry_after_s=1)

    async def _launch(self, *, warm: bool) -> _Serving:
        if self._stopping:
            raise EngineError(f"{self._plan.name} has been stopped")
        gpus = self._engine.gpus if self._engine and not warm else ()
        engine = self._engine = Engine(self._plan, gpus, self._peers)
        self._starts += 1
        conversations = Conversations(engine, self._store) if self._store else None
        try:
            try:
                async with asyncio.timeout(self._plan.config.load_timeout_s):
                    await engine.start()
                    if warm:
                        self._prompt_rate = await warm_up(engine)
                        if self._store:
                            await self._store.open(self._prompt_rate)
                    engine.log.serving = True
                    if warm:
                        await cache_prompts(engine, conversations)
            except (EngineLost, TimeoutError) as error:
                raise await engine.explain(error) from None
            if self._stopping:
                raise EngineError(f"{self._plan.name} has been stopped")
        except BaseException:
            await engine.stop(gently=False)
            raise
        self.facts = engine.facts
        return _Serving(engine, Watchdog(engine, self._prompt_rate), conversations)

    def _serve(self, serving: _Serving) -> None:
        self._serving = serving
        self._idle_since = time.monotonic()
        self._awake.set()
        self._enter("ready")

    async def _live(self, serving: _Serving) -> None:
        while True:
            began = time.monotonic()
            await self._until_idle_or_failed(serving)
            self._serving = None
            if time.monotonic() - began > _STABLE_S:
                self._failures = 0
            engine = serving.engine
            if engine.failed.done():
                self._fault(with_log(f"it {engine.failed.result()}", engine.log.tail()))
                await engine.stop(gently=False)
            else:
                await self._sleep(serving)
            serving = await self._replace()
            self._serve(serving)

    async def _until_idle_or_failed(self, serving: _Serving) -> None:
        failed, limit = serving.engine.failed, self._plan.config.sleep_after_s
        watching = asyncio.create_task(serving.watchdog.run())
        try:
            while not failed.done():
                left = limit
                if limit and not self._calls:
                    left = limit - (time.monotonic() - self._idle_since)
                    if left <= 0:
                        return
                await asyncio.wait([failed], timeout=left)
        finally:
            watching.cancel()

    async def _sleep(self, serving: _Serving) -> None:
        """Stop the engine, and return when a call wants it."""
        self._awake.clear()
        self._wanted.clear()
        self._retiring = asyncio.create_task(self._retire(serving))
        await asyncio.shield(self._retiring)
        self._enter("asleep")
        await self._wanted.wait()
        self._wakes += 1
        self._enter("starting")

    async def _replace(self) -> _Serving:
        while True:
            restart = self._state == "restarting"
            if restart:
                await asyncio.sleep(backoff_s(self._failures))
                self._restarts += 1
            try:
                return await self._launch(warm=restart)
            except Exception as error:
                self._fault(str(error) or repr(error))

    def _fault(self, reason: str) -> None:
        self._failures += 1
        logger.error("restarting the engine for %s: %s", self._plan.name, reason)
        self._turn_away("restarting", reason)

    def _turn_away(self, state: State, reason: str = "") -> None:
        self._enter(state, reason)
        self._queue.refuse_all(self._absent)
        self._awake.set()

    async def _retire(self, serving: _Serving) -> None:
        try:
            if serving.conversations:
                await serving.conversations.save_all()
        finally:
            await serving.engine.stop()

    async def _stop(self) -> None:
        serving, self._serving = self._serving, None
        if self._life:
            self._life.cancel()
            with suppress(asyncio.CancelledError):
                await self._life
        self._turn_away("stopped")
        if self._retiring:
            await self._retiring
        if serving:
            await self._retire(serving)
        elif self._engine:
            await self._engine.stop(gently=False)
        if self._store:
            await self._store.close()

    def _enter(self, state: State, reason: str = "") -> None:
        if (state, reason) == (self._state, self._reason):
            return
        self._state, self._reason = state, reason
        if self._on_change:
            try:
                self._on_change()
            except Exception:
                logger.exception("could not report the state of %s", self._plan.name)
