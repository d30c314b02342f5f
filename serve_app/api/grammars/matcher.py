"""Follows a grammar as an engine does, with a stack for each way in which a text could go on."""

from collections.abc import Mapping

from serve_app.api.grammars.rules import Alternative, Symbol, TooCostly

MOST_WAYS = 1200
"""Above the 1,000 tools, or values in a tool, that an engine follows apart."""
MOST_PATHS = 10_000
"""Within one token, an engine does not notice that two ways have met again."""

Stack = int
"""Its place in `Matcher.frames`. The empty one is 0."""


class Matcher:
    def __init__(self, rules: Mapping[Symbol, list[Alternative]]) -> None:
        self.steps = 0
        self.frames: list[tuple[int, Stack]] = [(0, 0)]
        """Each stack's top, as a place in the code, and the stack below it, which is older."""
        self.owners: list[Symbol] = [0]
        """The rule of each place in the code."""
        self._code: list[Symbol | None] = [None]
        """All alternatives in a row, with None after each."""
        self._entries: dict[Symbol, list[int]] = {}
        for name, rule in rules.items():
            self._entries[name] = []
            for option in rule:
                self._entries[name].append(len(self._code))
                self._code += (*option, None)
                self.owners += [name] * (len(option) + 1)
        self._numbers: dict[tuple[int, Stack], Stack] = {}
        self._opened: dict[Stack, list[tuple[Symbol, Stack]]] = {}

    def start(self, rule: Symbol) -> frozenset[Stack]:
        return frozenset(self._push(place, 0) for place in self._entries[rule])

    def open(self, start: Stack) -> list[tuple[Symbol, Stack]]:
        """The sets of characters that may come next, each with the stack that it leaves."""
        if start not in self._opened:
            found, seen, waiting = [], {0}, [start]
            while waiting:
                if (stack := waiting.pop()) in seen:
                    continue
                seen.add(stack)
                if len(seen) > MOST_PATHS:
                    raise TooCostly(f"leaves over {MOST_WAYS:,} ways open at once")
                place, below = self.frames[stack]
                symbol, after = self._code[place], self._push(place + 1, below)
                assert symbol is not None
                if symbol < 0:
                    waiting += [self._push(entry, after) for entry in self._entries[symbol]]
                else:
                    found.append((symbol, after))
            self.steps += len(seen)
            self._opened[start] = found
        return self._opened[start]

    def symbols(self, stack: Stack) -> Alternative:
        """Those that have yet to match."""
        found: list[Symbol | None] = []
        while stack:
            place, stack = self.frames[stack]
            found += self._code[place : self._code.index(None, place)]
        return tuple(each for each in found if each is not None)

    def _push(self, place: int, below: Stack) -> Stack:
        if self._code[place] is None:
            return below
        if (frame := (place, below)) not in self._numbers:
            self._numbers[frame] = len(self.frames)
            self.frames.append(frame)
        return self._numbers[frame]
