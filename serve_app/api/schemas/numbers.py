"""Rules for numbers. An engine keeps integers in a range, and knows no other such rule."""

import math
from fractions import Fraction

from serve_app.api.body import Json
from serve_app.api.schemas.keywords import LIMITS

MOST_LISTED = 1001
_COARSEST_STEP = Fraction(1, 100)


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
    low, high = multiples(schema, _step(schema, kind) or _fine_step(schema))
    return low <= high


def listed(schema: Json, kind: str) -> list[float] | None:
    """The numbers that meet the rules, if they are few, or a fine enough choice of them."""
    step = _step(schema, kind) or _fine_step(schema)
    low, high = multiples(schema, step)
    if not (-(10**15) < low * step <= high * step < 10**15 and high - low < MOST_LISTED):
        return None
    numbers = [count * step for count in range(int(low), int(high) + 1)]
    whole: list[float] = [int(number) for number in numbers if number.denominator == 1]
    # A model that has written "4." must be able to end with "4.0".
    return whole + [float(number) for number in numbers if kind != "integer"]


def common_multiple(first: float, second: float) -> float:
    a, b = exact(first), exact(second)
    return math.lcm(a.numerator, b.numerator) / math.gcd(a.denominator, b.denominator)


def _step(schema: Json, kind: str) -> Fraction | None:
    step = exact(schema["multipleOf"]) if "multipleOf" in schema else None
    return Fraction(step.numerator if step else 1) if kind == "integer" else step


def _fine_step(schema: Json) -> Fraction:
    """A power of ten, a hundredth at most, that cuts the range into up to 1,000 steps."""
    lows = [exact(schema[name]) for name in LIMITS[:2] if name in schema]
    highs = [exact(schema[name]) for name in LIMITS[2:] if name in schema]
    if not (lows and highs):
        return _COARSEST_STEP
    if (width := min(highs) - max(lows)) <= 0:
        return Fraction(1, max(lows).denominator)
    power = math.ceil(math.log10(width.numerator) - math.log10(width.denominator) - 1e-9)
    return min(Fraction(10) ** (power - 3), _COARSEST_STEP)


def exact(number: float) -> Fraction:
    # In binary, 0.07 is no multiple of 0.01.
    return Fraction(str(number + 0))
