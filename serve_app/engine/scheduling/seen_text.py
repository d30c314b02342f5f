"""Finds text in a chat that no other call has had, and that therefore no cache holds."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

_BLOCK = 128
_SHARED = 0


class NewText(NamedTuple):
    text: str
    end: int
    """No other call had a text that begins with this many of its characters."""


def texts_of(request: Mapping[str, Any]) -> list[str]:
    """A chat's texts, without the assistant's. A cache may hold those from writing them."""
    messages, texts = request.get("messages"), []
    for message in messages if isinstance(messages, list) else ():
        if isinstance(message, dict) and message.get("role") != "assistant":
            content = message.get("content")
            for part in content if isinstance(content, list) else [content]:
                text = part.get("text") if isinstance(part, dict) else part
                if isinstance(text, str) and (text := text.strip()):
                    texts.append(text)
    return texts


class SeenText:
    """Keeps hashes of recent texts and of their beginnings, each with the one call that had it."""

    def __init__(self, cached_tokens: int) -> None:
        # This is many times the text that the engine can hold.
        self._most = min(max(2**15, cached_tokens // 4), 2**18)
        self._recent: dict[int, int] = {}
        self._older: dict[int, int] = {}

    def remember(self, texts: Sequence[str], call: int = _SHARED) -> None:
        if len(self._recent) > self._most:
            self._older, self._recent = self._recent, {}
        for text in texts:
            # An agent sends the same texts at every turn, and they are not cut into blocks again.
            if self._recent.get(hash(text)) != _SHARED:
                for key in (hash(text), *(key for key, _ in _beginnings(text))):
                    self._recent[key] = _SHARED if self._had_by_another(key, call) else call

    def first_new(self, texts: Sequence[str], call: int) -> NewText | None:
        for text in texts:
            if not self._had_by_another(hash(text), call):
                for key, end in _beginnings(text):
                    if not self._had_by_another(key, call):
                        return NewText(text, end)
        return None

    def _had_by_another(self, key: int, call: int) -> bool:
        return self._recent.get(key, self._older.get(key, call)) != call


def _beginnings(text: str) -> Iterator[tuple[int, int]]:
    key = 0
    for start in range(0, len(text), _BLOCK):
        key = hash((key, text[start : start + _BLOCK]))
        yield key, min(start + _BLOCK, len(text))
