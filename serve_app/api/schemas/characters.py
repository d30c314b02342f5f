"""Sets of characters, and the classes that match them as they are written in a JSON string."""

import sys
from functools import lru_cache

Ranges = tuple[tuple[int, int], ...]
"""The first and last code point of each range. Ranges may overlap and come in any order."""


def complement(ranges: Ranges) -> Ranges:
    """Returns all the other characters, as sorted ranges that do not overlap."""
    gaps, start = [], 0
    for low, high in [*sorted(ranges), (sys.maxunicode + 1, 0)]:
        if low > start:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return tuple(gaps)


EVERYTHING: Ranges = ((0, sys.maxunicode),)
SHORTHANDS: dict[str, Ranges] = {
    "d": ((48, 57),),
    "w": ((48, 57), (65, 90), (95, 95), (97, 122)),
    "s": ((9, 13), (32, 32)),
}
SHORTHANDS |= {letter.upper(): complement(ranges) for letter, ranges in SHORTHANDS.items()}

# JSON must escape control characters, quotes and backslashes. Only these five are ever written.
_NEED_ESCAPE: Ranges = ((0, 31), (34, 34), (92, 92))
_ESCAPES = {9: "t", 10: "n", 13: "r", 34: '"', 92: "\\"}


@lru_cache(maxsize=256)
def spell_set(ranges: Ranges) -> str:
    """Raises ValueError if none of the characters can be written."""
    plain = [
        (low, high)
        for low, high in complement(complement(ranges) + _NEED_ESCAPE)
        if low < 0xD800 or high > 0xDFFF  # UTF-8 has no surrogates.
    ]
    escaped = [
        (ord(letter), ord(letter))
        for code, letter in _ESCAPES.items()
        if any(low <= code <= high for low, high in ranges)
    ]
    forms = [_class(plain)] * bool(plain) + [r"[\x5c]" + _class(escaped)] * bool(escaped)
    if not forms:
        raise ValueError("the set has no character that a reply could hold")
    return f"({'|'.join(forms)})" if escaped else forms[0]


def _class(ranges: list[tuple[int, int]]) -> str:
    spans = ("-".join(map(_character, sorted({low, high}))) for low, high in ranges)
    return f"[{''.join(spans)}]"


def _character(code: int) -> str:
    if code < 128:
        return chr(code) if chr(code).isalnum() else f"\\x{code:02x}"
    return f"\\U{code:08x}"
