"""Rewrites a grammar so that alternatives share their prefixes. It matches the same texts."""

from collections.abc import Iterable

from serve_app.api.grammars.lookahead import Lookahead
from serve_app.api.grammars.rules import (
    Alternative,
    Grammar,
    Symbol,
    TooCostly,
    overlap,
    split_sets,
)

_STEPS = 600_000
_SYMBOLS_PER_STEP = 16


def shared(grammar: Grammar, lookahead: Lookahead, *, through_recursion: bool) -> Grammar:
    """Raises TooCostly if that takes too long, as it does for ever through some recursions."""
    return Grammar(_Sharing(lookahead, through_recursion).rules(), grammar.spans)


class _Sharing:
    """Each new rule stands for a set of old alternatives, or of what is left of them."""

    def __init__(self, lookahead: Lookahead, through_recursion: bool) -> None:
        self._lookahead = lookahead
        self._closed = set() if through_recursion else lookahead.recursive - lookahead.empty
        self._sets: list[frozenset[Alternative]] = []
        self._symbols: dict[frozenset[Alternative], Symbol] = {}
        self._kept: dict[Symbol, Symbol] = {}
        self._steps = 0

    def rules(self) -> list[list[Alternative]]:
        self._keep(~0)
        # The list grows while it is read.
        return [self._rule(options) for options in self._sets]

    def _rule(self, options: frozenset[Alternative]) -> list[Alternative]:
        tails, ends = self._by_head(options)
        by_tails: dict[frozenset[Alternative], Symbol] = {}
        sets = {head: found for head, found in tails.items() if head >= 0}
        if clash := overlap(sets):
            self._step(sum(bool(each & clash) for each in sets) * clash.bit_count() // 4)
        for characters, found in split_sets(sets):
            self._spend(found)
            key = frozenset(found)
            by_tails[key] = by_tails.get(key, 0) | characters
        rule = [(head, *self._rest(found)) for found, head in by_tails.items()]
        rule += [(self._keep(s), *self._rest(frozenset(tails[s]))) for s in tails if s < 0]
        return rule + [()] * ends or [(0,)]

    def _by_head(
        self, options: frozenset[Alternative]
    ) -> tuple[dict[Symbol, list[Alternative]], bool]:
        """Opens leading rules until those left can be told apart. Also says if one may end."""
        lookahead, seen, fresh = self._lookahead, set(options), list(options)
        tails: dict[Symbol, list[Alternative]] = {}
        while True:
            for option in filter(None, fresh):
                tails.setdefault(option[0], []).append(option[1:])
            self._step(len(tails))
            if not (rules := [head for head in tails if head < 0 and head not in self._closed]):
                return tails, () in seen
            clash = overlap(lookahead.first((head,)) for head in tails)
            alone = len(tails) == 1 and () not in seen and len(seen) == len(options)
            unclear = [
                head
                for head in rules
                if clash & lookahead.first((head,))
                or (head in lookahead.empty and not alone)
                or self._runs_on(head, tails[head])
            ]
            if not unclear:
                return tails, () in seen
            # One rule may begin with another, which can then stay whole.
            highest, fresh = max(map(lookahead.height.__getitem__, unclear)), []
            for head in unclear:
                if lookahead.height[head] == highest:
                    for tail in tails.pop(head):
                        opened = [option + tail for option in lookahead.rules[head]]
                        self._spend(opened)
                        fresh += set(opened) - seen
                        seen.update(opened)

    def _runs_on(self, rule: Symbol, tails: Iterable[Alternative], start: int = 0) -> bool:
        """Whether a character could belong both to the rule and to what follows it at `start`."""
        lookahead = self._lookahead
        if not (more := lookahead.more[rule]) or rule in self._closed:
            return False
        for tail in tails:
            for place in range(start, len(tail)):
                self._step(1)
                if more & lookahead.first(tail[place : place + 1]):
                    return True
                if tail[place] not in lookahead.empty:
                    break
        return False

    def _rest(self, tails: frozenset[Alternative]) -> Alternative:
        """What they all begin with, and then a rule for the remainder."""
        prefix: list[Symbol] = []
        for place, (symbol, other) in enumerate(zip(min(tails), max(tails), strict=False)):
            if symbol != other or (symbol < 0 and self._runs_on(symbol, tails, place + 1)):
                break
            prefix.append(self._keep(symbol) if symbol < 0 else symbol)
        rest = frozenset(tail[len(prefix) :] for tail in tails)
        return tuple(prefix) if rest == {()} else (*prefix, self._symbol(rest))

    def _keep(self, rule: Symbol) -> Symbol:
        if rule not in self._kept:
            self._kept[rule] = self._symbol(frozenset(self._lookahead.rules[rule]))
        return self._kept[rule]

    def _symbol(self, options: frozenset[Alternative]) -> Symbol:
        if options not in self._symbols:
            self._symbols[options] = ~len(self._sets)
            self._sets.append(options)
            self._step(8)
        return self._symbols[options]

    def _spend(self, options: list[Alternative]) -> None:
        self._step(len(options) + sum(map(len, options)) // _SYMBOLS_PER_STEP)

    def _step(self, count: int) -> None:
        self._steps += count
        if self._steps > _STEPS:
            raise TooCostly("takes too long to simplify")
