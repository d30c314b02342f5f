"""A grammar as an engine holds it: rules of alternatives, with groups and repeats unrolled."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

Symbol = int
"""`~n` stands for rule n. Any other is a set of characters, with a bit for each span."""
Alternative = tuple[Symbol, ...]
Item = TypeVar("Item")


class Malformed(Exception):
    """No engine can use the grammar. The message follows the word "grammar"."""


class TooCostly(Exception):
    """The grammar would hold an engine up. The message follows the word "grammar"."""


@dataclass(frozen=True, slots=True)
class Grammar:
    rules: list[list[Alternative]]
    """The first is the root."""
    spans: list[int]
    """The code point at which each span begins, and then the end of the last."""
    loops: set[int] = field(default_factory=set)
    """The rules that stand for a `*`. Their first alternative ends with the rule itself."""
    listed: dict[Symbol, int] = field(default_factory=dict)
    """How many ranges the text lists for a set. An engine tries them one by one."""
    has_tokens: bool = False


def split_sets(items: Mapping[Symbol, list[Item]]) -> list[tuple[Symbol, list[Item]]]:
    """Cuts sets of characters into parts that don't overlap, each with the items of its sets."""
    shared = overlap(items)
    alone = [(each & ~shared, found) for each, found in items.items() if each & ~shared]
    parts: list[tuple[Symbol, list[Item]]] = [(shared, [])] if shared else []
    for each, found in items.items():
        if each & shared:
            for place, (part, known) in enumerate(parts[:]):
                if part & each:
                    if part & ~each:
                        parts.append((part & ~each, known[:]))
                        parts[place] = part & each, known
                    known += found
    return alone + parts


def overlap(sets: Iterable[Symbol]) -> Symbol:
    """The characters that are in more than one of the sets."""
    seen = shared = 0
    for each in sets:
        shared |= seen & each
        seen |= each
    return shared
