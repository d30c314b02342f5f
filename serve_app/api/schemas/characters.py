"""A pattern's character sets, spelled as classes that match the characters' JSON."""

import sys
from functools import lru_cache
from typing import Any

Ranges = list[tuple[int, int]]

_SHORTHANDS: dict[str, Ranges] = {
    "DIGIT": [(48, 57)],
    "WORD": [(48, 57), (65, 90), (95, 95), (97, 122)],
    "SPACE": [(9, 13), (32, 32)],
}
_NEED_ESCAPE: Ranges = [(0, 31), (34, 34), (92, 92)]
_ESCAPES = {9: "t", 10: "n", 13: "r", 34: '"', 92: "\\"}


def spell_set(kind: str, value: Any) -> str:
    """Takes an item of Python's parser. Raises ValueError if it is no set that can be written."""
    return _one_of(*_characters(kind, value))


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


@lru_cache(maxsize=256)
def _one_of(*ranges: tuple[int, int]) -> str:
    plain = [
        (low, high)
        for low, high in _others(_others([*ranges]) + _NEED_ESCAPE)
        if low < 0xD800 or high > 0xDFFF  # UTF-8 has no surrogates.
    ]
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
