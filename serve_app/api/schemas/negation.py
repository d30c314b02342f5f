"""Turns `not` into alternatives that say what a value is, since a grammar can only say that."""

from collections.abc import Iterator
from typing import Any

from serve_app.api.body import Json
from serve_app.api.schemas.document import Document
from serve_app.api.schemas.keywords import (
    RULES,
    TYPE_OF_RULE,
    TYPES,
    Schema,
    type_of,
    types_in,
)
from serve_app.api.schemas.nodes import UNBOUNDED

_OPPOSITE_LIMITS = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
}
_COUNTS = ("Length", "Items", "Properties")
# The pattern that avoids some words grows with the square of their length.
_MOST_AVOIDED_CHARACTERS = 200
UNSOLVED = "$unsolved"
"""Marks a schema that accepts too much. It holds the keyword at fault, or True for a negation."""


def opposites(schema: Schema, document: Document) -> list[Schema]:
    """Returns schemas that, between them, accept just the values that this one refuses."""
    if isinstance(schema, bool):
        return [] if schema else [True]
    return [each for name in schema if name in RULES for each in _breaking(name, schema, document)]


def _breaking(name: str, schema: Json, document: Document) -> Iterator[Schema]:
    rule, kind = schema[name], TYPE_OF_RULE.get(name)
    match name:
        case "type":
            kinds = types_in(schema)
            if "integer" in kinds and "number" not in kinds:
                yield {"type": "number", UNSOLVED: True}
                kinds.add("number")
            if others := [other for other in TYPES if other not in kinds]:
                yield {"type": others}
        case "enum" | "const":
            yield from _other_values(rule if name == "enum" else [rule])
        case "required":
            yield from ({"type": kind, "properties": {key: False}} for key in rule)
        case "properties":
            for key, inner in rule.items():
                yield {"type": kind, "properties": {key: {"not": inner}}, "required": [key]}
        case "$ref":
            yield {"not": document.definitions[rule]}
        case "not":
            yield rule
        case "allOf":
            yield from ({"not": inner} for inner in rule)
        case "anyOf":
            yield {"allOf": [{"not": inner} for inner in rule]}
        case "if":
            yield {"allOf": [rule, {"not": schema.get("then", True)}]}
            yield {"allOf": [{"not": rule}, {"not": schema.get("else", True)}]}
        case "dependentSchemas":
            for key, inner in rule.items():
                yield {"type": "object", "required": [key], "not": inner}
        case "then" | "else":
            pass
        case _ if name in _OPPOSITE_LIMITS:
            yield {"type": kind, _OPPOSITE_LIMITS[name]: rule}
        case _ if name[3:] in _COUNTS:
            if name.startswith("max"):
                yield {"type": kind, f"min{name[3:]}": min(rule + 1, UNBOUNDED)}
            elif rule:
                yield {"type": kind, f"max{name[3:]}": max(rule - 1, -1)}
        case _ if rule is not True or name in ("uniqueItems", "contains"):
            yield {"type": kind or list(TYPES), UNSOLVED: True}


def _other_values(values: list[Any]) -> Iterator[Schema]:
    taken = {type_of(value) for value in values}
    if numbers := sorted({value for value in values if type(value) in (int, float)}):
        taken |= {"number", "integer"}
        for low, high in zip([None, *numbers], [*numbers, None], strict=True):
            limits = {"exclusiveMinimum": low, "exclusiveMaximum": high}
            yield {"type": "number"} | {k: v for k, v in limits.items() if v is not None}
    if others := [kind for kind in TYPES if kind not in taken]:
        yield {"type": others}
    if "boolean" in taken:
        yield {"enum": [flag for flag in (True, False) if all(flag is not v for v in values)]}
    words = {value for value in values if isinstance(value, str)}
    if words and sum(map(len, words)) <= _MOST_AVOIDED_CHARACTERS:
        taken.remove("string")
        yield {"type": "string", "pattern": _avoiding(words)}
    if unsolved := [kind for kind in ("string", "array", "object") if kind in taken]:
        yield {"type": unsolved, UNSOLVED: True}


def _avoiding(words: set[str]) -> str:
    """A pattern for every other string: it stops short of the words, or parts from them."""
    branches = []
    for start in sorted({word[:n] for word in words for n in range(len(word) + 1)}):
        following = {word[len(start) :][:1] for word in words if word.startswith(start)}
        letters = _escaped("".join(sorted(following)))
        parting = f"[^{letters}]" if letters else r"[\s\S]"
        branches.append(rf"^{_escaped(start)}({parting}[\s\S]*){'' if start in words else '?'}\Z")
    return "|".join(branches)


def _escaped(text: str) -> str:
    return "".join(f"\\{c}" if c.isascii() and not c.isalnum() else c for c in text)
