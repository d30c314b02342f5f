"""Reads GBNF, llama.cpp's notation for grammars."""

import re
import sys

from serve_app.api.grammars.rules import Alternative, Grammar, Malformed, Symbol, TooCostly

MOST_SYMBOLS = 500_000
MOST_RULES = 100_000
MOST_REPEATS = 2000
"""An engine's own limit."""
_MOST_SPANS = 12_000
_MOST_NESTING = 500
_LONGEST_NAME = 500

_BLANK = r"(?:[ \t\r\n]++|#[^\r\n]*+)*+"
_HEAD = re.compile(rf"{_BLANK}(?:([A-Za-z0-9-]++)[ \t]*+::={_BLANK}|\Z)")
_PART = re.compile(
    r'(?:[ \t]++|#[^\r\n]*+)*+(?:"(?P<text>(?:[^"\\]++|\\.)*+)"|(?P<name>[A-Za-z0-9-]++)'
    rf"|\[(?P<set>(?:[^\]\\]++|\\.)*+)\]|(?P<bar>\|){_BLANK}|(?P<open>\()|(?P<close>\))"
    rf"|(?P<repeat>[*+?]|\{{{_BLANK}(?P<least>[0-9]++){_BLANK}"
    rf"(?:,{_BLANK}(?P<most>[0-9]*+){_BLANK})?\}})"
    r"|(?P<any>\.)|(?P<token>!?<[^>]*+>)|(?P<end>[\r\n]|\Z))"
)
_CHARACTER = r'[^\\]|\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[tnr\\"\[\]-])'
_CHARACTERS = re.compile(rf"({_CHARACTER})|\\")
_RANGES = re.compile(rf"({_CHARACTER})(?:-({_CHARACTER}))?|\\")
_CONTROLS = {"t": 9, "n": 10, "r": 13}
_SIGNS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_BEYOND = sys.maxunicode + 1

_Set = tuple[bool, tuple[tuple[int, int], ...]]
"""Whether it is negated, and its ranges."""


def read(text: str) -> Grammar:
    """Raises Malformed, or TooCostly if the unrolled grammar is too large."""
    return _Reader(text).read()


class _Reader:
    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0
        self._names = {"root": 0}
        self._rules: list[list[Alternative]] = [[]]
        self._loops: set[int] = set()
        self._sets: dict[_Set, int] = {}
        """Until the spans are known, a set's symbol is its place in here."""
        self._known: dict[str, int] = {}
        """The same by a set's text, or by a single character."""
        self._tokens: dict[str, int] = {}
        self._size = 0

    def read(self) -> Grammar:
        if "\0" in self._text:
            raise Malformed("has a NUL character, at which an engine stops reading")
        while (head := _HEAD.match(self._text, self._at)) and head[1]:
            self._at = head.end()
            rule = self._named(head[1])
            self._rules[rule] = self._alternatives()
        if not self._rules[0]:
            raise Malformed("must be GBNF with a rule named root")
        if not head:
            raise self._error("needs `name ::=` to begin a rule")
        for name, rule in self._names.items():
            if not self._rules[rule]:
                raise Malformed(f"uses the rule '{name}', but does not define it")
        return self._with_spans()

    def _alternatives(self) -> list[Alternative]:
        outer: list[tuple[list[Alternative], list[Symbol]]] = []
        done: list[Alternative] = []
        current: list[Symbol] = []
        last = 0  # Where the item begins that a repeat would apply to.
        while part := _PART.match(self._text, self._at):
            kind, before = part.lastgroup, len(current)
            if kind == "end":
                if not outer:
                    self._at = part.end()
                    return [*done, tuple(current)]
                if not part[kind]:
                    break
            elif kind == "repeat":
                current[last:] = self._repeated(tuple(current[last:]), part)
            elif kind == "bar":
                done.append(tuple(current))
                current, last = [], 0
            elif kind == "open":
                if len(outer) == _MOST_NESTING:
                    raise TooCostly(f"nests groups more than {_MOST_NESTING} deep")
                outer.append((done, current))
                done, current, last = [], [], 0
            elif kind == "close":
                if not outer:
                    break
                group = self._added([*done, tuple(current)])
                done, current = outer.pop()
                last = len(current)
                current.append(group)
            else:
                last = before
                current += self._symbols(str(kind), part[str(kind)])
            self._grow(1)
            self._at = part.end()
        raise self._error("has an unclosed or unexpected part")

    def _symbols(self, kind: str, text: str) -> list[Symbol]:
        if kind == "name":
            return [~self._named(text)]
        if kind == "any":
            return [self._set((True, ()))]
        if kind == "token":
            # To its cost, a token is like one more character.
            code = _BEYOND + self._tokens.setdefault(text.lstrip("!"), len(self._tokens))
            return [self._set((text[0] == "!", ((code, code),)))]
        if kind == "set":
            return [self._class(text)] if text not in ("", "^") else []
        self._grow(len(text))
        known = self._known
        characters = _CHARACTERS.findall(text) if "\\" in text else text
        return [known[each] if each in known else self._single(each) for each in characters]

    def _single(self, character: str) -> Symbol:
        code = self._code(character)
        return self._known.setdefault(character, self._set((False, ((code, code),))))

    def _class(self, text: str) -> Symbol:
        self._grow(len(text) // 8)
        if (key := f"[{text}]") not in self._known:
            pairs = _RANGES.findall(text.removeprefix("^"))
            ranges = tuple((self._code(low), self._code(high or low)) for low, high in pairs)
            self._known[key] = self._set((text[0] == "^", ranges))
        return self._known[key]

    def _code(self, character: str) -> int:
        if not character:
            raise self._error("has an unknown escape")
        if len(character) > 2:
            return min(int(character[2:], 16), sys.maxunicode)
        if len(character) == 2:
            return _CONTROLS.get(character[1], ord(character[1]))
        return ord(character)

    def _set(self, key: _Set) -> Symbol:
        if len(self._sets) > _MOST_SPANS:
            raise TooCostly(f"has over {_MOST_SPANS:,} different characters and sets")
        return self._sets.setdefault(key, len(self._sets))

    def _repeated(self, item: Alternative, part: re.Match[str]) -> Alternative:
        if not item:
            raise self._error("repeats nothing")
        least, most = _SIGNS.get(part["repeat"]) or _bounds(part["least"], part["most"])
        self._grow(len(item) * (most or least + 1))
        rest: Alternative = ()
        if most is None:
            self._loops.add(loop := len(self._rules))
            rest = (self._added([(*item, ~loop), ()]),)
        for _ in range((most or least) - least):
            rest = (self._added([item + rest, ()]),)
        return item * least + rest

    def _named(self, name: str) -> int:
        if name not in self._names:
            if len(name) > _LONGEST_NAME:
                raise TooCostly(f"has a rule's name of over {_LONGEST_NAME} characters")
            self._names[name] = ~self._added([])
        return self._names[name]

    def _added(self, alternatives: list[Alternative]) -> Symbol:
        if len(self._rules) == MOST_RULES:
            raise TooCostly(f"has over {MOST_RULES:,} rules when it is unrolled")
        self._rules.append(alternatives)
        return ~(len(self._rules) - 1)

    def _grow(self, symbols: int) -> None:
        self._size += symbols
        if self._size > MOST_SYMBOLS:
            raise TooCostly(f"has over {MOST_SYMBOLS:,} symbols when it is unrolled")

    def _with_spans(self) -> Grammar:
        edges = {n for _, ranges in self._sets for low, high in ranges for n in (low, high + 1)}
        spans = sorted(edges | {0, _BEYOND})
        if len(spans) > _MOST_SPANS:
            raise TooCostly(f"has over {_MOST_SPANS:,} different characters and sets")
        bit = {code: 1 << place for place, code in enumerate(spans)}
        symbols: list[Symbol] = []
        listed: dict[Symbol, int] = {}
        for negated, ranges in self._sets:
            bits = 0
            for low, high in ranges:
                bits |= max(0, bit[high + 1] - bit[low])
            symbols.append(bits := bit[spans[-1]] - 1 - bits if negated else bits)
            listed[bits] = max(len(ranges), listed.get(bits, 0))
        rules = [
            [tuple([each if each < 0 else symbols[each] for each in option]) for option in rule]
            for rule in self._rules
        ]
        return Grammar(rules, spans, self._loops, listed, bool(self._tokens))

    def _error(self, problem: str) -> Malformed:
        rest = self._text[self._at :].lstrip()
        line = self._text.count("\n", 0, len(self._text) - len(rest)) + 1
        return Malformed(f"{problem} in line {line}, at {rest[:40]!r}")


def _bounds(low: str, high: str | None) -> tuple[int, int | None]:
    least = float(low)
    most = least if high is None else float(high or "inf")
    if least > most:
        raise Malformed("has a repetition {m,n} with m above n")
    if least > MOST_REPEATS:
        raise TooCostly(f"repeats a part at least {low[:20]} times; the limit is {MOST_REPEATS:,}")
    return int(least), int(most) if most <= MOST_REPEATS else None
