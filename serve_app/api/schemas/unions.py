"""Recognises a `oneOf` whose branches plainly exclude one another, as libraries write it."""

from collections.abc import Hashable, Iterable

from serve_app.api.body import Json
from serve_app.api.schemas.keywords import identity, types_in, values_in


def differ_in_value(branches: list[Json]) -> bool:
    return _apart([types_in(each) for each in branches]) or _apart(list(map(_values, branches)))


def tag_of(branches: list[Json]) -> str | None:
    """A property that all branches have, each with values of its own."""
    if any(types_in(each) != {"object"} for each in branches):
        return None
    listed = [each.get("properties", {}) for each in branches]
    return next((n for n in listed[0] if _apart(_values(each.get(n)) for each in listed)), None)


def size_of(branch: Json) -> int:
    """The properties and values that comparing it with others may go through."""
    parts = [branch, *branch.get("properties", {}).values()]
    return sum(1 + len(each.get("enum", ())) if isinstance(each, dict) else 1 for each in parts)


def _values(schema: object) -> set[Hashable] | None:
    values = values_in(schema) if isinstance(schema, dict) else None
    return None if values is None else set(map(identity, values))


def _apart(sets: Iterable[set[Hashable] | set[str] | None]) -> bool:
    seen: set[Hashable] = set()
    for each in sets:
        if each is None or not seen.isdisjoint(each):
            return False
        seen |= each
    return True
