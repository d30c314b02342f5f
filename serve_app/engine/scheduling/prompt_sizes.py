"""Guesses how much of a prompt the engine must read, before the engine has seen it."""

from collections.abc import Mapping
from typing import Any

from serve_app.engine.calls import Call
from serve_app.engine.prompt_cache.cached_prompt import fractions

# Low for prose, so that a guess seldom displaces a prompt of the same size that is being read.
_BYTES_PER_TOKEN = 3
_SMALL_BYTES = 512
_REMEMBERED_PER_SLOT = 4096


class PromptSizes:
    """Takes the beginnings of recent prompts to be cached. The engine corrects a wrong guess."""

    def __init__(self, slots: int, context: int) -> None:
        self._context = context
        self._most = _REMEMBERED_PER_SLOT * min(slots, 16)
        self._recent: set[str] = set()
        self._older: set[str] = set()

    def unread(self, call: Call, request: Mapping[str, Any]) -> int:
        size = float(len(call.body))
        if not call.streamed:
            return round(size / _BYTES_PER_TOKEN)
        if size > _SMALL_BYTES and (known := self._known_prefixes(call.prefixes)):
            size *= 1 - fractions(request, len(call.prefixes))[known - 1]
        return min(round(size / _BYTES_PER_TOKEN), self._context * call.slots)

    def remember(self, call: Call) -> None:
        if len(self._recent) > self._most:
            self._older, self._recent = self._recent, set()
        self._recent.update(call.prefixes)

    def _known_prefixes(self, prefixes: tuple[str, ...]) -> int:
        for count in range(len(prefixes), 0, -1):
            if prefixes[count - 1] in self._recent or prefixes[count - 1] in self._older:
                return count
        return 0
