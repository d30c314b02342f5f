"""Reads a client's schema, of any draft, into one well-formed dialect: draft 2020-12."""

import re
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Any

import orjson

from serve_app.api.body import Json
from serve_app.api.schemas.budget import Budget
from serve_app.api.schemas.keywords import (
    COMBINING,
    HOLD_LIST,
    HOLD_NAMED,
    HOLD_ONE,
    RULES,
    STATES,
    TYPES,
    Schema,
    add_remark,
)
from serve_app.api.schemas.names import RuleNames
from serve_app.api.schemas.references import References, scope_of

_LAYOUT = frozenset({"$schema", "$id", "$anchor", "$dynamicAnchor", "$defs", "definitions"})
_LEFT_OUT = _LAYOUT | {STATES}
_OLDER = frozenset(
    {"additionalItems", "dependencies", "dependentRequired", "nullable", "$dynamicRef"}
    | {"$recursiveRef", "items", "exclusiveMinimum", "exclusiveMaximum"}
    | {"unevaluatedItems", "unevaluatedProperties"}
)


class Document:
    """Its schemas have only well-formed rules, and each `$ref` is a key of `definitions`."""

    def __init__(self, schema: Json, budget: Budget | None = None) -> None:
        self._budget = budget or Budget()
        self._budget.admit(schema)
        self.folder = "definitions" if "definitions" in schema else "$defs"
        self.definitions: dict[str, Schema] = {}
        self.malformed: dict[str, str] = {}
        """The keywords that were left out, each with an example."""
        self._references = References(schema)
        self._names = RuleNames()
        self._pointers: dict[int, str] = {}
        self._waiting: list[tuple[str, Any, Any]] = []
        # The model reads a tool's schema, so the client's own definitions keep their names.
        for name, target in own.items() if isinstance(own := schema.get(self.folder), dict) else ():
            self._point_to(target, schema, name)
        self.root = self._read(schema, schema)
        while self._waiting:
            pointer, target, scope = self._waiting.pop()
            self.definitions[pointer] = self._read(target, scope)
        graph = {pointer: list(_same_value(each)) for pointer, each in self.definitions.items()}
        try:
            TopologicalSorter(graph).prepare()
        except CycleError:
            self.malformed["$ref"] = "$ref: a loop that never reaches a property or an item"
            self.definitions = dict.fromkeys(self.definitions, True)

    def _point_to(self, target: Any, scope: Any, name: str) -> str:
        if id(target) not in self._pointers:
            # The engines undo no escapes in a pointer, and can't follow a bare `#`.
            name = re.sub(r"[^\w.-]", "-", name[:200], flags=re.ASCII)
            name = self._names.claim(name if name.strip("-") else "whole-schema")
            pointer = f"#/{self.folder}/{name}"
            self._pointers[id(target)], self.definitions[pointer] = pointer, True
            self._waiting.append((pointer, target, scope))
        return self._pointers[id(target)]

    def _read(self, schema: Any, scope: Any) -> Schema:
        self._budget.spend(1)
        if not isinstance(schema, dict):
            if not isinstance(schema, bool):
                self.malformed.setdefault("type", f"{str(schema)[:200]}, which is not a schema")
            return schema is not False
        scope = scope_of(schema, scope)
        read: Json = {}
        notes = []
        for name, value in (schema if _OLDER.isdisjoint(schema) else _modern(schema)).items():
            if name in _LEFT_OUT or (value is None and name in RULES and name != "const"):
                continue
            if isinstance(value, str | list):
                self._budget.spend(len(value) / (200 if isinstance(value, str) else 4))
            if name in HOLD_ONE and isinstance(value, dict | bool):
                read[name] = self._read(value, scope)
            elif name in HOLD_LIST and isinstance(value, list):
                read[name] = [self._read(item, scope) for item in value]
            elif name in HOLD_NAMED and isinstance(value, dict):
                read[name] = {key: self._read(item, scope) for key, item in value.items()}
            elif name == "$ref" and (pointer := self._resolve(value, scope)):
                read[name] = pointer
            elif name not in RULES:
                # An engine follows references even in remarks, and refuses those that lead nowhere.
                if isinstance(value, str) or b'"$ref"' not in orjson.dumps(value):
                    read[name] = value
            elif _is_well_formed(name, value):
                read[name] = value
            else:
                notes.append(f"{name}: {str(value)[:200]}")
                self.malformed.setdefault(name, notes[-1])
        if notes:
            add_remark(read, "; ".join(notes))
        return read

    def _resolve(self, reference: Any, scope: Any) -> str | None:
        if not isinstance(reference, str):
            return None
        target, scope = self._references.find(reference, scope)
        if not isinstance(target, dict | bool):
            return None
        return self._point_to(target, scope, reference.rpartition("/")[2])


def _is_well_formed(name: str, value: Any) -> bool:
    if name == "type":
        kinds = value if isinstance(value, list) else [value]
        return bool(kinds) and all(kind in TYPES for kind in kinds)
    if name in ("enum", "required"):
        return isinstance(value, list) and (name == "enum" or all(type(v) is str for v in value))
    if name in ("pattern", "format", "uniqueItems"):
        return isinstance(value, bool if name == "uniqueItems" else str)
    if name == "multipleOf":
        return type(value) in (int, float) and value > 0
    is_limit = name.startswith(("min", "max", "exclusive"))
    return name == "const" or (is_limit and isinstance(value, int | float))


def _modern(given: Json) -> Json:
    """Returns the schema with the forms of other drafts, and of OpenAPI, in their plainest form."""
    schema = dict(given)
    rest = schema.pop("additionalItems", None)
    if isinstance(schema.get("items"), list):
        schema |= {"prefixItems": schema["items"], "items": rest}
    for limit in ("minimum", "maximum"):
        flag = f"exclusive{limit.title()}"
        if isinstance(schema.get(flag), bool):
            schema[flag] = schema.pop(limit, None) if schema[flag] else None
    if schema.pop("nullable", None) is True and isinstance(schema.get("type"), str):
        schema["type"] = [schema["type"], "null"]
    for name in ("$dynamicRef", "$recursiveRef"):
        if name in schema:
            schema.setdefault("$ref", schema.pop(name))
    for name in ("dependencies", "dependentRequired"):
        if isinstance(needs := schema.pop(name, None), dict):
            known = schema.get("dependentSchemas")
            merged = dict(known) if isinstance(known, dict) else {}
            for key, need in needs.items():
                rule = {"required": need} if isinstance(need, list) else need
                merged[key] = {"allOf": [merged[key], rule]} if key in merged else rule
            schema["dependentSchemas"] = merged
    if COMBINING.isdisjoint(schema) and "contains" not in schema:
        for name, plain in (("Properties", "additionalProperties"), ("Items", "items")):
            if (rule := schema.pop(f"unevaluated{name}", None)) is not None:
                schema[plain] = rule if schema.get(plain) is None else schema[plain]
    return schema


def _same_value(schema: Schema) -> Iterator[str]:
    """The definitions that apply to the very value that this schema does."""
    if isinstance(schema, bool):
        return
    for name in COMBINING.intersection(schema):
        value = schema[name]
        if name == "$ref":
            yield value
        else:
            held = value.values() if name in HOLD_NAMED else value if name in HOLD_LIST else [value]
            for inner in held:
                yield from _same_value(inner)
