"""Parses a regular expression in JavaScript's or Python's syntax, since clients send both."""

import re
import sys
import unicodedata

from serve_app.api.schemas.boundaries import without_outer_boundaries
from serve_app.api.schemas.characters import EVERYTHING, SHORTHANDS, Ranges
from serve_app.api.schemas.nodes import (
    UNBOUNDED,
    Alternatives,
    Anchor,
    CharacterSet,
    LookAround,
    Node,
    Repeat,
    Sequence,
    Unsupported,
)

# Keeps every walk of the tree within Python's recursion limit.
_MAX_DEPTH = 100

_COMMENTS = re.compile(r"(?s)(?:\(\?#(?:\\.|[^\\)])*\))*")
_VERBOSE_COMMENTS = re.compile(r"(?sa)(?:\(\?#(?:\\.|[^\\)])*\)|\s|#(?:\\.|[^\\\n])*)*")
_FLAGS = re.compile(r"\(\?([aimsux]+)\)")
_ANCHOR = re.compile(r"(?P<start>\^|\\A)|(?P<end>\$|\\Z)|\\[bB]")
_QUANTIFIER = re.compile(
    r"(?:(?P<sign>[*+?])|\{(?!\})(?P<least>[0-9]*)(?:,(?P<most>[0-9]*))?\})(?P<mode>[?+]?)"
)
_SIGNS = {"*": (0, UNBOUNDED), "+": (1, UNBOUNDED), "?": (0, 1)}
_LITERAL = re.compile(r"[^\\(\[.*+?{]")
_BACK_REFERENCE = re.compile(r"\\(?![0-7]{3})[1-9][0-9]?|\(\?P=[^)]+\)")
_GROUP = re.compile(
    r"\((?:(?!\?)|\?P?<[\w\x80-\U0010ffff]+>|\?(?P<look><?[=!])"
    r"|\?(?P<unsupported>>|\([^)]+\))|\?(?P<on>[aimsux]*)(?:-(?P<off>[imsx]+))?:)"
)
_ANY_CHARACTER = re.compile(r"\[\^\](?!\])")
_POSIX_CLASS = re.compile(r"\[:[a-z]+:\]")
_SHORTHAND = re.compile(r"\\([dwsDWS])")
_RANGE_DASH = re.compile(r"-(?!\]|\\[dwsDWS])")
_CHARACTER = re.compile(
    r"(?P<plain>[^\\])|\\(?P<symbol>[^0-9A-Za-z])|\\(?P<control>[abtnvfr])"
    r"|(?P<surrogates>\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2}))"
    r"|\\(?P<hex>x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|u\{[0-9a-fA-F]+\})"
    r"|\\(?![4-7][0-7]{2})(?P<octal>[0-7]{1,3})|\\N\{(?P<name>[^}]+)\}"
)
_CONTROLS = dict(zip("abtnvfr", b"\a\b\t\n\v\f\r", strict=True))


def parse(pattern: str) -> Sequence:
    """Raises ValueError if the pattern is malformed. Of the inline flags, only `x` has effect."""
    return _Parser(pattern).parse()


class _Parser:
    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self._position = 0
        self._depth = 0
        self._verbose = False

    def parse(self) -> Sequence:
        self._skip_comments()
        while flags := self._match(_FLAGS):
            self._verbose |= "x" in flags[1]
            self._skip_comments()
        items = self._alternatives()
        if self._position < len(self._pattern):
            raise self._error("unbalanced parenthesis")
        return Sequence(items)

    def _alternatives(self) -> list[Node]:
        branches = [self._sequence()]
        while self._take("|"):
            branches.append(self._sequence())
        return _merge(branches) if len(branches) > 1 else branches[0]

    def _sequence(self) -> list[Node]:
        items: list[Node] = []
        boundaries = set()
        self._skip_comments()
        while self._pattern[self._position : self._position + 1] not in ("", "|", ")"):
            if anchor := self._match(_ANCHOR):
                if anchor[0] == r"\b":
                    boundaries.add(len(items))
                items.append(Anchor(bool(anchor["start"]), bool(anchor["end"])))
            else:
                atom = self._atom()
                self._skip_comments()
                quantifier = self._match(_QUANTIFIER)
                items += [_repeat(atom, quantifier)] if quantifier else atom
            self._skip_comments()
        return items if self._depth else without_outer_boundaries(items, boundaries)

    def _atom(self) -> list[Node]:
        """Reads what a quantifier would apply to. Only `(?:...)` gives several nodes, or none."""
        if literal := self._match(_LITERAL):
            code = ord(literal[0])
            return [CharacterSet(((code, code),))]
        if self._match(_BACK_REFERENCE):
            return [Unsupported()]
        if opening := self._match(_GROUP):
            return self._group(opening)
        if self._take("(") or self._match(_QUANTIFIER) or self._match(_POSIX_CLASS):
            raise self._error("unexpected syntax")
        if self._take("."):
            return [CharacterSet(((10, 10), (13, 13)), negated=True)]
        if self._match(_ANY_CHARACTER):
            return [CharacterSet(EVERYTHING)]
        if self._take("["):
            return [self._class()]
        return [CharacterSet(self._member(in_class=False))]

    def _group(self, opening: re.Match[str]) -> list[Node]:
        if self._depth == _MAX_DEPTH:
            raise self._error("groups nested too deeply")
        outer = self._verbose
        self._verbose = (outer or "x" in (opening["on"] or "")) and "x" not in (
            opening["off"] or ""
        )
        self._depth += 1
        items = self._alternatives()
        self._depth -= 1
        self._verbose = outer
        if not self._take(")"):
            raise self._error("unclosed group")
        if look := opening["look"]:
            return [LookAround(Sequence(items), negative="!" in look, behind="<" in look)]
        if opening["unsupported"]:
            return [Unsupported()]
        return items if opening[0] == "(?:" else [Sequence(items)]

    def _class(self) -> CharacterSet:
        negated = self._take("^")
        ranges: list[tuple[int, int]] = []
        # As in Python, a `]` that comes first is a member of the class.
        while not (ranges and self._take("]")):
            if self._match(_POSIX_CLASS):
                raise self._error("POSIX class")
            ranges += self._member(in_class=True)
        return CharacterSet(tuple(ranges), negated)

    def _member(self, *, in_class: bool) -> Ranges:
        """Reads a shorthand such as `\\d`, a character, or in a class a range such as `a-z`."""
        if shorthand := self._match(_SHORTHAND):
            return SHORTHANDS[shorthand[1]]
        low = self._character()
        high = self._character() if in_class and self._match(_RANGE_DASH) else low
        if low > high:
            raise self._error("reversed range")
        return ((low, high),)

    def _character(self) -> int:
        if not (found := self._match(_CHARACTER)):
            raise self._error("unknown escape or unexpected end")
        if found["surrogates"]:
            return ord(bytes.fromhex(found[0].replace("\\u", "")).decode("utf-16-be"))
        if found["hex"]:
            if (code := int(found["hex"].strip("xuU{}"), 16)) > sys.maxunicode:
                raise self._error("escape beyond Unicode")
            return code
        if found["octal"]:
            return int(found["octal"], 8)
        if found["control"]:
            return _CONTROLS[found["control"]]
        if found["name"]:
            try:
                return ord(unicodedata.lookup(found["name"]))
            except (KeyError, TypeError):
                raise self._error("unknown character name") from None
        return ord(found["plain"] or found["symbol"])

    def _skip_comments(self) -> None:
        self._match(_VERBOSE_COMMENTS if self._verbose else _COMMENTS)

    def _match(self, token: re.Pattern[str]) -> re.Match[str] | None:
        """Moves past the token if it comes next."""
        if found := token.match(self._pattern, self._position):
            self._position = found.end()
        return found

    def _take(self, character: str) -> bool:
        """Moves past the character if it comes next."""
        if found := self._pattern.startswith(character, self._position):
            self._position += 1
        return found

    def _error(self, what: str) -> ValueError:
        return ValueError(f"{what} at position {self._position}")


def _repeat(atom: list[Node], quantifier: re.Match[str]) -> Node:
    if quantifier["sign"]:
        least, most = _SIGNS[quantifier["sign"]]
    else:
        least = int(quantifier["least"] or 0)
        most = least if quantifier["most"] is None else int(quantifier["most"] or UNBOUNDED)
    # A lazy repeat accepts the same strings as a greedy one, but a possessive repeat does not.
    repeat = Repeat(Sequence(atom), least, most)
    return Unsupported() if quantifier["mode"] == "+" else repeat


def _merge(branches: list[list[Node]]) -> list[Node]:
    """Leaves an engine fewer branches to follow: `ab|ac` becomes `a[bc]`."""
    prefix = []
    for first, *others in zip(*branches, strict=False):
        # A `$` stays in its branch, since it only anchors when nothing follows it.
        if first.ends_anchored or any(other != first for other in others):
            break
        prefix.append(first)
    rests = [branch[len(prefix) :] for branch in branches]
    ranges: list[tuple[int, int]] = []
    for rest in rests:
        match rest:
            case [CharacterSet(negated=False) as only]:
                ranges += only.ranges
            case _:
                return [*prefix, Alternatives([Sequence(items) for items in rests])]
    return [*prefix, CharacterSet(tuple(ranges))]
