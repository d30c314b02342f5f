"""The tokens that each key has used. Requests count in memory, and never wait for the database."""

import asyncio
import secrets
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import TYPE_CHECKING

from serve_app.database.rows import Usage, UsageGroup
from serve_app.errors import StorageDown

if TYPE_CHECKING:
    from serve_app.database.usage import UsageStore

SYNC_S = 0.5
_FIRST_READ_S = 5


def today() -> date:
    return datetime.now(UTC).date()


class UsageMeter:
    def __init__(self, store: "UsageStore | None") -> None:
        self._store = store
        self._writer = secrets.token_hex(8)
        self._own: dict[UsageGroup, Usage] = {}
        self._unsaved: set[UsageGroup] = set()
        self._own_tokens: Counter[tuple[date, str]] = Counter()
        self._other_tokens: Counter[tuple[date, str]] = Counter()
        """What other ingress replicas have counted, those that have stopped included."""
        self._counted = asyncio.Event()

    def add(self, key: str, model: str, used: Usage) -> None:
        group = UsageGroup(today(), key.replace("\0", ""), model)  # PostgreSQL can't hold a NUL.
        self._own[group] = self._own.get(group, Usage()).plus(used)
        self._own_tokens[group.day, group.key] += used.tokens
        self._unsaved.add(group)
        self._counted.set()

    def tokens_today(self, key: str, peers: int) -> int:
        own = self._own_tokens[day := today(), key]
        # With no database, each ingress replica takes the others to have seen as much.
        return own + self._other_tokens[day, key] if self._store else own * peers

    async def since(self, first_day: date) -> dict[UsageGroup, Usage]:
        found = await self._store.read(first_day, but=self._writer) if self._store else {}
        for group, used in self._own.items():
            if group.day >= first_day:
                found[group] = found.get(group, Usage()).plus(used)
        return found

    async def start(self, limited: bool) -> None:
        """A restart must not give keys their day's tokens again."""
        if limited:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._read_others(), _FIRST_READ_S)

    async def run(self, limited: Callable[[], bool]) -> None:
        """`limited` says whether any key has `tokens_per_day`, which needs the others' counts."""
        await self._read_others()
        while self._store:
            if not (self._unsaved or limited()):
                await self._counted.wait()
            self._counted.clear()
            await self.save()
            if limited():
                await self._read_others()
            await asyncio.sleep(SYNC_S)

    async def save(self) -> None:
        """What can't be saved is kept for the next time. The database logs why."""
        if self._store and (totals := {group: self._own[group] for group in self._unsaved}):
            with suppress(StorageDown):
                await self._store.write(self._writer, totals)
                self._unsaved -= {g for g, used in totals.items() if self._own[g] == used}

    async def _read_others(self) -> None:
        if self._store:
            with suppress(StorageDown):
                others = await self._store.read(today(), but=self._writer)
                self._other_tokens = Counter()
                for group, used in others.items():
                    self._other_tokens[group.day, group.key] += used.tokens
