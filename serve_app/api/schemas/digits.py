"""Spells the numbers that meet a schema digit by digit, in text that is both a pattern and GBNF."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from itertools import groupby

from serve_app.api.body import Json
from serve_app.api.schemas.keywords import LIMITS
from serve_app.api.schemas.numbers import exact, multiples, step_of

_WHOLE_DIGITS, _DECIMALS, _MOST_DIGITS = 19, 16, 45
_FLOAT_DIGITS = 15
"""A float keeps this many, so a longer multiple may be none once it is read."""

Group = Callable[[str], str]
"""Gives what stands for a part: the part itself, or the name of a rule."""


class Unspellable(Exception):
    """The numbers have too many digits, or their spelling too many parts."""


@dataclass(frozen=True, slots=True)
class Range:
    low: Fraction | float
    high: Fraction | float
    """Both are included, and may be infinite."""
    step: Fraction | None
    decimals: int

    def spelled(self, group: Group) -> str:
        """Raises Unspellable."""
        sides = {"": (self.low, self.high), r"[\x2d]": (-self.high, -self.low)}
        texts = [self._side(sign, *ends, group) for sign, ends in sides.items()]
        if not any(texts):
            raise Unspellable
        return group(f"({'|'.join(filter(None, texts))})")

    def _side(self, sign: str, low: Fraction | float, high: Fraction | float, group: Group) -> str:
        if high < 0:
            return ""
        one = 10**self.decimals
        if not (step := int(self.step * one) if self.step else 1):
            raise Unspellable
        first = max(math.ceil(max(low, 0) * one / Fraction(step)), bool(sign)) * step
        whole = min(max(_WHOLE_DIGITS, len(str(first // one)) + 1), _MOST_DIGITS)
        if self.step and self.decimals:
            whole = _FLOAT_DIGITS - self.decimals
        if whole < 1 or first > (last := math.floor(min(high * one, 10**whole * one - 1))):
            return ""
        text = _Digits(step, self.decimals, group).numbers(first, last)
        # Without this, a model that means 1e-5 would be stopped at 1.
        signs = [r"[\x2d]"] * (low < 1e-200) + [r"(|[\x2b])"] * (high > 1e200)
        exponent = f"(|[eE]({'|'.join(signs)})[0-9]{{1,2}})" if signs and not self.step else ""
        return sign + text + exponent


def range_of(schema: Json, kind: str) -> Range:
    step = step_of(schema, kind)
    if step:
        decimals = max(_decimals(step), kind == "number")  # A model may write 4 as 4.0.
    else:
        given = [_decimals(exact(schema[name])) for name in LIMITS if name in schema]
        decimals = max([_DECIMALS, *(count + 3 for count in given)])
    if kind == "integer":
        low, high = (n if math.isinf(n) else Fraction(n) for n in multiples(schema, Fraction(1)))
    else:
        low = max(_inside(schema, name, math.inf) for name in LIMITS[:2])
        high = min(_inside(schema, name, -math.inf) for name in LIMITS[2:])
    return Range(low, high, step, min(decimals, _MOST_DIGITS))


def _inside(schema: Json, name: str, towards: float) -> Fraction | float:
    """The limit as an inclusive one, which still holds when a reader has rounded to a float."""
    if name not in schema:
        return -towards
    limit = schema[name]
    if name.startswith("exclusive") or abs(limit) >= 2**53:
        limit = math.nextafter(limit, towards)
    return exact(limit) if math.isfinite(limit) else exact(schema[name])


def _decimals(number: Fraction) -> int:
    return next((n for n in range(_MOST_DIGITS) if not 10**n % number.denominator), _MOST_DIGITS)


class _Digits:
    """Counts in units of the last decimal. Each run of numbers begins with a multiple of `step`."""

    def __init__(self, step: int, decimals: int, group: Group) -> None:
        self._step, self._decimals, self._group = step, decimals, group
        self._known: dict[tuple[int, int, int], str] = {}

    def numbers(self, first: int, last: int) -> str:
        shortest, lengths = self._decimals + 1, []
        for places in range(shortest, max(shortest, len(str(last))) + 1):
            start = 10 ** (places - 1) if places > shortest else 0
            if run := self._within(first, last, start, 10**places):
                lengths.append(self._rest(*run, places))
        return self._group(f"({'|'.join(lengths)})")

    def _within(self, first: int, last: int, start: int, end: int) -> tuple[int, int] | None:
        low, high = max(first, start + (first - start) % self._step), min(last, end - 1)
        return (low, high - (high - low) % self._step) if low <= high else None

    def _rest(self, first: int, last: int, places: int) -> str:
        """The last `places` digits. Zeros at the end of the decimals may be left out."""
        if not places:
            return ""
        if (first, last, places) not in self._known:
            self._known[first, last, places] = self._group(self._choices(first, last, places))
        return self._known[first, last, places]

    def _choices(self, first: int, last: int, places: int) -> str:
        unit, decimals = 10 ** (places - 1), self._decimals
        if (first, last, self._step) == (0, 10 * unit - 1, 1):
            if places > decimals:
                return f"[0-9]{{{places - decimals}}}{self._rest(0, 10**decimals - 1, decimals)}"
            return f"(|[.][0-9]{{1,{places}}})" if places == decimals else f"[0-9]{{0,{places}}}"
        runs = {}
        for digit in range(first // unit, last // unit + 1):
            if run := self._within(first, last, start := digit * unit, start + unit):
                runs[digit] = self._rest(run[0] - start, run[1] - start, places - 1)
        by_rest = groupby(sorted(runs, key=runs.__getitem__), runs.__getitem__)
        text = "|".join(f"[{''.join(map(str, digits))}]{rest}" for rest, digits in by_rest)
        text = f"[.]({text})" if places == decimals else text
        return f"({'|' * (places <= decimals and not first)}{text})"
