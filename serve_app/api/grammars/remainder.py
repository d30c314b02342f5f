"""What is left of a grammar after some text. An engine always begins a grammar at its root."""

from bisect import bisect_right
from dataclasses import replace

from serve_app.api.grammars.reader import read
from serve_app.api.grammars.rules import Alternative, Grammar, Malformed, TooCostly
from serve_app.api.grammars.writer import write

_MOST_STEPS = 2_000_000
"""A few seconds' work."""

_Stacks = frozenset[Alternative]
"""For each way to read the text so far, the symbols that have yet to match."""


def remainder(grammar: str, text: str) -> str:
    """The grammar of all that may follow `text`. Raises Malformed, or TooCostly."""
    parsed = read(grammar)
    if parsed.has_tokens:
        raise Malformed("names tokens, which text does not show")
    # The old root moves to the end, since other rules may refer to it.
    moved = ~len(parsed.rules)
    rules = [
        [tuple(moved if symbol == ~0 else symbol for symbol in option) for option in rule]
        for rule in (sorted(_Matcher(parsed).after(text)), *parsed.rules[1:], parsed.rules[0])
    ]
    return write(replace(parsed, rules=rules))


class _Matcher:
    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._steps = 0

    def after(self, text: str) -> _Stacks:
        stacks: _Stacks = frozenset({(~0,)})
        # Inside a string, nearly every character leads back to the same state.
        known: dict[tuple[_Stacks, int], _Stacks] = {}
        for character in text:
            span = bisect_right(self._grammar.spans, ord(character)) - 1
            if (stacks, span) not in known:
                known[stacks, span] = self._step(stacks, span)
            if not (stacks := known[stacks, span]):
                raise Malformed("does not allow the text that was sent")
        return stacks

    def _step(self, stacks: _Stacks, span: int) -> _Stacks:
        seen, waiting, after = set(), list(stacks), set()
        while waiting:
            stack = waiting.pop()
            self._steps += 1 + len(stack) // 16
            if self._steps > _MOST_STEPS:
                raise TooCostly("reads the text that was sent in too many ways")
            if not stack or stack in seen:
                continue
            seen.add(stack)
            symbol, rest = stack[0], stack[1:]
            if symbol < 0:
                waiting += [option + rest for option in self._grammar.rules[~symbol]]
            elif symbol >> span & 1:
                after.add(rest)
        return frozenset(after)
