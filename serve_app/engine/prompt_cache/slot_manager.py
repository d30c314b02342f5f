"""Chooses each call's slot, saving the prompt that it evicts and restoring one that it continues.

Only a model with a `kv_store` uses this. Otherwise the engine picks its slots itself.
"""

import asyncio
import re
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

from serve_app.engine.calls import Call, json_object
from serve_app.engine.process.client import Exchange
from serve_app.engine.prompt_cache.cached_prompt import CachedPrompt, Prefixes, best_slot, fractions
from serve_app.engine.prompt_cache.kv_files import CacheHit
from serve_app.engine.prompt_cache.kv_store import KvStoreClient
from serve_app.engine.server import Engine
from serve_app.errors import EngineLost

_TIMING = re.compile(rb'"(cache_n|prompt_n|prompt_ms|predicted_n)": ?(\d+)')
_PROCESSED = re.compile(rb'"processed": ?(\d+)')
_SAVE_ALL_S = 60.0
_MAX_LOOKUPS = 64


@dataclass(slots=True, eq=False)
class _Slot:
    id: int
    cached: CachedPrompt = field(default_factory=CachedPrompt)
    busy: bool = False
    restored: CacheHit | None = None
    task: asyncio.Task[None] | None = None
    """The latest save or restore, which runs to its end even if its call is cancelled."""


class Assignment(NamedTuple):
    slot: int | None = None
    """None leaves the choice to the engine."""
    restored: bool = False

    def body(self, call: Call) -> bytes:
        if self.slot is None:
            return call.body
        return b'{"id_slot":%d,%s' % (self.slot, call.body.lstrip()[1:])


class SlotManager:
    def __init__(self, engine: Engine, store: KvStoreClient) -> None:
        self._engine = engine
        self._store = store
        self._slots = [_Slot(n) for n in range(engine.plan.config.slots)]
        # The config's `warmup` prompts are the only entries that tenants share.
        self._warmup_keys = {text: store.key("warmup", text) for text in engine.plan.config.warmup}
        # An unassigned call is one whose slots the engine picks, so it may overwrite any idle one.
        # Nothing is saved while one runs, since a slot could then hold another tenant's prompt.
        self._unassigned_running = 0
        self._unassigned_ended = 0

    async def assign(
        self, call: Call, request: Mapping[str, Any], exchange: Exchange
    ) -> Assignment:
        """Make a slot ready for the call."""
        if not _can_assign(call, request):
            self._unassigned_running += 1
            exchange.on_end(self._finish_unassigned)
            await self._save_idle()
            return Assignment()

        processing = await self._processing_slots() if self._unassigned_running else set()
        if exchange.ended:
            return Assignment()
        prefixes = self._prefixes(call, request)
        free = {slot.id: slot.cached for slot in self._slots if not slot.busy}
        idle = {n: cached for n, cached in free.items() if n not in processing}
        slot = self._slots[best_slot(idle or free, prefixes)]
        old, slot.cached, slot.busy = slot.cached, CachedPrompt(), True
        exchange.tail = b""
        size = len(call.body)
        exchange.on_end(partial(self._finish, slot, prefixes, size, self._unassigned_ended))
        await asyncio.shield(self._schedule(slot, partial(self._swap, slot, old, prefixes, size)))
        return Assignment(slot.id, bool(slot.restored))

    async def save_all(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(min(_SAVE_ALL_S, self._engine.plan.config.stall_timeout_s)):
                await self._save_idle()

    async def restore_warmup(self, slot: int, prompt: str) -> None:
        await self._restore(self._slots[slot], [self._warmup_keys[prompt]], 0)

    async def record_warmup(self, slot: int, prompt: str, reused: int, tokens: int) -> None:
        """Note that a slot holds a `warmup` prompt, and save it if it had to be computed."""
        cached = CachedPrompt({self._warmup_keys[prompt]: tokens}, tokens)
        self._slots[slot].cached = cached
        if reused < tokens / 2:
            await self._save(slot, cached)

    def _prefixes(self, call: Call, request: Mapping[str, Any]) -> Prefixes:
        prefixes = {}
        with suppress(LookupError, TypeError, AttributeError):
            system = request["messages"][0]["content"]
            if prompts := [prompt for prompt in self._warmup_keys if system.startswith(prompt)]:
                prompt = max(prompts, key=len)
                prefixes[self._warmup_keys[prompt]] = len(prompt) / len(call.body)
        keys = [self._store.key(f"tenant {call.tenant}", prefix) for prefix in call.prefixes]
        prefixes.update(zip(keys, fractions(request, len(keys)), strict=True))
        return prefixes if keys else {}

    async def _swap(self, slot: _Slot, old: CachedPrompt, prefixes: Prefixes, size: int) -> None:
        """Save the slot's old prompt, and restore a longer prefix of the new one than it has."""
        slot.restored = None
        if not old.saved and old.evicted_by(prefixes) >= self._store.min_tokens:
            await self._save(slot.id, old)
        longer = list(takewhile(lambda key: key not in old.prefix_tokens, reversed(list(prefixes))))
        if len(longer) > _MAX_LOOKUPS:
            longer = longer[: _MAX_LOOKUPS - 16] + longer[-16:]
        # A token is at least a byte, so a short body needs no look at the store.
        if longer and size >= self._store.min_tokens:
            await self._restore(slot, longer, old.reused_by(prefixes))

    def _finish(
        self, slot: _Slot, prefixes: Prefixes, size: int, unassigned_ended: int, exchange: Exchange
    ) -> None:
        """Work out from the end of the reply what the slot holds now."""
        slot.busy = False
        tail = exchange.tail or b""
        last_event = tail.partition(b'\ndata: {"error":')[0].rpartition(b"\ndata: ")[2]
        still_reading = b'"prompt_progress":' in last_event
        undisturbed = not self._unassigned_running and unassigned_ended == self._unassigned_ended
        if still_reading and undisturbed and (read := _PROCESSED.search(last_event)):
            # A paused prompt comes back to this slot. It is incomplete, so it is never saved.
            # The engine goes on for a batch after a hang-up, even if it has reported nothing read.
            tokens = max(1, int(read[1]))
            known = {key: min(tokens, round(size // 4 * part)) for key, part in prefixes.items()}
            slot.cached = CachedPrompt(known, tokens, time.monotonic())
        if exchange.status != 200 or not exchange.pieces or still_reading:
            return
        timings = {name: int(value) for name, value in _TIMING.findall(tail)}
        if b"cache_n" in timings:
            computed = timings.get(b"prompt_n", 0)
            prompt = timings[b"cache_n"] + computed
            if computed >= 64 and timings.get(b"prompt_ms"):
                self._store.prompt_rate = 1000 * computed / timings[b"prompt_ms"]
            if slot.restored:
                useful = timings[b"cache_n"] >= slot.restored.tokens / 4
                self._store.record_restore(slot.restored, useful=useful)
        elif exchange.abandoned and b'"error":' not in tail:
            prompt = size // 4
        else:
            return
        if prefixes and undisturbed:
            prefix_tokens = {key: round(prompt * fraction) for key, fraction in prefixes.items()}
            tokens = prompt + timings.get(b"predicted_n", 0)
            slot.cached = CachedPrompt(prefix_tokens, tokens, time.monotonic(), saved=False)

    def _finish_unassigned(self, _: Exchange) -> None:
        self._unassigned_running -= 1
        self._unassigned_ended += 1

    async def _save_idle(self) -> None:
        """Save what the idle slots hold, and forget it."""
        for slot in self._slots:
            cached, slot.cached = slot.cached, CachedPrompt()
            if not cached.saved:
                self._schedule(slot, partial(self._save, slot.id, cached))
        if tasks := [slot.task for slot in self._slots if slot.task]:
            await asyncio.wait(tasks)

    def _schedule(self, slot: _Slot, step: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
        async def after(earlier: asyncio.Task[None] | None) -> None:
            if earlier and not earlier.done():
                await asyncio.wait([earlier])
            with suppress(EngineLost):
                await step()

        slot.task = asyncio.create_task(after(slot.task))
        return slot.task

    async def _save(self, slot: int, cached: CachedPrompt) -> None:
        if cached.tokens < self._store.min_tokens or self._store.suspended:
            return
        file = self._engine.folder / f"{secrets.token_hex(8)}.slot"
        try:
            status, reply = await self._engine.slot_action(slot, "save", file.name)
            if not self._store.has_room(file):  # The file may be cut off.
                return
            if status == 501:
                self._store.suspend("the engine cannot save the slots of this model")
            elif status == 200 and json_object(reply).get("n_saved", 0) >= self._store.min_tokens:
                # All tenants look up the warm-up keys, so no conversation is stored under one.
                shared = self._warmup_keys.values()
                own = {key: n for key, n in cached.prefix_tokens.items() if key not in shared}
                self._store.publish(file, own or cached.prefix_tokens)
        finally:
            file.unlink(missing_ok=True)

    async def _restore(self, slot: _Slot, keys: list[str], cached_tokens: int) -> None:
        if self._store.suspended:
            return
        file = self._engine.folder / f"{secrets.token_hex(8)}.slot"
        try:
            if hit := await self._store.fetch(keys, cached_tokens, file):
                if (await self._engine.slot_action(slot.id, "restore", file.name))[0] == 200:
                    slot.restored = hit
                else:
                    self._store.record_restore(hit, useful=False)
        finally:
            file.unlink(missing_ok=True)

    async def _processing_slots(self) -> set[int]:
        with suppress(EngineLost, LookupError, TypeError, ValueError):
            slots = await self._engine.get_json("/slots")
            return {slot["id"] for slot in slots if slot["is_processing"]}
        return set()


def _can_assign(call: Call, request: Mapping[str, Any]) -> bool:
    prompt = request.get("prompt")
    several = isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int)
    return bool(request) and call.slots == 1 and not several
