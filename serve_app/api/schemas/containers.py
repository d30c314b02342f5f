"""Rewrites the rules for objects and arrays into the forms that an engine enforces."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from serve_app.api.body import Json
from serve_app.api.schemas.budget import Budget
from serve_app.api.schemas.document import Document
from serve_app.api.schemas.keywords import Schema, rules_in, values_in
from serve_app.api.schemas.patterns import MOST_REPEATS
from serve_app.api.schemas.report import Report

# Older engines take an empty schema for an object.
ANYTHING = {"type": ["object", "array", "string", "number", "boolean", "null"]}
_MOST_TUPLE_LENGTHS = 8


@dataclass(frozen=True)
class Containers:
    _document: Document
    _budget: Budget
    _report: Report
    _rewrite: Callable[[Schema], Schema]
    _shared: Callable[[Schema], Schema]

    def fit_object(self, schema: Json) -> list[Schema] | None:
        """Changes the schema in place. Or else it returns the alternatives that replace it."""
        required, properties = schema.get("required", []), schema.get("properties", {})
        rest = self._other_values(schema)
        unlisted = [name for name in required if name not in properties]
        if rest is False and unlisted:
            self._report.note("required", unlisted)
        allowed = self._allowed_names(schema)
        unlisted += allowed or ()
        # An engine writes only the properties that are listed.
        rewritten = {name: self._rewrite(inner) for name, inner in properties.items()}
        if unlisted:
            self._budget.spend(len(unlisted) / 4)
            value = self._shared(rest if isinstance(rest, dict) else ANYTHING)
            rewritten |= dict.fromkeys(unlisted, value)
            if allowed is not None:
                rest = False
            elif isinstance(rest, dict):
                rest = value
        if any(rewritten[name] is False for name in required):
            return []
        kept = {name: inner for name, inner in rewritten.items() if inner is not False}
        if len(kept) < len(rewritten) and (rest is not None or not kept):
            rest = False
        if rewritten:
            schema["properties"] = kept
        if rest is not None:
            schema["additionalProperties"] = rest
        closed = rest is False or (kept and rest is None)
        self._note_counts(schema, len(set(required)), len(kept) if closed else math.inf)
        self._pass_over(schema, "unevaluatedProperties")
        return None

    def _other_values(self, schema: Json) -> Schema | None:
        """The rewritten rule for properties that are not listed, if there is one."""
        rest: Schema | None = schema.get("additionalProperties")
        if patterns := schema.get("patternProperties"):
            if schema.get("properties") or rest is False or len(patterns) > 1:
                self._report.note("patternProperties", list(patterns))
            if not schema.get("properties"):
                rest = {"anyOf": list(patterns.values())}
        return self._rewrite(rest) if isinstance(rest, dict) else rest

    def _allowed_names(self, schema: Json) -> list[str] | None:
        """Those that `propertyNames` lists, for an object with no `properties`."""
        rule = schema.get("propertyNames", True)
        if isinstance(rule, dict) and rules_in(rule) == {"$ref"}:
            rule = self._document.definitions[rule["$ref"]]
        names, enforced = None, rule in (True, {}, {"type": "string"})
        if isinstance(rule, dict) and (keys := values_in(rule)) and not schema.get("properties"):
            names = [key for key in keys if isinstance(key, str)]
            enforced = rules_in(rule) <= {"type", "enum", "const"}
        if not enforced:
            self._report.note("propertyNames", schema["propertyNames"])
        return names

    def _note_counts(self, schema: Json, least: int, most: float) -> None:
        """An engine writes between `least` and `most` properties, whatever the rules say."""
        if schema.get("minProperties", 0) > least:
            self._report.note("minProperties", schema["minProperties"])
        if schema.get("maxProperties", most) < most:
            self._report.note("maxProperties", schema["maxProperties"])

    def fit_array(self, schema: Json) -> list[Schema] | None:
        if schema.get("uniqueItems") and schema.get("maxItems", 2) > 1:
            self._report.note("uniqueItems", True)
        self._pass_over(schema, "contains", "unevaluatedItems")
        rest = self._rewrite(schema["items"]) if "items" in schema else None
        if rest is not False and not schema.get("prefixItems"):
            # An engine counts items only if it is told what they are.
            schema.pop("prefixItems", None)
            schema["items"] = dict(ANYTHING) if rest is None else rest
            return None
        # An engine writes all of a tuple's items and no more, so each length is an alternative.
        first = [self._rewrite(inner) for inner in schema.get("prefixItems", ())]
        if False in first:
            first, rest = first[: first.index(False)], False
        least = int(schema.get("minItems", 0))
        usual = len(first) if rest is False else max(len(first), least)
        most = min(usual + _MOST_TUPLE_LENGTHS * bool(rest), int(schema.get("maxItems", 2**31)))
        lengths = range(max(least, min(most, len(first))), most + 1)
        if most > max(len(first), MOST_REPEATS):
            self._report.lost.append(f"minItems: {least}")
            lengths = range(len(first), len(first) + 1)
        elif most > len(first):
            first, rest = list(map(self._shared, first)), self._shared(rest or ANYTHING)
        self._budget.spend(sum(lengths) / 4)
        bare = {name: value for name, value in schema.items() if name != "items"} | {
            "type": "array"
        }
        return [
            bare
            | {
                "prefixItems": (first + [rest or ANYTHING] * (n - len(first)))[:n],
                "minItems": n,
                "maxItems": n,
            }
            if n
            else {"const": []}
            for n in lengths
        ]

    def _pass_over(self, schema: Json, *names: str) -> None:
        for name in names:
            if schema.get(name, True) is not True or (name == "contains" and name in schema):
                self._report.note(name, schema[name])
