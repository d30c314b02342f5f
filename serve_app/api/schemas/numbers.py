"""Exact arithmetic on the rules for numbers."""

import math
from fractions import Fraction

from serve_app.api.body import Json
from serve_app.api.schemas.keywords import LIMITS


def multiples(schema: Json, step: Fraction) -> tuple[float, float]:
    """The first and last multiple of `step` within the limits, counted in steps."""
    lows, highs = [-math.inf], [math.inf]
    for name in schema.keys() & LIMITS:
        steps, exclusive = exact(schema[name]) / step, name.startswith("exclusive")
        if name.endswith("inimum"):
            lows.append(math.floor(steps) + 1 if exclusive else math.ceil(steps))
        else:
            highs.append(math.ceil(steps) - 1 if exclusive else math.floor(steps))
    return max(lows), min(highs)


def has_room(schema: Json, kind: str) -> bool:
    low, high = multiples(schema, step_of(schema, kind) or _fine_step(schema))
    return low <= high


def listed(schema: Json, kind: str, most: int) -> list[float] | None:
    """The multiples that meet the rules, if there are no more than `most`."""
    if not (step := step_of(schema, kind)):
        return None
    low, high = multiples(schema, step)
    if high - low >= most or max(-low, high) * step > 10**9:
        return None
    found = [count * step for count in range(int(low), int(high) + 1)]
    return [int(number) if number.denominator == 1 else float(number) for number in found]


def common_multiple(first: float, second: float) -> float:
    a, b = exact(first), exact(second)
    return math.lcm(a.numerator, b.numerator) / math.gcd(a.denominator, b.denominator)


def step_of(schema: Json, kind: str) -> Fraction | None:
    step = exact(schema["multipleOf"]) if "multipleOf" in schema else None
    return Fraction(step.numerator if step else 1) if kind == "integer" else step


def _fine_step(schema: Json) -> Fraction:
    """One that has a multiple on each limit, and between any two."""
    limits = [exact(schema[name]).denominator for name in LIMITS if name in schema]
    return Fraction(1, 2 * math.lcm(*limits))


def exact(number: float) -> Fraction:
    # In binary, 0.07 is no multiple of 0.01.
    return Fraction(str(number + 0))
