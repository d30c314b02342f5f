"""Two readers of a reply's text as it arrives: for tool calls, and for stop sequences."""

import re
import secrets
from collections.abc import Sequence

import orjson

from serve_app.api.body import Json

_OPENING = re.compile(r'"name"\s*:\s*("(?:[^"\\]|\\.)*")\s*,\s*"arguments"\s*:\s*(?=\{)')


def _tight(text: str) -> str:
    return "".join(text.split())


class CallReader:
    """Turns text that follows `call_schema` into tool call deltas."""

    def __init__(self, optional: Sequence[str] = ()) -> None:
        """With the names of `optional` tools, the text may be an answer instead of a call."""
        self.calls = 0
        self.answering = False
        self._openings = [
            _tight(f'{{"name":{orjson.dumps(n).decode()},"arguments":{{') for n in optional
        ]
        self._waiting = ""
        self._depth = 0
        self._in_string = self._escaped = False

    def settle(self, text: str) -> str:
        """Holds the text back for as long as it could begin either a call or an answer.

        A reply that ends there is no answer, and is dropped like any other unfinished opening.
        """
        if not self._openings:
            return text
        text, self._waiting = self._waiting + text, ""
        start = _tight(text)
        if not any(start.startswith(opening) for opening in self._openings):
            if any(opening.startswith(start) for opening in self._openings):
                self._waiting = text
                return ""
            self.answering = True
        self._openings = []
        return text

    def feed(self, text: str) -> list[Json]:
        deltas: list[Json] = []
        while text:
            if self._depth:
                delta: Json = {"index": self.calls - 1, "function": {}}
            else:
                self._waiting += text
                if not (opening := _OPENING.search(self._waiting)):
                    break
                text, self._waiting = self._waiting[opening.end() :], ""
                delta = {
                    "index": self.calls,
                    "id": f"call_{secrets.token_hex(12)}",
                    "type": "function",
                    "function": {"name": orjson.loads(opening[1])},
                }
                self.calls += 1
            end = self._end_of_arguments(text)
            delta["function"]["arguments"], text = text[:end], text[end:]
            deltas.append(delta)
        return deltas

    def _end_of_arguments(self, text: str) -> int:
        for position, character in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    return position + 1
        return len(text)


class StopReader:
    """Ends text at a stop sequence. Unlike the engine, it can say which one that was."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.found: str | None = None
        self._stops = stops
        self._held = ""

    def feed(self, text: str, *, last: bool = False) -> str:
        text = self._held + text
        hits = [(text.find(stop) + len(stop), stop) for stop in self._stops if stop in text]
        if hits:
            end, self.found = min(hits)
            return text[: end - len(self.found)]
        starts = (n for n in range(len(text)) if any(s.startswith(text[n:]) for s in self._stops))
        safe = len(text) if last else next(starts, len(text))
        self._held = text[safe:]
        return text[:safe]
