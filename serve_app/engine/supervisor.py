"""A model's engine over the life of a replica: it serves, sleeps, wakes and is replaced."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from serve_app.engine.calls import Call, Facts, Head, json_object
from serve_app.engine.multinode.group import Peer
from serve_app.engine.options import wordpiece
from serve_app.engine.options.plan import Plan
from serve_app.engine.process.client import Exchange
from serve_app.engine.process.diagnosis import with_log
from serve_app.engine.prompt_cache.kv_store import KvStoreClient, fingerprint
from serve_app.engine.prompt_cache.slot_manager import SlotManager
from serve_app.engine.scheduling.continuation import chat_obstacles
from serve_app.engine.scheduling.pieces import Pieces, can_cut
from serve_app.engine.scheduling.prompt_sizes import PromptSizes
from serve_app.engine.scheduling.scheduled_call import ScheduledCall
from serve_app.engine.scheduling.seen_text import SeenText
from serve_app.engine.scheduling.slot_queue import SlotQueue
from serve_app.engine.server import Engine
from serve_app.engine.serving import Serving
from serve_app.engine.stalls.isolation import Isolation
from serve_app.engine.warmup import Measured, cache_prompts, warm_up
from serve_app.errors import (
    BadRequest,
    DroverError,
    EngineError,
    EngineLost,
    ModelChanged,
    Unavailable,
)

logger = logging.getLogger("drover.engine")

State = Literal["starting", "ready", "asleep", "restarting", "stopped"]

_MAX_BACKOFF_S = 30.0
_STABLE_S = 60.0
_CHAT = "/v1/chat/completions"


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
        self._queue = SlotQueue(plan.config.slots)
        self._sizes = PromptSizes(plan.config.slots, plan.context)
        self._seen = SeenText(plan.config.slots * plan.context)
        self._seen.remember([prompt.strip() for prompt in plan.config.warmup])
        self._isolation = Isolation()
        self._chat_obstacles: tuple[bytes, ...] | Literal["unknown"] | None = "unknown"
        self._store: KvStoreClient | None = None
        self._rewrites_text = wordpiece.applies(plan)
        self._state: State = "starting"
        self._reason = ""
        self._facts: Facts | None = None
        self._engine: Engine | None = None
        self._serving: Serving | None = None
        self._supervising: asyncio.Task[None] | None = None
        self._falling_asleep: asyncio.Task[None] | None = None
        self._stopping: asyncio.Task[None] | None = None
        self._wake_requested = asyncio.Event()
        # Unset from the moment the engine begins to sleep until the wake has succeeded or failed.
        self._awake = asyncio.Event()
        self._awake.set()
        self._measured = Measured()
        self._open_calls = 0
        self._last_used = time.time()
        self._idle_since = time.monotonic()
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
            failures=0 if self._serving and self._serving.has_worked else self._failures,
            peer_pids=tuple(group.pids) if group else (None,) * len(self._peers),
            prompts_not_kept=self._prompts_not_kept(),
            unread_tokens=self._queue.unread_tokens(),
        )

    @asynccontextmanager
    async def call(self, call: Call) -> AsyncIterator[tuple[Head, AsyncIterator[bytes]]]:
        """Wait for a slot, send the call, and yield the reply. Leaving early hangs up on it.

        The body raises `Paused` if the call allows that, and another needs its slot.
        """
        began = time.monotonic()
        self._open_calls += 1
        self._last_used = time.time()
        try:
            if self._rewrites_text:
                call = replace(call, body=await wordpiece.rewritten(call.path, call.body))
            timeout_s = (
                self._plan.config.queue_timeout_s if call.timeout_s is None else call.timeout_s
            )
            async with AsyncExitStack() as stack:
                timeout_s -= await stack.enter_async_context(self._isolation.admit(call, timeout_s))
                generates = call.slots and self._plan.task == "generate"
                request = json_object(call.body) if generates else {}
                scheduled = stack.enter_context(closing(self._enqueue(call, request)))
                scheduled.cuttable = can_cut(self._plan, call, request)
                pieces = Pieces(request, scheduled, self._seen, self._plan.context)
                serving = await self._admit(scheduled, timeout_s)
                queued_s = time.monotonic() - began
                obstacles = await self._obstacles_to(call, serving) if call.continues else None
                send = partial(self._send, serving, call, scheduled, pieces)
                status = await scheduled.start(send, obstacles)
                self._sizes.remember(call)
                yield Head(status, queued_s, self.facts.revision), scheduled
        finally:
            self._open_calls -= 1
            self._last_used = time.time()
            self._idle_since = time.monotonic()

    def _enqueue(self, call: Call, request: Mapping[str, Any]) -> ScheduledCall:
        name, slots = self._plan.name, self._plan.config.slots
        if call.slots > slots:
            raise BadRequest(f"this needs {call.slots} slots, and {name} has {slots}")
        if call.revision and call.revision != self.facts.revision:
            raise ModelChanged(
                f"An update changed the weights or the template of '{name}', so this reply can't "
                "be continued. Send the request again."
            )
        if not self._serving and self._awake.is_set():
            raise self._not_ready_error()
        return ScheduledCall(call, self._queue, self._sizes.unread(call, request))

    async def _admit(self, scheduled: ScheduledCall, timeout: float) -> Serving:
        """Wait until the call has its slots, its turn and an engine."""
        if not (self._serving and scheduled.has_slots):
            self._wake_requested.set()
            try:
                async with asyncio.timeout(timeout):
                    await scheduled.wait_for_slots()
                    await self._awake.wait()
            except TimeoutError:
                what = "was still waking" if scheduled.has_slots else "had no free slot"
                message = f"{self._plan.name} {what} after {timeout:.3g} s; try again later"
                raise Unavailable(message, code="queue_timeout", retry_after_s=1) from None
        await scheduled.wait_for_turn()
        if not self._serving:
            raise self._not_ready_error()
        return self._serving

    async def _obstacles_to(self, call: Call, serving: Serving) -> tuple[bytes, ...] | None:
        """What would keep this call's reply from being continued. The engine is asked once."""
        if call.path != _CHAT:
            return ()
        if self._chat_obstacles == "unknown":
            self._chat_obstacles = await chat_obstacles(serving.engine.client)
        return self._chat_obstacles

    async def _send(
        self, serving: Serving, call: Call, scheduled: ScheduledCall, pieces: Pieces
    ) -> Exchange:
        try:
            return await serving.send(call, scheduled, pieces)
        except OSError:
            raise self._not_ready_error() from None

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
        self._queue.set_pace(engine.batch_size(), self._measured.prompt_rate)
        return Serving(
            engine,
            slot_manager,
            self._measured,
            warm=warm,
            open_calls=lambda: self._open_calls,
            recent_token_s=lambda: self._queue.token_s,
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
        self._serving = serving
        self._idle_since = time.monotonic()
        self._awake.set()
        self._set_state("ready")

    async def _supervise(self, serving: Serving) -> None:
        while True:
            began = time.monotonic()
            await self._until_idle_or_failed(serving)
            self._serving = None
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
                if limit and not self._open_calls:
                    left = limit - (time.monotonic() - self._idle_since)
                    if left <= 0:
                        return
                await asyncio.wait([failed], timeout=left)
        finally:
            watching.cancel()

    async def _sleep(self, serving: Serving) -> None:
        """Stop the engine, and return when a call wants it."""
        self._awake.clear()
        self._wake_requested.clear()
        self._falling_asleep = asyncio.create_task(self._save_and_stop(serving))
        await asyncio.shield(self._falling_asleep)
        self._set_state("asleep")
        await self._wake_requested.wait()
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
        self._queue.refuse_all(self._not_ready_error)
        self._awake.set()

    async def _save_and_stop(self, serving: Serving) -> None:
        try:
            if serving.slot_manager:
                await serving.slot_manager.save_all()
        finally:
            await serving.engine.stop()

    async def _stop(self) -> None:
        serving, self._serving = self._serving, None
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
