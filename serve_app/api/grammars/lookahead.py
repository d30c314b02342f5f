"""What each rule can begin and end with, which shows where an engine must follow several ways."""

from collections.abc import Iterable, Iterator
from graphlib import CycleError, TopologicalSorter

from serve_app.api.grammars.rules import Alternative, Grammar, Malformed, Symbol, TooCostly, overlap

_MOST_VISITS = 2_000_000


class Lookahead:
    """Raises Malformed for left recursion, or TooCostly. Rules are named by their symbols."""

    def __init__(self, grammar: Grammar) -> None:
        self.rules = {~number: rule for number, rule in enumerate(grammar.rules)}
        self._loops = {~number for number in grammar.loops}
        self._uses = {
            name: {each for option in rule for each in option if each < 0}
            - ({name} if name in self._loops else set())
            for name, rule in self.rules.items()
        }
        self._users = _reversed(self._uses)
        self.empty = self._may_be_empty()
        """The rules that match an empty text."""
        self.leading = {name: self._leading(name) for name in self.rules}
        """The symbols that an engine reaches in a rule before it has read a character."""
        graph = {name: {s for s in found if s < 0} for name, found in self.leading.items()}
        try:
            self.order = list(TopologicalSorter(graph).static_order())
            """Each rule comes after its leading rules."""
        except CycleError:
            raise Malformed(
                "has left recursion: a rule that can begin with itself. Use a repetition"
            ) from None
        self.height: dict[Symbol, int] = {}
        self._first: dict[Symbol, Symbol] = {}
        for name in self.order:
            self.height[name] = 1 + max(map(self.height.__getitem__, graph[name]), default=0)
            self._first[name] = _union(self._first.get(each, each) for each in self.leading[name])
        self.more = self._more()
        """The characters that could continue a rule's match when it is already whole."""
        self.recursive = self._reaching_recursion()

    def first(self, symbols: Alternative) -> Symbol:
        """The characters that a match can begin with."""
        return _union(self._first.get(each, each) for each in self._until_needed(symbols))

    def undecided(self) -> set[Symbol]:
        """The rules in which the next character may not settle the way, and their users."""
        found = {name for name, rule in self.rules.items() if self._is_undecided(rule)}
        waiting = list(found)
        while waiting:
            users = self._users[waiting.pop()] - found
            waiting += users
            found |= users
        return found

    def _is_undecided(self, rule: list[Alternative]) -> bool:
        if sum(map(self.empty.issuperset, rule)) > 1 or overlap(map(self.first, rule)):
            return True
        for option in rule:
            pending = 0
            for symbol in option:
                if pending and pending & self._first.get(symbol, symbol):
                    return True
                if symbol >= 0:
                    pending = 0
                else:
                    pending = self.more[symbol] | (pending if symbol in self.empty else 0)
        return False

    def _until_needed(self, symbols: Iterable[Symbol]) -> Iterator[Symbol]:
        for symbol in symbols:
            yield symbol
            if symbol not in self.empty:
                return

    def _leading(self, name: Symbol) -> list[Symbol]:
        found = [each for option in self.rules[name] for each in self._until_needed(option)]
        # An engine notices when a loop comes back to where it was.
        return [each for each in found if each != name] if name in self._loops else found

    def _may_be_empty(self) -> set[Symbol]:
        options = [
            (name, set(option))
            for name, rule in self.rules.items()
            for option in rule
            if max(option, default=-1) < 0
        ]
        needing: dict[Symbol, list[tuple[Symbol, set[Symbol]]]] = {}
        for name, missing in options:
            for symbol in missing:
                needing.setdefault(symbol, []).append((name, missing))
        empty, waiting = set(), [name for name, missing in options if not missing]
        while waiting:
            empty.add(symbol := waiting.pop())
            for name, missing in needing.pop(symbol, ()):
                missing.remove(symbol)
                if not missing:
                    waiting.append(name)
        return empty

    def _more(self) -> dict[Symbol, Symbol]:
        ending = _reversed(
            {
                name: {s for option in rule for s in self._until_needed(reversed(option)) if s < 0}
                for name, rule in self.rules.items()
            }
        )
        more = dict.fromkeys(self.rules, 0)
        visits = 0
        # A rule has all the characters of its leading ones, whose walks then end at once.
        for source in filter(self.empty.__contains__, reversed(self.order)):
            characters, waiting = self._first[source], [source]
            while waiting:
                if characters & ~more[name := waiting.pop()]:
                    more[name] |= characters
                    waiting += ending[name]
                    visits += len(ending[name])
            if visits > _MOST_VISITS:
                raise TooCostly("ends too many rules with optional parts")
        return more

    def _reaching_recursion(self) -> set[Symbol]:
        missing = {name: len(used) for name, used in self._uses.items()}
        waiting = [name for name, count in missing.items() if not count]
        while waiting:
            for user in self._users[waiting.pop()]:
                missing[user] -= 1
                if not missing[user]:
                    waiting.append(user)
        return {name for name, count in missing.items() if count}


def _reversed(graph: dict[Symbol, set[Symbol]]) -> dict[Symbol, set[Symbol]]:
    sources: dict[Symbol, set[Symbol]] = {name: set() for name in graph}
    for name, targets in graph.items():
        for target in targets:
            sources[target].add(name)
    return sources


def _union(sets: Iterable[Symbol]) -> Symbol:
    found = 0
    for each in sets:
        found |= each
    return found
