"""`context: auto`: the context and slots that fit, for any way of measuring them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from serve_app.config.model import Task
from serve_app.errors import EngineError


class Contexts(NamedTuple):
    least: int
    enough: int
    """Slots are given up to keep this much."""


# A coding agent needs 32k to be of use. An encoder's buffers grow much faster with its context.
CONTEXTS: dict[Task, Contexts] = {
    "generate": Contexts(4096, 32768),
    "embed": Contexts(512, 2048),
    "rerank": Contexts(512, 2048),
}
_STEP = 1024

Excess = Callable[[int, int], float]
"""The bytes by which a context and a number of slots are too large. Zero or less if they fit."""


class Shape(NamedTuple):
    context: int
    slots: int


@dataclass(frozen=True)
class Limits:
    with_cache: Excess
    """Within the replica's share, beside a prompt cache for one whole conversation."""
    share: Excess
    node: Excess
    """For a model that is too large for its share at any context."""


def choose(trained: int, wanted: Contexts, slots: range, limits: Limits) -> Shape:
    """Gives up slots, then the prompt cache, and only then goes below enough tokens."""
    enough, least, fewest = min(wanted.enough, trained), min(wanted.least, trained), slots[0]
    for count in reversed(slots):
        if context := longest(limits.with_cache, count, enough, trained):
            return Shape(context, count)
    context = longest(limits.share, fewest, least, enough)
    return Shape(context or longest(limits.node, fewest, least, enough) or least, fewest)


def longest(excess: Excess, slots: int, low: int, high: int) -> int | None:
    """The longest context from `low` to `high` that fits, or None.

    Each measure runs a program, and memory grows almost in line with the context. So it
    interpolates, which takes four or five measures where halving would take ten.
    """
    excess = partial(_or_infinite, excess)
    if (above := excess(high, slots)) <= 0:
        return high
    if low >= high or (below := excess(low, slots)) > 0:
        return None
    while (step := (low // _STEP + 1) * _STEP) < high:
        part = 0.5 if math.isinf(above) else -below / (above - below)
        guess = max(step, (low + int((high - low) * part)) // _STEP * _STEP)
        if (found := excess(guess, slots)) <= 0:
            low, below = guess, found
        else:
            high, above = guess, found
    return low


def _or_infinite(excess: Excess, context: int, slots: int) -> float:
    try:
        return excess(context, slots)
    except EngineError:  # Some GPUs limit the size of one tensor, and the engine aborts beyond it.
        return math.inf
