"""Rewrites the word boundaries at the ends of a pattern into parts that a grammar can hold."""

from serve_app.api.schemas.characters import SHORTHANDS
from serve_app.api.schemas.nodes import (
    Alternatives,
    Anchor,
    CharacterSet,
    Node,
    Repeat,
    Sequence,
)


def without_outer_boundaries(items: list[Node], boundaries: set[int]) -> list[Node]:
    """`items` is a branch of the whole pattern, and `boundaries` has the places of its `\\b`s."""
    rewritten = [[item] for item in items]
    for place in boundaries & {0, 1, len(items) - 2, len(items) - 1}:
        before, after = items[:place], items[place + 1 :]
        start, end = Anchor(starts_anchored=True), Anchor(ends_anchored=True)
        if before in ([], [start]) and _has_word_at(Sequence(after), 0):
            rewritten[place] = [] if before else [_or_no_word(start)]
        elif after in ([], [end]) and _has_word_at(Sequence(before), -1):
            rewritten[place] = [] if after else [_or_no_word(end)]
    return [item for each in rewritten for item in each]


def _or_no_word(anchor: Anchor) -> Node:
    return Alternatives([Sequence([anchor]), Sequence([CharacterSet(SHORTHANDS["W"])])])


def _has_word_at(node: Node, end: int) -> bool:
    """Whether every match has a word character first (0) or last (-1)."""
    return node.min_length > 0 and _only_words_at(node, end)


def _only_words_at(node: Node, end: int) -> bool:
    """The same for every match that is not empty."""
    match node:
        case CharacterSet(ranges=ranges, negated=False):
            return all(any(a <= x and y <= b for a, b in SHORTHANDS["w"]) for x, y in ranges)
        case Repeat(body=body):
            return _only_words_at(body, end)
        case Alternatives(branches=branches):
            return all(_only_words_at(branch, end) for branch in branches)
        case Sequence(items=items):
            for item in reversed(items) if end else items:
                if not _only_words_at(item, end):
                    return False
                if item.min_length:
                    break
            return True
    return False
