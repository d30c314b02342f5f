"""Finds what a `$ref` points to, within its own document. Nothing is ever fetched."""

from functools import cached_property
from typing import Any
from urllib.parse import unquote

from serve_app.api.body import Json

_DEFINITIONS = ("$defs", "definitions")


class References:
    def __init__(self, root: Any) -> None:
        self._root = root

    def find(self, reference: str, scope: Any) -> tuple[Any, Any]:
        """Returns the target or None, and its scope: the nearest schema around it with an `$id`."""
        address, _, fragment = reference.partition("#")
        if address:
            scope = self._index.get(address) or self._index.get(address.rpartition("/")[2])
        if scope is None:
            return None, None
        if fragment and not fragment.startswith("/"):
            return self._index.get(f"#{fragment}"), scope
        steps = unquote(fragment).split("/")[1:]
        steps = [step.replace("~1", "/").replace("~0", "~") for step in steps]
        for start in (scope, self._root):
            if (target := follow(start, steps)) is not None:
                return target, start
        # A schema that was pasted into another still looks for its definitions at the root.
        if len(steps) > 1 and steps[0] in _DEFINITIONS:
            return follow(self._index.get(f"/{steps[1]}"), steps[2:]), scope
        return None, None

    @cached_property
    def _index(self) -> Json:
        """Schemas by `$id`, by `#anchor` and by `/definition`."""
        index: Json = {}
        waiting = [self._root]
        while waiting:
            item = waiting.pop()
            if isinstance(item, list):
                waiting += item
            elif isinstance(item, dict):
                waiting += item.values()
                for name, target in _names(item):
                    # Two different definitions of one name leave it without a meaning.
                    index[name] = target if index.get(name, target) == target else None
        return index


def scope_of(schema: Json, outer: Any) -> Any:
    own = schema.get("$id")
    return schema if isinstance(own, str) and not own.startswith("#") else outer


def _names(schema: Json) -> list[tuple[str, Any]]:
    names: list[tuple[str, Any]] = []
    if isinstance(own := schema.get("$id"), str):
        names += [(own.removesuffix("#"), schema), (own.rpartition("/")[2], schema)]
    for keyword in ("$anchor", "$dynamicAnchor"):
        if isinstance(schema.get(keyword), str):
            names.append((f"#{schema[keyword]}", schema))
    for keyword in _DEFINITIONS:
        if isinstance(schema.get(keyword), dict):
            names += [(f"/{name}", target) for name, target in schema[keyword].items()]
    return names


def follow(value: Any, steps: list[str]) -> Any:
    for step in steps:
        if isinstance(value, list) and step.isdecimal() and len(step) < 10:
            value = value[int(step)] if int(step) < len(value) else None
        else:
            value = value.get(step) if isinstance(value, dict) else None
    return value
