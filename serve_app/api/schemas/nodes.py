"""The tree of a parsed regular expression."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass

from serve_app.api.schemas.characters import Ranges

UNBOUNDED = sys.maxsize


class Node:
    min_length = 0
    fixed_length = True
    starts_anchored = False
    """Whether at least one way to match the node begins with `^`."""
    ends_anchored = False
    """Whether at least one way to match the node ends with `$`."""


@dataclass
class CharacterSet(Node):
    ranges: Ranges
    negated: bool = False
    min_length = 1


@dataclass
class Anchor(Node):
    """`^`, `$`, or a word boundary, which anchors neither end."""

    starts_anchored: bool = False
    ends_anchored: bool = False


class LookAround(Node):
    def __init__(self, body: Node, *, negative: bool, behind: bool = False) -> None:
        self.body, self.negative, self.behind = body, negative, behind


class Unsupported(Node):
    """A back-reference, condition, atomic group or possessive repeat.

    It is a node instead of an error because it does no harm inside a look-around.
    """


class Sequence(Node):
    def __init__(self, items: list[Node]) -> None:
        self.items = items
        self.min_length = sum(item.min_length for item in items)
        self.fixed_length = all(item.fixed_length for item in items)
        if kept := [item for item in items if not isinstance(item, LookAround)]:
            self.starts_anchored = kept[0].starts_anchored
            self.ends_anchored = kept[-1].ends_anchored


class Alternatives(Node):
    def __init__(self, branches: list[Sequence]) -> None:
        self.branches = branches
        self.min_length = min(branch.min_length for branch in branches)
        self.fixed_length = all(
            branch.fixed_length and branch.min_length == self.min_length for branch in branches
        )
        self.starts_anchored = any(branch.starts_anchored for branch in branches)
        self.ends_anchored = any(branch.ends_anchored for branch in branches)


class Repeat(Node):
    def __init__(self, body: Sequence, least: int, most: int) -> None:
        if least > most:
            raise ValueError(f"nothing repeats at least {least} and at most {most} times")
        self.body, self.least, self.most = body, least, most
        self.min_length = least * body.min_length
        self.fixed_length = most == 0 or (
            body.fixed_length and (least == most or body.min_length == 0)
        )


def walk(node: Node) -> Iterator[Node]:
    yield node
    match node:
        case Sequence(items=children) | Alternatives(branches=children):
            for child in children:
                yield from walk(child)
        case Repeat(body=body) | LookAround(body=body):
            yield from walk(body)
