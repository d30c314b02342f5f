"""Rewrites a JSON schema's `pattern` so that every engine build can make a grammar of it.

The engines know no shorthand such as \\d, need both anchors, and match the JSON text of a string
instead of its value.
"""

import math
import re

from serve_app.api.schemas.characters import EVERYTHING, complement, spell_set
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
    walk,
)
from serve_app.api.schemas.parser import parse

MOST_REPEATS = 500
"""The engines unroll a bounded repeat, and refuse a grammar that has too many rules."""

# An engine tracks every position in the unrolled pattern that the reply could have reached.
# Too many positions stall all of its slots. Parts that can be empty multiply them fastest.
_MOST_POSITIONS = 5000
_MOST_EMPTY_POSITIONS = 12
_LONGEST_PATTERN = 5000
_ANY_TEXT = spell_set(EVERYTHING) + "*"
IN_BLOCKS = re.compile(r"\^([^{]+)\{\d+\}\(\1\{\d+\}\)\{0,\d+\}\1\{0,\d+\}\$")
"""What `in_blocks` writes. It leaves few ways open, which a search would take long to show."""


def spelled_out(pattern: str, shortest: int = 0, longest: int = UNBOUNDED) -> str | None:
    """Returns the pattern as the engines need it, or None if they can't enforce it.

    `shortest` and `longest` limit the string's length. Look-arounds and `\\b` are left out.
    """
    if len(pattern) > _LONGEST_PATTERN:
        return None
    try:
        tree = _limit_length(parse(pattern), shortest, longest)
        if _loosen(tree) > _MOST_POSITIONS:
            return None
        return f"^{_spell(tree, _ANY_TEXT, _ANY_TEXT)}$"
    except ValueError:
        return None


def is_exact(pattern: str, shortest: int = 0, longest: int = UNBOUNDED) -> bool:
    """Whether the spelling of a pattern that has one allows no more than these three rules do."""
    tree = _limit_length(parse(pattern), shortest, longest)
    before = list(walk(tree))
    bounds = [node.most for node in before if isinstance(node, Repeat)]
    if tree.min_length < shortest or _longest(tree) > longest:
        return False
    _loosen(tree)
    left_out = any(isinstance(node, LookAround) or node == Anchor() for node in before)
    return not left_out and bounds == [node.most for node in before if isinstance(node, Repeat)]


def lengths(pattern: str) -> tuple[int, int]:
    """No string that matches is shorter than the first, or longer than the second."""
    try:
        tree = parse(pattern)
    except ValueError:
        return 0, UNBOUNDED
    return tree.min_length, _longest(tree)


def in_blocks(pattern: str, shortest: int, longest: int) -> str | None:
    """The spelling of one repeated character set, if its bound is too large to count in one go.

    It may stop a little short, and stops at 250,000.
    """
    match parse(pattern).items:
        case [
            Anchor(starts_anchored=True),
            Repeat(body=Sequence(items=[CharacterSet() as characters])) as repeat,
            Anchor(ends_anchored=True),
        ] if MOST_REPEATS < (most := min(repeat.most, longest)) < UNBOUNDED:
            least, one = max(repeat.least, shortest), _spell(characters)
            room = min(most - least, MOST_REPEATS**2)
            blocks = max(1, math.ceil(room / MOST_REPEATS))
            size = room // blocks
            return f"^{one}{{{least}}}({one}{{{size}}}){{0,{blocks - 1}}}{one}{{0,{size}}}$"
    return None


def nests_repeats(pattern: str) -> bool:
    """Whether a pattern that has a spelling repeats a part that varies in length."""
    repeats = (node for node in walk(parse(pattern)) if isinstance(node, Repeat))
    return any(node.most > 1 and not node.body.fixed_length for node in repeats)


def both(first: str, second: str) -> str | None:
    """One pattern for the strings that match both. None if either may not be put in a group."""
    if re.search(r"\(\?[a-zP(]|\(\?<\w|\\[1-9]", first + second):
        return None
    return rf"^(?=[\s\S]*(?:{first}))[\s\S]*(?:{second})"


def _longest(node: Node, *, whole: bool = True) -> int:
    if whole and not _is_anchored(node):
        return UNBOUNDED
    match node:
        case Sequence(items=items):
            return min(UNBOUNDED, sum(_longest(item, whole=False) for item in items))
        case Alternatives(branches=branches):
            return max(_longest(branch, whole=False) for branch in branches)
        case Repeat(body=body, most=most):
            return most * _longest(body, whole=False)
    return UNBOUNDED if isinstance(node, Unsupported) else node.min_length


def _is_anchored(node: Node) -> bool:
    """Whether every match is the whole string. A branch without its own anchors may not be."""
    match node:
        case Sequence(items=[Anchor(starts_anchored=True), *_, Anchor(ends_anchored=True)]):
            return True
    return False


def _limit_length(tree: Sequence, shortest: int, longest: int) -> Sequence:
    """Moves the length limits into the pattern, since the engines ignore them beside one.

    That is possible if the pattern is anchored and varies only by repeating one character.
    """
    match [item for item in tree.items if not item.fixed_length]:
        case [Repeat(body=Sequence(min_length=1, fixed_length=True)) as repeat] if (
            tree.starts_anchored and tree.ends_anchored
        ):
            rest = tree.min_length - repeat.least
            most = repeat.most if longest == UNBOUNDED else min(repeat.most, longest - rest)
            limited = Repeat(repeat.body, max(repeat.least, shortest - rest), most)
            return Sequence([limited if item is repeat else item for item in tree.items])
    return tree


def _loosen(node: Node) -> int:
    """Removes the upper bounds that cost an engine too much. Returns the positions that remain."""
    match node:
        case Sequence(items=children) | Alternatives(branches=children):
            return sum(map(_loosen, children))
        case Repeat(body=body):
            positions = _loosen(body)
            if body.min_length == 0:
                node.least = 0
            if node.least > MOST_REPEATS:
                raise ValueError(f"an engine can't unroll {node.least} repeats")
            costly = node.most > max(node.least, 1) and positions * node.most > _allowance(body)
            if costly or node.most > MOST_REPEATS:
                node.most = UNBOUNDED
                return positions * (node.least + 1)
            return positions * node.most
    return 1


def _allowance(body: Sequence) -> int:
    """Returns the most positions that a bounded repeat of this body may unroll to."""
    if body.fixed_length:
        return _MOST_POSITIONS
    return MOST_REPEATS if body.min_length else _MOST_EMPTY_POSITIONS


def _spell(node: Node, before: str = "", after: str = "") -> str:
    """Writes the node, with `before` and `after` at each end that has no anchor."""
    match node:
        case CharacterSet(ranges, negated):
            return spell_set(complement(ranges) if negated else ranges)
        case Anchor():
            return ""
        case Sequence(starts_anchored=starts, ends_anchored=ends):
            # An anchored end may have a branch with no anchor, so its item gets the padding.
            items = [item for item in node.items if not isinstance(item, LookAround)]
            parts = ["" if starts else before]
            for index, item in enumerate(items):
                first, last = starts and index == 0, ends and index == len(items) - 1
                parts.append(_spell(item, before if first else "", after if last else ""))
            return "".join(parts) + ("" if ends else after)
        case Alternatives():
            branches = [_spell(branch, before, after) for branch in node.branches]
            choice = "|".join(filter(None, branches))
            return choice and f"({choice})" + ("" if all(branches) else "?")
        case Repeat(body=body, least=least, most=most):
            inner = _spell(body) if most else ""
            return inner and f"({inner}){{{least},{'' if most == UNBOUNDED else most}}}"
    raise ValueError("a grammar can't express this part of the pattern")
