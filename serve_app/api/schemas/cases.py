"""Turns a schema that combines others into plain cases, any one of which a value may meet.

An engine follows `anyOf` and `$ref` only where they stand alone, reads `oneOf` as `anyOf`, and
passes over `not`, `if` and most of `allOf`.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import orjson

from serve_app.api.body import Json
from serve_app.api.schemas import numbers
from serve_app.api.schemas.document import Document
from serve_app.api.schemas.keywords import (
    COMBINING,
    RULES,
    TYPES,
    Schema,
    identity,
    remarks_in,
    rules_in,
    type_of,
    types_in,
    values_in,
)
from serve_app.api.schemas.negation import UNSOLVED, opposites
from serve_app.api.schemas.nodes import UNBOUNDED
from serve_app.api.schemas.patterns import both, lengths
from serve_app.api.schemas.validation import Validator

_COUNTED = {"string": "Length", "array": "Items", "object": "Properties"}
_NAMING = ("properties", "additionalProperties")
_PLACING = ("prefixItems", "items")


class TooComplex(Exception):
    """Cases multiply, and rewriting takes the ingress's time, so a request's share is bounded."""


class Cases:
    def __init__(self, document: Document, validator: Validator, budget: int) -> None:
        self._document, self._validator, self.budget = document, validator, budget

    def of(self, schema: Schema) -> list[Json]:
        """Raises TooComplex, or Undecided."""
        if isinstance(schema, bool):
            return [{}] if schema else []
        plain = {name: value for name, value in schema.items() if name not in COMBINING}
        cases = self._both([{}], [plain])
        for name in schema:
            if name == "oneOf":
                cases = list(self._exactly_one(cases, schema[name]))
            elif name == "not":
                cases = self._without(cases, schema[name])
            else:
                for choices in self._choices(name, schema):
                    cases = self._both(cases, self._of_any(choices))
        return list({orjson.dumps(case): case for case in cases}.values())

    def with_valid_values(self, case: Json) -> Json | None:
        """An engine follows `enum` or `const`, and no rule beside it. None if no value is left."""
        if (values := values_in(case)) is None:
            return case
        kinds = types_in(case)
        kept = [value for value in values if type_of(value) in kinds]
        rest = {name: case[name] for name in rules_in(case) - {"type", "const"}}
        if "const" not in case:
            del rest["enum"]
        if rest:
            kept = [value for value in kept if self._validator.accepts(self._document, rest, value)]
        if len(kept) == len(values):
            return case
        return case | {"enum": kept} if kept else None

    def _choices(self, name: str, schema: Json) -> Iterator[list[Schema]]:
        """Lists of schemas. A value must meet at least one in each list."""
        rule = schema[name]
        if name == "$ref":
            yield [self._document.definitions[rule]]
        elif name == "allOf":
            yield from ([inner] for inner in rule)
        elif name == "anyOf":
            yield rule
        elif name == "if":
            otherwise = {"not": rule, "allOf": [schema.get("else", True)]}
            yield [{"allOf": [rule, schema.get("then", True)]}, otherwise]
        elif name == "dependentSchemas":
            for key, inner in rule.items():
                yield [{"properties": {key: False}}, {"required": [key], "allOf": [inner]}]

    def _of_any(self, schemas: Iterable[Schema]) -> list[Json]:
        return [case for schema in schemas for case in self.of(schema)]

    def _exactly_one(self, cases: list[Json], branches: list[Schema]) -> Iterator[Json]:
        each = [self._both(cases, self.of(branch)) for branch in branches]
        self._spend(len(each) ** 2 // 10)
        for place, own in enumerate(each):
            for other, theirs in enumerate(each):
                if other != place and any(map(self._can_be_filled, self._both(own, theirs))):
                    own = self._without(own, branches[other])
            yield from own

    def _can_be_filled(self, case: Json) -> bool:
        """False if a part that it must have has no value, as when two cases differ in a tag."""
        if types_in(case) == {"array"}:
            return not case.get("minItems") or bool(self.of(_item(case, 0)))
        needed = (_property(case, key) for key in case.get("required", ()))
        return types_in(case) != {"object"} or all(map(self.of, needed))

    def _without(self, cases: list[Json], refused: Schema) -> list[Json]:
        others, kept = self._of_any(opposites(refused, self._document)), []
        for case in cases:
            found = list(filter(self._can_be_filled, self._both([case], others)))
            # A property that is added only to be wrong would make the reply valid but useless.
            known = {*case.get("properties", ()), *case.get("required", ())}
            natural = [each for each in found if known.issuperset(each.get("required", ()))]
            kept += natural or [case | {UNSOLVED: True}] * bool(found)
        return kept

    def _spend(self, work: int) -> None:
        self.budget -= work
        if self.budget < 0:
            raise TooComplex

    def _both(self, first: list[Json], second: list[Json]) -> list[Json]:
        cases = []
        for a in first:
            for b in second:
                merged = _merged(a, b)
                self._spend(1 + len(orjson.dumps(merged)) // 100)
                self._spend(len(merged.get("pattern", "")) // 2)
                if (case := self._narrowed(merged)) is not None:
                    cases.append(case)
        return cases

    def _narrowed(self, case: Json) -> Json | None:
        """The case without the types and values that it rules out, or None if nothing is left."""
        kinds = types_in(case)
        if case.get("enum") == [] or not (
            possible := {kind for kind in kinds if _is_possible(case, kind)}
        ):
            return None
        if possible != kinds:
            case["type"] = _as_type(possible)
        return self.with_valid_values(case)


def _is_possible(case: Json, kind: str) -> bool:
    if kind in ("number", "integer"):
        return numbers.has_room(case, kind)
    if what := _COUNTED.get(kind):
        least, most = case.get(f"min{what}", 0), case.get(f"max{what}", UNBOUNDED)
        if kind == "string" and "pattern" in case and (least or most < UNBOUNDED):
            shortest, longest = lengths(case["pattern"])
            least, most = max(least, shortest), min(most, longest)
        if least > most:
            return False
    required = case.get("required", ()) if kind == "object" else ()
    return all(_property(case, key) is not False for key in required)


def _merged(a: Json, b: Json) -> Json:
    merged = a | b | remarks_in(a)
    for name in a.keys() & b.keys() & RULES - {"const", *_NAMING, *_PLACING}:
        if identity(a[name]) != identity(b[name]):
            merged |= _both_rules(name, a, b)
    if True in (a.get(UNSOLVED), b.get(UNSOLVED)):
        merged[UNSOLVED] = True
    if "const" in a and identity(a["const"]) != identity(merged["const"]):
        merged["enum"] = []
    if not (a.keys().isdisjoint(_NAMING) or b.keys().isdisjoint(_NAMING)):
        keys = a.get("properties", {}) | b.get("properties", {})
        if _closed_to(a, keys) and _closed_to(b, keys):
            # Generators write an intersection of objects so, and mean all of their properties.
            a, b = (side | {"additionalProperties": True} for side in (a, b))
            merged.setdefault(UNSOLVED, "additionalProperties")
        merged["properties"] = {key: _all(_property(a, key), _property(b, key)) for key in keys}
        if merged.get(name := "additionalProperties", False) is not False:
            merged[name] = _all(a.get(name, True), b.get(name, True))
    if not (a.keys().isdisjoint(_PLACING) or b.keys().isdisjoint(_PLACING)):
        if places := max(len(a.get("prefixItems", ())), len(b.get("prefixItems", ()))):
            merged["prefixItems"] = [_all(_item(a, n), _item(b, n)) for n in range(places)]
        if "items" in merged:
            merged["items"] = _all(a.get("items", True), b.get("items", True))
    return merged


def _closed_to(schema: Json, keys: Json) -> bool:
    own = schema.get("properties")
    return schema.get("additionalProperties") is False and bool(own and keys.keys() - own)


def _both_rules(name: str, a: Json, b: Json) -> Json:
    first, second = a[name], b[name]
    if name == "type":
        return {name: _as_type(types_in(a) & types_in(b))}
    if name == "enum":
        allowed = set(map(identity, second))
        return {name: [value for value in first if identity(value) in allowed]}
    if name == "required":
        return {name: list(dict.fromkeys(first + second))}
    if name == "multipleOf":
        return {name: numbers.common_multiple(first, second)}
    if name == "pattern" and (pattern := both(first, second)):
        return {name: pattern}
    if name == "propertyNames":
        return {name: _all(first, second)}
    if name.startswith(("max", "exclusiveMax")):
        return {name: min(first, second)}
    if name.startswith(("min", "exclusiveMin", "unique")):
        return {name: max(first, second)}
    return {UNSOLVED: name}


def _as_type(kinds: set[str]) -> Any:
    named = [
        kind for kind in TYPES if kind in kinds and (kind != "integer" or "number" not in kinds)
    ]
    return named[0] if len(named) == 1 else named


def _property(schema: Json, key: str) -> Schema:
    unlisted = "patternProperties" in schema or schema.get("additionalProperties", True)
    found: Schema = schema.get("properties", {}).get(key, unlisted)
    return found


def _item(schema: Json, place: int) -> Schema:
    first = schema.get("prefixItems", ())
    found: Schema = first[place] if place < len(first) else schema.get("items", True)
    return found


def _all(a: Schema, b: Schema) -> Schema:
    if a is False or b is False:
        return False
    return b if a is True else a if b is True or a is b else {"allOf": [a, b]}
