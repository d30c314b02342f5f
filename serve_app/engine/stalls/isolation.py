"""Runs each suspect of a stall apart from other costly calls, so that the next stall names one."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import cached_property

from serve_app.engine.calls import Call
from serve_app.engine.stalls.blame import costly_fields

_PATIENCE_S = 15.0
"""After this a call goes in regardless. That can cost a restart, but it blames no wrong call."""


@dataclass(eq=False)
class _Entry:
    call: Call
    inside: bool = False

    @cached_property
    def costly(self) -> bool:
        return bool(self.call.suspected or costly_fields(self.call.body))


class Isolation:
    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._suspects = 0
        self._left = asyncio.Event()

    @asynccontextmanager
    async def admit(self, call: Call, timeout_s: float) -> AsyncIterator[float]:
        """Gives the time waited: at most half of `timeout_s`, and none unless a suspect is here."""
        entry, waited_s = _Entry(call), 0.0
        self._entries.append(entry)
        self._suspects += bool(call.suspected)
        try:
            if self._suspects:
                began = time.monotonic()
                patience_s = _PATIENCE_S * 4 ** max(0, call.suspected - 1)
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(patience_s, timeout_s / 2)):
                        while self._must_wait(entry):
                            self._left.clear()
                            await self._left.wait()
                waited_s = time.monotonic() - began
            entry.inside = True
            yield waited_s
        finally:
            self._entries.remove(entry)
            self._suspects -= bool(call.suspected)
            self._left.set()

    def _must_wait(self, entry: _Entry) -> bool:
        place = self._entries.index(entry)
        ahead = (other for n, other in enumerate(self._entries) if n < place or other.inside)
        # Rendering and tokenizing run outside the loop, so they are never taken for a reply.
        alike = (other for other in ahead if bool(other.call.slots) == bool(entry.call.slots))
        return entry.costly and any(
            other.costly if entry.call.suspected else other.call.suspected for other in alike
        )
