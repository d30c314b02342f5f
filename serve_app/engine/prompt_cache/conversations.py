"""Which conversation each slot holds, so that it can be saved before it is lost, and restored.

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
from typing import Any

import orjson

from serve_app.engine.calls import Call
from serve_app.engine.process.client import Exchange
from serve_app.engine.prompt_cache.kv_files import Match
from serve_app.engine.prompt_cache.kv_store import KvStore
from serve_app.engine.prompt_cache.slot_contents import Chain, Holding, best_slot, shares
from serve_app.engine.server import Engine
from serve_app.errors import EngineLost

_TIMING = re.compile(rb'"(cache_n|prompt_n|prompt_ms|predicted_n)": ?(\d+)')
_SAVE_ALL_S = 60.0
_MOST_LOOKUPS = 64


@dataclass(slots=True, eq=False)
class _Slot:
    id: int
    holding: Holding = field(default_factory=Holding)
    leased: bool = False
    restored: Match | None = None
    work: asyncio.Task[None] | None = None
    """The latest save or restore, which runs to its end even if its call is cancelled."""


class Conversations:
    def __init__(self, engine: Engine, store: KvStore) -> None:
        self._engine = engine
        self._store = store
        self._slots = [_Slot(n) for n in range(engine.plan.config.slots)]
        self._turns: dict[Exchange, Callable[[], None]] = {}
        # Calls that the engine places itself may overwrite any idle slot. While one runs nothing
        # is known, so nothing is saved: it could be another tenant's.
        self._unplaced = 0
        self._unplaced_ended = 0

    async def place(self, call: Call, exchange: Exchange) -> bytes:
        """Make a slot ready for the call, and return the body that sends it there."""
        request = _object(call.body)
        chain = self._chain(call, request)
        if not _can_place(call, request):
            self._unplaced += 1
            self._turns[exchange] = self._finish_unplaced
            await self._save_idle()
            return call.body

        running = await self._running() if self._unplaced else set()
        free = {slot.id: slot.holding for slot in self._slots if not slot.leased}
        if exchange.ended:
            return call.body
        idle = {n: holding for n, holding in free.items() if n not in running}
        slot = self._slots[best_slot(idle or free, chain)]
        before, slot.holding, slot.leased = slot.holding, Holding(), True
        exchange.tail = b""
        size = len(call.body)
        self._turns[exchange] = partial(
            self._finish, slot, exchange, chain, size, self._unplaced_ended
        )
        # A token is at least a byte, so a short body needs no look at the store.
        wanted = chain if size >= self._store.min_tokens else {}
        await asyncio.shield(self._schedule(slot, partial(self._swap, slot, before, chain, wanted)))
        return b'{"id_slot":%d,%s' % (slot.id, call.body.lstrip()[1:])

    def finish(self, exchange: Exchange) -> None:
        if finish := self._turns.pop(exchange, None):
            finish()

    async def save_all(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(min(_SAVE_ALL_S, self._engine.plan.config.stall_timeout_s)):
                await self._save_idle()

    async def restore_warmup(self, slot: int, prompt: str) -> None:
        await self._restore(self._slots[slot], [self._warmup_key(prompt)], 0)

    async def hold_warmup(self, slot: int, prompt: str, cached: int, tokens: int) -> None:
        holding = Holding({self._warmup_key(prompt): tokens}, tokens)
        self._slots[slot].holding = holding
        if cached < tokens / 2:
            await self._save(slot, holding)

    def _warmup_key(self, prompt: str) -> str:
        # The operator's own prompts are the one thing that tenants share.
        return self._store.key("warmup", prompt)

    def _chain(self, call: Call, request: Mapping[str, Any]) -> Chain:
        chain = {}
        with suppress(LookupError, TypeError, AttributeError):
            system = request["messages"][0]["content"]
            if prompts := [p for p in self._engine.plan.config.warmup if system.startswith(p)]:
                prompt = max(prompts, key=len)
                chain[self._warmup_key(prompt)] = len(prompt) / len(call.body)
        for prefix, share in zip(call.prefixes, shares(request, len(call.prefixes)), strict=True):
            chain[self._store.key(f"tenant {call.tenant}", prefix)] = share
        return chain if call.prefixes else {}

    async def _swap(self, slot: _Slot, before: Holding, chain: Chain, wanted: Chain) -> None:
        slot.restored = None
        if not before.saved and before.lost(chain) >= self._store.min_tokens:
            await self._save(slot.id, before)
        deeper = []
        for key in reversed(list(wanted)):
            if key in before.marks:
                break
            deeper.append(key)
        if len(deeper) > _MOST_LOOKUPS:
            deeper = deeper[: _MOST_LOOKUPS - 16] + deeper[-16:]
        if deeper:
            await self._restore(slot, deeper, before.shared(chain))

    def _finish(self, slot: _Slot, exchange: Exchange, chain: Chain, size: int, era: int) -> None:
        slot.leased = False
        # Without a reply there is no telling whether the engine began on this prompt.
        if exchange.status != 200 or not exchange.pieces:
            return
        timings = {name: int(value) for name, value in _TIMING.findall(exchange.tail or b"")}
        if b"cache_n" in timings:
            computed = timings.get(b"prompt_n", 0)
            prompt = timings[b"cache_n"] + computed
            if computed >= 64 and timings.get(b"prompt_ms"):
                self._store.prompt_rate = 1000 * computed / timings[b"prompt_ms"]
            if slot.restored:
                useful = timings[b"cache_n"] >= slot.restored.tokens / 4
                self._store.judge(slot.restored, useful=useful)
        elif exchange.abandoned and b'"error":' not in (exchange.tail or b""):
            prompt = size // 4
        else:
            return
        if chain and not self._unplaced and era == self._unplaced_ended:
            marks = {key: round(prompt * share) for key, share in chain.items()}
            tokens = prompt + timings.get(b"predicted_n", 0)
            slot.holding = Holding(marks, tokens, time.monotonic(), saved=False)

    def _finish_unplaced(self) -> None:
        self._unplaced -= 1
        self._unplaced_ended += 1

    async def _save_idle(self) -> None:
        """Save what the idle slots hold, and forget it."""
        for slot in self._slots:
            holding, slot.holding = slot.holding, Holding()
            if not holding.saved:
                self._schedule(slot, partial(self._save, slot.id, holding))
        if working := [slot.work for slot in self._slots if slot.work]:
            await asyncio.wait(working)

    def _schedule(self, slot: _Slot, step: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
        async def after(earlier: asyncio.Task[None] | None) -> None:
            if earlier and not earlier.done():
                await asyncio.wait([earlier])
            with suppress(EngineLost):
                await step()

        slot.work = asyncio.create_task(after(slot.work))
        return slot.work

    async def _save(self, slot: int, holding: Holding) -> None:
        if holding.tokens < self._store.min_tokens or not self._store.active:
            return
        file = self._engine.folder / f"{secrets.token_hex(8)}.slot"
        try:
            status, reply = await self._engine.slot_action(slot, "save", file.name)
            if status == 501:
                self._store.rest("the engine cannot save the slots of this model")
            elif status == 200 and _object(reply).get("n_saved", 0) >= self._store.min_tokens:
                # Only a warm-up's own entry may stand for its key, which all tenants look up.
                common = {self._warmup_key(prompt) for prompt in self._engine.plan.config.warmup}
                own = {key: n for key, n in holding.marks.items() if key not in common}
                self._store.publish(file, own or holding.marks)
        finally:
            file.unlink(missing_ok=True)

    async def _restore(self, slot: _Slot, keys: list[str], have: int) -> None:
        if not self._store.active:
            return
        file = self._engine.folder / f"{secrets.token_hex(8)}.slot"
        try:
            if match := await self._store.fetch(keys, have, file):
                if (await self._engine.slot_action(slot.id, "restore", file.name))[0] == 200:
                    slot.restored = match
                else:
                    self._store.judge(match, useful=False)
        finally:
            file.unlink(missing_ok=True)

    async def _running(self) -> set[int]:
        with suppress(EngineLost, LookupError, TypeError, ValueError):
            slots = orjson.loads((await self._engine.client.fetch("/slots"))[1])
            return {slot["id"] for slot in slots if slot["is_processing"]}
        return set()


def _can_place(call: Call, request: Mapping[str, Any]) -> bool:
    prompt = request.get("prompt")
    several = isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int)
    # The engine's Anthropic route drops `id_slot`.
    return bool(request) and call.slots == 1 and not several and call.path != "/v1/messages"


def _object(body: bytes) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := orjson.loads(body), dict):
            return value
    return {}
