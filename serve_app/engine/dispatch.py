"""Takes a model's calls, and sends each to whichever engine serves when its turn comes."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from serve_app.engine.calls import Call, Facts, Head, json_object
from serve_app.engine.options import wordpiece
from serve_app.engine.options.plan import Plan
from serve_app.engine.process.client import Exchange
from serve_app.engine.scheduling.continuation import chat_obstacles
from serve_app.engine.scheduling.pieces import Pieces, can_cut
from serve_app.engine.scheduling.prompt_sizes import PromptSizes
from serve_app.engine.scheduling.scheduled_call import ScheduledCall
from serve_app.engine.scheduling.seen_text import SeenText
from serve_app.engine.scheduling.slot_queue import SlotQueue
from serve_app.engine.serving import Serving
from serve_app.engine.stalls.isolation import Isolation
from serve_app.errors import BadRequest, EngineLost, ModelChanged, Unavailable

_CHAT = "/v1/chat/completions"


class Dispatcher:
    """It refuses calls until it is given an engine with `serve`."""

    def __init__(
        self, plan: Plan, facts: Callable[[], Facts], not_ready: Callable[[], EngineLost]
    ) -> None:
        self.queue = SlotQueue(plan.config.slots)
        self.serving: Serving | None = None
        self.open_calls = 0
        self.last_used = time.time()
        self.idle_since = time.monotonic()
        self._plan, self._facts, self._not_ready = plan, facts, not_ready
        self._sizes = PromptSizes(plan.config.slots, plan.context)
        self._seen = SeenText(plan.config.slots * plan.context)
        self._seen.remember([prompt.strip() for prompt in plan.config.warmup])
        self._isolation = Isolation()
        self._chat_obstacles: tuple[bytes, ...] | Literal["unknown"] | None = "unknown"
        self._rewrites_text = wordpiece.applies(plan)
        self._wanted = asyncio.Event()
        # Unset from the moment the engine begins to sleep until the wake has succeeded or failed.
        self._awake = asyncio.Event()
        self._awake.set()

    def serve(self, serving: Serving) -> None:
        self.serving, self.idle_since = serving, time.monotonic()
        self._awake.set()

    def withdraw(self) -> Serving | None:
        """No further call goes to the engine that was serving, which this returns."""
        serving, self.serving = self.serving, None
        return serving

    def hold(self) -> None:
        """Calls wait for the next engine, since this one is going to sleep."""
        self._awake.clear()
        self._wanted.clear()

    async def wait_until_wanted(self) -> None:
        """Returns once a call has come since `hold`."""
        await self._wanted.wait()

    def refuse(self) -> None:
        """Calls fail at once, the waiting ones too, so that another replica can take them."""
        self.queue.refuse_all(self._not_ready)
        self._awake.set()

    @asynccontextmanager
    async def call(self, call: Call) -> AsyncIterator[tuple[Head, AsyncIterator[bytes]]]:
        """Wait for a slot, send the call, and yield the reply. Leaving early hangs up on it.

        The body raises `Paused` if the call allows that, and another needs its slot.
        """
        began = time.monotonic()
        self.open_calls += 1
        self.last_used = time.time()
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
                pieces = Pieces(request, scheduled, self._seen, self._plan.context)
                serving = await self._admit(scheduled, timeout_s)
                queued_s = time.monotonic() - began
                obstacles = await self._obstacles_to(call, serving) if call.continues else None
                send = partial(self._send, serving, call, scheduled, pieces)
                status = await scheduled.start(send, obstacles)
                self._sizes.remember(call)
                yield Head(status, queued_s, self._facts().revision), scheduled
        finally:
            self.open_calls -= 1
            self.last_used = time.time()
            self.idle_since = time.monotonic()

    def _enqueue(self, call: Call, request: Mapping[str, Any]) -> ScheduledCall:
        name, slots = self._plan.name, self._plan.config.slots
        if call.slots > slots:
            raise BadRequest(f"this needs {call.slots} slots, and {name} has {slots}")
        if call.revision and call.revision != self._facts().revision:
            raise ModelChanged(
                f"An update changed the weights or the template of '{name}', so this reply can't "
                "be continued. Send the request again."
            )
        if not self.serving and self._awake.is_set():
            raise self._not_ready()
        unread, cuttable = self._sizes.unread(call, request), can_cut(self._plan, call, request)
        return ScheduledCall(call, self.queue, unread, cuttable=cuttable)

    async def _admit(self, scheduled: ScheduledCall, timeout: float) -> Serving:
        """Wait until the call has its slots, its turn and an engine."""
        if not (self.serving and scheduled.has_slots):
            self._wanted.set()
            try:
                async with asyncio.timeout(timeout):
                    await scheduled.wait_for_slots()
                    await self._awake.wait()
            except TimeoutError:
                what = "was still waking" if scheduled.has_slots else "had no free slot"
                message = f"{self._plan.name} {what} after {timeout:.3g} s; try again later"
                raise Unavailable(message, code="queue_timeout", retry_after_s=1) from None
        await scheduled.wait_for_turn()
        if not self.serving:
            raise self._not_ready()
        return self.serving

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
            raise self._not_ready() from None
