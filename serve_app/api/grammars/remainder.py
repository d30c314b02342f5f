"""What is left of a grammar after some text. An engine always begins a grammar at its root."""

from bisect import bisect_right
from dataclasses import replace

from serve_app.api.grammars.matcher import Matcher, Stack
from serve_app.api.grammars.reader import read
from serve_app.api.grammars.rules import Alternative, Grammar, Malformed, TooCostly
from serve_app.api.grammars.writer import write

_MOST_STEPS = 2_000_000
"""A few seconds' work."""


def remainder(grammar: str, text: str) -> str:
    """The grammar of all that may follow `text`. Raises Malformed, or TooCostly."""
    parsed = read(grammar)
    if parsed.has_tokens:
        raise Malformed("names tokens, which text does not show")
    # The old root moves to the end, since other rules may refer to it.
    moved = ~len(parsed.rules)
    rules = [
        [tuple(moved if symbol == ~0 else symbol for symbol in option) for option in rule]
        for rule in (sorted(_after(parsed, text)), *parsed.rules[1:], parsed.rules[0])
    ]
    return write(replace(parsed, rules=rules))


def _after(grammar: Grammar, text: str) -> set[Alternative]:
    """For each way to read the text, the symbols that have yet to match."""
    matcher = Matcher({~number: rule for number, rule in enumerate(grammar.rules)})
    stacks = matcher.start(~0)
    # Inside a string, nearly every character leads back to the same state.
    known: dict[tuple[frozenset[Stack], int], frozenset[Stack]] = {}
    for character in text:
        span = bisect_right(grammar.spans, ord(character)) - 1
        if (stacks, span) not in known:
            after: set[Stack] = set()
            for stack in stacks:
                ways = matcher.open(stack)
                after.update(left for characters, left in ways if characters >> span & 1)
                _spend(matcher, 1 + len(ways))
            known[stacks, span] = frozenset(after)
        if not (stacks := known[stacks, span]):
            raise Malformed("does not allow the text that was sent")
    found = set()
    for stack in stacks:
        found.add(symbols := matcher.symbols(stack))
        _spend(matcher, len(symbols))
    return found


def _spend(matcher: Matcher, steps: int) -> None:
    matcher.steps += steps
    if matcher.steps > _MOST_STEPS:
        raise TooCostly("reads the text that was sent in too many ways")
