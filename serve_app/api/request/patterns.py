"""A JSON schema's `pattern`, spelled so that every engine build can make a grammar of it.

The engines know no shorthand such as \\d, need both anchors, and match the JSON text of a string
instead of its value.
"""

import re
import sys
import warnings
from collections.abc import Iterable
from functools import lru_cache
from re import _parser  # type: ignore[attr-defined]
from typing import Any

MOST_REPEATS = 500
"""The engines unroll a bounded repetition, and give up on a grammar of too many rules."""

Ranges = list[tuple[int, int]]
Item = tuple[Any, Any]

_SHORTHANDS: dict[str, Ranges] = {
    "DIGIT": [(48, 57)],
    "WORD": [(48, 57), (65, 90), (95, 95), (97, 122)],
    "SPACE": [(9, 13), (32, 32)],
}
_NEED_ESCAPE: Ranges = [(0, 31), (34, 34), (92, 92)]
_ESCAPES = {9: "t", 10: "n", 13: "r", 34: '"', 92: "\\"}
_ASSERTIONS = ("ASSERT", "ASSERT_NOT")


@lru_cache(maxsize=256)
def spelled_out(pattern: str) -> str | None:
    """None if there is no such spelling. Look-arounds and word boundaries are left out."""
    try:
        with warnings.catch_warnings(action="ignore"):
            items = list(_parser.parse(re.sub(r"\(\?<\w+>", "(", pattern)))
        anything = _one_of([(0, sys.maxunicode)]) + "*"
        before, after = ("" if _anchored(items, end) else anything for end in (0, -1))
        return f"^{before}{_sequence(items)}{after}$"
    except (re.error, ValueError, OverflowError, RecursionError):
        return None


def _anchored(items: Iterable[Item], end: int) -> bool:
    if not (kept := [item for item in items if item[0].name not in _ASSERTIONS]):
        return False
    kind, value = kept[end]
    if kind.name == "SUBPATTERN":
        return _anchored(value[-1], end)
    if kind.name == "BRANCH":
        return any(_anchored(branch, end) for branch in value[1])
    return kind.name == "AT" and ("END" if end else "BEGINNING") in value.name


def _sequence(items: Iterable[Item]) -> str:
    return "".join(_item(kind.name, value) for kind, value in items)


def _item(kind: str, value: Any) -> str:
    if kind == "AT" or kind in _ASSERTIONS:
        return ""
    if kind == "SUBPATTERN":
        return _sequence(value[-1])
    if kind == "BRANCH":
        branches = [_sequence(branch) for branch in value[1]]
        choice = "|".join(filter(None, branches))
        return choice and f"({choice})" + ("" if all(branches) else "?")
    if kind in ("MAX_REPEAT", "MIN_REPEAT"):
        least, most, body = value
        if least > MOST_REPEATS:
            raise ValueError(least)
        inner = _sequence(body) if most else ""
        return inner and f"({inner}){{{least},{most if most <= MOST_REPEATS else ''}}}"
    return _one_of(_characters(kind, value))


def _characters(kind: str, value: Any) -> Ranges:
    if kind == "LITERAL":
        return [(value, value)]
    if kind == "RANGE":
        return [value]
    if kind == "NOT_LITERAL":
        return _others([(value, value)])
    if kind == "ANY":
        return _others([(10, 10), (13, 13)])
    if kind == "CATEGORY":
        ranges = _SHORTHANDS[value.name.rpartition("_")[2]]
        return _others(ranges) if "_NOT_" in value.name else ranges
    if kind == "IN":
        negated = value[0][0].name == "NEGATE"
        ranges = [span for part, each in value[negated:] for span in _characters(part.name, each)]
        return _others(ranges) if negated else ranges
    raise ValueError(kind)


def _others(ranges: Ranges) -> Ranges:
    gaps, start = [], 0
    for low, high in [*sorted(ranges), (sys.maxunicode + 1, 0)]:
        if low > start:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return gaps


def _one_of(ranges: Ranges) -> str:
    """One of these characters, as JSON writes it."""
    plain = _others(_others(ranges) + _NEED_ESCAPE)
    escaped = [
        (ord(letter), ord(letter))
        for code, letter in _ESCAPES.items()
        if any(low <= code <= high for low, high in ranges)
    ]
    forms = [_class(plain)] * bool(plain) + [r"[\x5c]" + _class(escaped)] * bool(escaped)
    if not forms:
        raise ValueError(ranges)
    return f"({'|'.join(forms)})" if escaped else forms[0]


def _class(ranges: Ranges) -> str:
    spans = ("-".join(map(_character, sorted({low, high}))) for low, high in ranges)
    return f"[{''.join(spans)}]"


def _character(code: int) -> str:
    if code < 128:
        return chr(code) if chr(code).isalnum() else f"\\x{code:02x}"
    return f"\\U{code:08x}"
