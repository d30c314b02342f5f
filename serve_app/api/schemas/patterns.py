"""A JSON schema's `pattern`, spelled so that every engine build can make a grammar of it.

The engines know no shorthand such as \\d, need both anchors, and match the JSON text of a string
instead of its value.
"""

import re
import sys
import warnings
from collections.abc import Iterable
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from serve_app.api.schemas.characters import spell_set

MOST_REPEATS = 500
"""The engines unroll a bounded repetition, and give up on a grammar of too many rules."""

Item = tuple[Any, Any]

# An engine follows every place where a reply could be in the unrolled pattern, and stalls all of
# its slots on too many. Parts that can be empty multiply them fastest.
_MOST_PLACES = 5000
_MOST_EMPTY_PLACES = 12
_LONGEST = 5000
_ANYTHING = spell_set("RANGE", (0, sys.maxunicode)) + "*"
_ASSERTIONS = ("ASSERT", "ASSERT_NOT")
_REPEATS = ("MAX_REPEAT", "MIN_REPEAT")
_JAVASCRIPT = re.compile(
    r"\\u(?P<high>(?i:d[89ab][\da-f]{2}))\\u(?P<low>(?i:d[c-f][\da-f]{2}))"
    r"|\\u\{(?P<code>[\da-fA-F]+)\}|(?P<dash>(?<=\\[dwsDWS])-|-(?=\\[dwsDWS]))"
    r"|(?P<all>\[\^\](?!\]))|(?P<group>\(\?<\w+>)|(?P<posix>\[:[a-z]+:\])|\\\\|\\[-\[(]"
)


def spelled_out(pattern: str, shortest: int = 0, longest: int = sys.maxsize) -> str | None:
    """None if there is no such spelling. Look-arounds and word boundaries are left out."""
    if len(pattern) > _LONGEST:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            parsed = _parser.parse(_JAVASCRIPT.sub(_as_python, pattern))
        if _anchored(parsed, 0) and _anchored(parsed, -1):
            _hold_length(parsed, shortest, longest)
        if _loosen(parsed) > _MOST_PLACES:
            return None
        return f"^{_sequence(parsed, _ANYTHING, _ANYTHING)}$"
    except (re.error, ValueError, OverflowError, RecursionError):
        return None


def _as_python(match: re.Match[str]) -> str:
    if match["posix"]:
        raise ValueError(match[0])
    if match["high"]:
        return bytes.fromhex(match["high"] + match["low"]).decode("utf-16-be")
    if match["code"]:
        return re.escape(chr(int(match["code"], 16)))
    return {"dash": r"\-", "all": r"[\s\S]", "group": "("}.get(match.lastgroup or "", match[0])


def _anchored(items: Iterable[Item], end: int) -> bool:
    """Whether any way through the items has an anchor at that end."""
    if not (kept := [item for item in items if item[0].name not in _ASSERTIONS]):
        return False
    kind, value = kept[end]
    if kind.name == "SUBPATTERN":
        return _anchored(value[-1], end)
    if kind.name == "BRANCH":
        return any(_anchored(branch, end) for branch in value[1])
    return kind.name == "AT" and ("END" if end else "BEGINNING") in value.name


def _hold_length(parsed: Any, shortest: int, longest: int) -> None:
    """The engines ignore a length beside a pattern, so its one free repetition takes that on."""
    widths = [_parser.SubPattern(parsed.state, [item]).getwidth() for item in parsed]
    free = [index for index, (low, high) in enumerate(widths) if low != high]
    if len(free) != 1:
        return
    kind, value = parsed[free[0]]
    if kind.name in _REPEATS and value[2].getwidth() == (1, 1):
        rest = parsed.getwidth()[0] - value[0]
        least, most = max(value[0], shortest - rest), min(value[1], longest - rest)
        if least > most:
            raise ValueError(least)
        parsed[free[0]] = kind, (least, most, value[2])


def _loosen(items: Any) -> int:
    """Lifts the upper bounds that an engine can't follow. Returns the places that remain."""
    total = 0
    for index, (kind, value) in enumerate(items):
        if kind.name == "SUBPATTERN":
            total += _loosen(value[-1])
        elif kind.name == "BRANCH":
            total += sum(map(_loosen, value[1]))
        elif kind.name in _REPEATS:
            least, most, body = value
            places, (low, high) = _loosen(body), body.getwidth()
            least = least if low else 0
            if least > MOST_REPEATS:
                raise ValueError(least)
            allowed = _MOST_PLACES if low == high else MOST_REPEATS if low else _MOST_EMPTY_PLACES
            if most > MOST_REPEATS or (most > max(least, 1) and places * most > allowed):
                most = None
            items[index] = kind, (least, _parser.MAXREPEAT if most is None else most, body)
            total += places * (least + 1 if most is None else most)
        else:
            total += 1
    return total


def _sequence(items: Iterable[Item], before: str = "", after: str = "") -> str:
    """`before` and `after` go at each end that has no anchor."""
    kept = [item for item in items if item[0].name not in _ASSERTIONS]
    starts, ends = _anchored(kept, 0), _anchored(kept, -1)
    spelled = (
        _item(kind.name, value, before * (starts and not n), after * (ends and n == len(kept) - 1))
        for n, (kind, value) in enumerate(kept)
    )
    return before * (not starts) + "".join(spelled) + after * (not ends)


def _item(kind: str, value: Any, before: str, after: str) -> str:
    if kind == "AT":
        return ""
    if kind == "SUBPATTERN":
        return _sequence(value[-1], before, after)
    if kind == "BRANCH":
        branches = [_sequence(branch, before, after) for branch in value[1]]
        choice = "|".join(filter(None, branches))
        return choice and f"({choice})" + ("" if all(branches) else "?")
    if kind in _REPEATS:
        least, most, body = value
        inner = _sequence(body) if most else ""
        return inner and f"({inner}){{{least},{most if most <= MOST_REPEATS else ''}}}"
    return spell_set(kind, value)
