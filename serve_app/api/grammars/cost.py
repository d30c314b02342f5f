"""Finds how many ways an engine has to follow at once to match a grammar.

An engine keeps a stack for each way in which the reply so far could go on, and tries every token
of the vocabulary against each. All of its slots wait meanwhile.
"""

import heapq
from collections import Counter, deque
from collections.abc import Iterable

from serve_app.api.grammars.lookahead import Lookahead
from serve_app.api.grammars.matcher import MOST_PATHS, MOST_WAYS, Matcher, Stack
from serve_app.api.grammars.rules import Grammar, Symbol, TooCostly, split_sets

_LONG_TOKEN = 32
_MOST_HEIGHT = 500
_MOST_SCANNED = 100_000_000
_RANGES_PER_WAY = 8
_BROAD_SET, _BROAD_WEIGHT = 10, 4
_DEEPEST_SEARCH = 24
"""The times that a rule is followed into itself."""
_SEARCH_STEPS = 300_000
_MOST_UNEXPLAINED = 64
"""More matches of one text than this, in a search that did not end, may be growing still."""


def ways(grammar: Grammar, lookahead: Lookahead) -> int:
    """The most ways that are open at once. Raises TooCostly above the limits.

    A search that ends unfinished, with nothing found above them, gives the limit itself.
    """
    weights = {each: _weight(grammar, each) for each in grammar.listed}
    widest = _at_starts(lookahead, weights)
    starts = lookahead.undecided()
    # Where the next character settles everything, no two ways have the same set.
    if sum(weights.values()) > MOST_WAYS:
        starts |= {~0}
    return max(widest, _Search(lookahead, weights).widest(starts)) if starts else widest


def _weight(grammar: Grammar, characters: Symbol) -> int:
    """Many tokens get past a broad set, and have their other characters tried too."""
    size, rest = 0, characters
    while rest and size <= _BROAD_SET:
        span = rest.bit_length() - 1
        size, rest = size + grammar.spans[span + 1] - grammar.spans[span], rest ^ (1 << span)
    plain = _BROAD_WEIGHT if size > _BROAD_SET else 1
    return plain + grammar.listed[characters] // _RANGES_PER_WAY


def _checked(count: int) -> int:
    if count > MOST_WAYS:
        raise TooCostly(f"leaves over {MOST_WAYS:,} ways open at once")
    return count


def _at_starts(lookahead: Lookahead, weights: dict[Symbol, int]) -> int:
    """An engine walks every path into every rule, even an unused one, when it loads a grammar."""
    if max(lookahead.height.values()) > _MOST_HEIGHT:
        raise TooCostly(f"begins over {_MOST_HEIGHT} rules within one another at once")
    paths, scanned = dict(weights), dict.fromkeys(weights, 0)
    for name in lookahead.order:
        rule, leading = lookahead.rules[name], lookahead.leading[name]
        paths[name] = _checked(sum(map(paths.__getitem__, leading)) or 1)
        scanned[name] = len(rule) + sum(map(len, rule)) + sum(map(scanned.__getitem__, leading))
    if sum(scanned.values()) > _MOST_SCANNED:
        raise TooCostly("begins too many rules with the same large one")
    widest = max(paths.values())
    for rule in lookahead.rules.values():
        for option in rule:
            run = 0
            for symbol in option:
                if symbol in lookahead.empty:
                    run += paths[symbol]
                    widest = max(widest, run)
                else:
                    run = 0
    return _checked(widest)


class _Search(Matcher):
    """Feeds an engine's matcher the texts that keep most ways open, for a bounded time.

    Ambiguity can't be decided in general, so this starts from every rule that may have some.
    """

    def __init__(self, lookahead: Lookahead, weights: dict[Symbol, int]) -> None:
        super().__init__(lookahead.rules)
        self._weights, self._recursive = weights, lookahead.recursive
        self._nesting, self._likeness = [0], [0]
        """For each stack: the most times that it is within one rule, and what it counts as."""
        self._seen: set[int] = set()

    def widest(self, starts: Iterable[Symbol]) -> int:
        nearest = deque(map(self.start, sorted(starts, reverse=True)))
        self._note_stacks()
        crowded: list[tuple[int, int, frozenset[Stack]]] = []
        widest = most_stacks = turn = 0
        while (nearest or crowded) and self.steps < _SEARCH_STEPS:
            # Turns alternate, so that neither many dull texts nor one endless one take them all.
            turn += 1
            use_crowded = crowded and (turn % 2 or not nearest)
            stacks = heapq.heappop(crowded)[2] if use_crowded else nearest.popleft()
            self.steps += 1 + len(stacks)
            likeness = hash(tuple(sorted(self._likeness[each] for each in stacks)))
            if likeness in self._seen:
                continue
            self._seen.add(likeness)
            count, following = self._following(stacks)
            widest, most_stacks = max(widest, count), max(most_stacks, len(stacks))
            for each in following:
                nearest.append(each)
                if len(each) > 1:
                    heapq.heappush(crowded, (-len(each), turn, each))
        if nearest and most_stacks > _MOST_UNEXPLAINED:
            raise TooCostly("can match the same text in too many ways")
        return MOST_WAYS if nearest else widest

    def _following(self, stacks: frozenset[Stack]) -> tuple[int, list[frozenset[Stack]]]:
        """How many ways are open, and the stacks after each character that could come."""
        paths = [way for stack in stacks for way in self.open(stack)]
        if len(paths) > MOST_PATHS:
            raise TooCostly("can match the same text in too many ways")
        self._note_stacks()
        distinct = set(paths)
        count = _checked(sum(self._weights[characters] for characters, _ in distinct))
        by_set: dict[Symbol, list[Stack]] = {}
        for characters, after in paths:
            by_set.setdefault(characters, []).append(after)
        following = []
        for characters, found in split_sets(by_set):
            self.steps += len(found) + len(by_set) // 16
            if self.steps > 2 * _SEARCH_STEPS:
                raise TooCostly("takes too long to check")
            if len(after_it := frozenset(found)) < len(found):
                self._try_run(found, characters & -characters)
            if max(self._nesting[each] for each in after_it) <= _DEEPEST_SEARCH:
                following.append(after_it)
        return count, following

    def _try_run(self, stacks: list[Stack], character: Symbol) -> None:
        """Long tokens are mostly runs of one character, along which paths can multiply."""
        counts = Counter(stacks)
        for _ in range(_LONG_TOKEN):
            before, counts, paths = counts, Counter(), 0
            for stack, count in before.items():
                opened = self.open(stack)
                paths += count * len(opened)
                self.steps += 1 + len(opened) // 4
                for characters, after in opened:
                    if characters & character:
                        counts[after] += count
            if paths > MOST_PATHS * _LONG_TOKEN // 4:
                raise TooCostly("can match the same text in too many ways")
            if not counts:
                return

    def _note_stacks(self) -> None:
        for place, below in self.frames[len(self._nesting) :]:
            nesting, under = self._nesting[below], self._likeness[below]
            if self.owners[place] in self._recursive:
                # Stacks that differ only deep in a recursion count as alike, so the search ends.
                nesting, under = max(nesting, self._times(place, below)), self.frames[below][0]
            self._nesting.append(nesting)
            self._likeness.append(hash((place, under)))

    def _times(self, place: int, stack: Stack) -> int:
        times = frames = 0
        while stack:
            top, stack = self.frames[stack]
            times, frames = times + (top == place), frames + 1
        self.steps += frames // 16
        return times
