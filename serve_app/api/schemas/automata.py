"""Builds a deterministic automaton for a pattern, which can hold rules that a grammar can't say.

Those are look-aheads, lengths beside any pattern, and bounds on groups that vary in length.
"""

import re
from bisect import bisect_left
from dataclasses import dataclass
from itertools import pairwise

from serve_app.api.schemas.characters import EVERYTHING, Ranges, complement
from serve_app.api.schemas.nodes import (
    UNBOUNDED,
    Alternatives,
    Anchor,
    CharacterSet,
    LookAround,
    Node,
    Repeat,
    Sequence,
    walk,
)
from serve_app.api.schemas.parser import parse

# Flags are not read, and a negative look-ahead would then exclude too little.
_FLAGS = re.compile(r"\(\?[a-z]*[ims]")
# JSON has no plain form for most control characters, and languages differ on whether `.` is a `\r`.
_UNWRITTEN: Ranges = ((0, 8), (11, 31), (0xD800, 0xDFFF))
_ANY = CharacterSet(EVERYTHING)
_ANY_TEXT = Repeat(Sequence([_ANY]), 0, UNBOUNDED)
# In Python, `$` also matches before a last line break.
_MORE_THAN_A_BREAK = parse(r"[^\n]|\n[\s\S]")
_MOST_MERGED = 200
_DONE = 0

_Way = tuple[int, frozenset[tuple[bool, "_Ways"]]]
"""A place in the pattern, with the look-aheads that are open and whether each must match."""
_Ways = frozenset[_Way]
_MATCHED: _Ways = frozenset({(_DONE, frozenset())})


@dataclass(frozen=True, slots=True)
class State:
    accepts: bool
    moves: tuple[tuple[Ranges, int], ...]
    """Characters, and the place in the list of the state that they lead to. The first starts."""


class Automata:
    """One request's automata share a limit on work."""

    def __init__(self) -> None:
        self._work = 250_000

    def spend(self, work: int) -> None:
        self._work -= work
        if self._work < 0:
            raise ValueError("the patterns take too much work")

    def of(self, pattern: str, shortest: int, longest: int, *, few: bool) -> list[State] | None:
        """Each state can reach an end. Raises ValueError if there is no such automaton.

        None if only `few` states are of use, and counting the length takes many.
        """
        self.spend(len(pattern))
        if _FLAGS.search(pattern):
            raise ValueError("the pattern has flags")
        states = self._merged(_alive(_Builder(parse(pattern), self).states()))
        if not shortest and longest == UNBOUNDED:
            return states
        counted = self._counted(states, shortest, longest, _MOST_MERGED if few else UNBOUNDED)
        return counted and self._merged(_alive(counted))

    def _counted(
        self, states: list[State], shortest: int, longest: int, most: int
    ) -> list[State] | None:
        pairs, places, counted = [(0, 0)], {(0, 0): 0}, []
        for place, length in pairs:
            if len(pairs) > most:
                return None
            moves, further = [], length + 1 if longest < UNBOUNDED else min(length + 1, shortest)
            for ranges, to in states[place].moves if length < longest else ():
                if (to, further) not in places:
                    places[to, further] = len(pairs)
                    pairs.append((to, further))
                moves.append((ranges, places[to, further]))
            self.spend(4 + 2 * len(moves))
            counted.append(State(states[place].accepts and length >= shortest, tuple(moves)))
        return counted

    def _merged(self, states: list[State]) -> list[State]:
        """Makes one of the states that have the same future, if they are few enough to compare."""
        if len(states) > _MOST_MERGED:
            return states
        kinds = [0] * len(states)
        while True:
            self.spend(sum(1 + len(state.moves) for state in states))
            seen: dict[State, int] = {}
            finer = [seen.setdefault(_renumbered(state, kinds), len(seen)) for state in states]
            if finer == kinds:
                return list(seen)
            kinds = finer


def _renumbered(state: State, places: list[int]) -> State:
    """Moves to a negative place are left out."""
    moves: dict[int, Ranges] = {}
    for ranges, to in state.moves:
        if places[to] >= 0:
            moves[places[to]] = moves.get(places[to], ()) + ranges
    joined = [(complement(complement(ranges)), to) for to, ranges in moves.items()]
    return State(state.accepts, tuple(sorted(joined)))


def _alive(states: list[State]) -> list[State]:
    """Without the states from which a reply could never end."""
    before: list[list[int]] = [[] for _ in states]
    for place, state in enumerate(states):
        for _, to in state.moves:
            before[to].append(place)
    waiting = [place for place, state in enumerate(states) if state.accepts]
    alive = set(waiting)
    while waiting:
        waiting += (found := set(before[waiting.pop()]) - alive)
        alive |= found
    if 0 not in alive:
        raise ValueError("no string meets the rules")
    kept = {place: new for new, place in enumerate(sorted(alive))}
    places = [kept.get(place, -1) for place in range(len(states))]
    return [_renumbered(states[place], places) for place in kept]


class _Builder:
    def __init__(self, tree: Node, automata: Automata) -> None:
        self._spend = automata.spend
        self._places: list[tuple[Node | None, list[int]]] = [(_ANY, [_DONE])]
        """What must hold at each, and the places that follow. A look-ahead's own comes last."""
        sets = [node.ranges for node in walk(tree) if isinstance(node, CharacterSet)]
        sets += [EVERYTHING, _UNWRITTEN, ((10, 10),)]
        edges = sorted({code for ranges in sets for a, b in ranges for code in (a, b + 1)})
        spans = pairwise(edges)
        self._spans = [(low, end - 1) for low, end in spans if not _has(_UNWRITTEN, low)]
        self._start = self._add(Sequence([_ANY_TEXT, tree]), _DONE, negated=False)

    def states(self) -> list[State]:
        found = [self._opened([(self._start, frozenset())], first=True)]
        places, states = {found[0]: 0}, []
        for ways in found:
            moves: list[tuple[Ranges, int]] = []
            for span in self._spans:
                if (after := self._after(ways, span[0])) not in places:
                    places[after] = len(found)
                    found.append(after)
                moves.append(((span,), places[after]))
            states.append(State(self._accepts(ways), tuple(moves)))
        return states

    def _place(self, node: Node | None, following: list[int]) -> int:
        self._spend(1)
        self._places.append((node, following))
        return len(self._places) - 1

    def _add(self, node: Node, then: int, *, negated: bool) -> int:
        """Returns the place at which the node begins."""
        self._spend(1)
        match node:
            case CharacterSet(ranges):
                ranges = complement(ranges if node.negated else complement(ranges))
                return self._place(CharacterSet(ranges), [then])
            case Anchor(starts_anchored=True):
                return self._place(node, [then])
            case Anchor(ends_anchored=True):
                more = _MORE_THAN_A_BREAK if negated else _ANY
                return self._add(LookAround(more, negative=True), then, negated=negated)
            case LookAround(behind=False):
                inner = self._add(node.body, _DONE, negated=negated != node.negative)
                return self._place(node, [then, inner])
            case Sequence():
                for item in reversed(node.items):
                    then = self._add(item, then, negated=negated)
                return then
            case Alternatives():
                branches = [self._add(each, then, negated=negated) for each in node.branches]
                return self._place(None, branches)
            case Repeat(body=body):
                start = then
                if node.most == UNBOUNDED:
                    start = self._place(None, loop := [then])
                    loop.append(self._add(body, start, negated=negated))
                for _ in range(node.least, node.most if node.most < UNBOUNDED else 0):
                    start = self._place(None, [then, self._add(body, start, negated=negated)])
                for _ in range(node.least):
                    start = self._add(body, start, negated=negated)
                return start
        raise ValueError("an automaton can't express this part of the pattern")

    def _opened(self, waiting: list[_Way], *, first: bool) -> _Ways:
        """The ways from these to a character. `first` says whether none has been read."""
        seen = set()
        while waiting:
            self._spend(1)
            if (way := waiting.pop()) in seen:
                continue
            seen.add(way)
            (node, following), looks = self._places[way[0]], way[1]
            if isinstance(node, LookAround):
                ahead = self._opened([(following[1], frozenset())], first=first)
                waiting.append((following[0], looks | {(not node.negative, ahead)}))
            elif node is None or (first and isinstance(node, Anchor)):
                waiting += [(place, looks) for place in following]
        return frozenset(way for way in seen if isinstance(self._places[way[0]][0], CharacterSet))

    def _after(self, ways: _Ways, code: int) -> _Ways:
        self._spend(1 + len(ways))
        moved = []
        for place, looks in ways:
            node, following = self._places[place]
            if isinstance(node, CharacterSet) and _has(node.ranges, code):
                left = {(wanted, self._after(ahead, code)) for wanted, ahead in looks}
                if left.isdisjoint({(True, frozenset()), (False, _MATCHED)}):
                    left -= {(False, frozenset()), (True, _MATCHED)}
                    moved.append((following[0], frozenset(left)))
        after = self._opened(moved, first=False)
        return _MATCHED if after >= _MATCHED else after

    def _accepts(self, ways: _Ways) -> bool:
        return any(
            place == _DONE and all(self._accepts(ahead) == wanted for wanted, ahead in looks)
            for place, looks in ways
        )


def _has(ranges: Ranges, code: int) -> bool:
    """The ranges are sorted and apart."""
    place = bisect_left(ranges, code, key=lambda each: each[1])
    return place < len(ranges) and ranges[place][0] <= code
