"""Rewrites a schema's alternatives, objects and arrays into the forms that an engine enforces.

A part that already has such a form stays as it is, since the model reads a tool's schema.
"""

from collections.abc import Callable

import orjson

from serve_app.api.body import Json
from serve_app.api.schemas.cases import Cases, TooComplex
from serve_app.api.schemas.document import Document
from serve_app.api.schemas.keywords import (
    COMBINING,
    OF_TYPE,
    RULES,
    TYPE_OF_RULE,
    Schema,
    rules_in,
    types_in,
    values_in,
)
from serve_app.api.schemas.negation import UNSOLVED
from serve_app.api.schemas.patterns import MOST_REPEATS
from serve_app.api.schemas.report import Report
from serve_app.api.schemas.validation import Undecided

# Older engines take an empty schema for an object.
ANYTHING = {"type": ["object", "array", "string", "number", "boolean", "null"]}
_IMPLY_A_TYPE = ("type", "properties", "items", "prefixItems", "pattern")
_MOST_TUPLE_LENGTHS = 8


class Structure:
    def __init__(
        self, document: Document, cases: Cases, report: Report, finish: Callable[[Json], None]
    ) -> None:
        """`finish` changes each part in place, for the rules of its strings, numbers and counts."""
        self._document, self._cases, self._report, self._finish = document, cases, report, finish
        self._parts: list[Json] = []
        self._added: dict[str, Schema] = {}
        self._open: dict[bytes, str] = {}
        """The combinations being rewritten, with the pointer of any that contains itself."""

    def rewritten(self, *, keep_properties: bool) -> Json:
        """Some templates find a tool's parameters only in `properties` at the top."""
        document = self._document
        root = self._rewrite(document.root, keep_properties=keep_properties)
        found = {pointer: self._rewrite(each) for pointer, each in document.definitions.items()}
        # Patterns nest deeply too, so they are read once the stack has unwound.
        for part in self._parts:
            self._finish(part)
        named = {p.rpartition("/")[2]: self._met(each) for p, each in (found | self._added).items()}
        return self._met(root) | ({document.folder: named} if named else {})

    def _met(self, schema: Schema) -> Json:
        if isinstance(schema, dict):
            return schema
        self._report.lost.append("rules that no value meets")
        return {"type": "object"}

    def _rewrite(self, schema: Schema, *, keep_properties: bool = False) -> Schema:
        """Gives an object, or False for a schema that no value meets."""
        if isinstance(schema, bool):
            return schema and dict(ANYTHING)
        schema = _unwrapped(schema)
        rules = rules_in(schema)
        if rules.isdisjoint(COMBINING):
            return self._plain(schema)
        if rules == {"$ref"}:
            return self._document.definitions[schema["$ref"]] is not False and schema
        if rules == {"anyOf"}:
            return _any_of([self._rewrite(branch) for branch in schema["anyOf"]], schema)
        key = orjson.dumps(schema)
        if key in self._open:
            if not self._open[key]:
                self._open[key] = f"#/{self._document.folder}/combined--{len(self._added)}"
                self._added[self._open[key]] = dict(ANYTHING)
            return {"$ref": self._open[key]}
        self._open[key] = ""
        try:
            rewritten = self._combined(schema, keep_properties and "properties" in schema)
        except (TooComplex, Undecided, RecursionError):
            if len(self._open) > 1:
                raise  # Only the outermost combination can be given up in linear time.
            rewritten = self._uncombined(schema)
        finally:
            pointer = self._open.pop(key)
        if pointer:
            self._added[pointer] = rewritten
        return rewritten

    def _combined(self, schema: Json, as_one: bool) -> Schema:
        remarks = {name: value for name, value in schema.items() if name not in RULES}
        cases = self._cases.of({name: schema[name] for name in schema if name in RULES})
        if as_one and len(cases) > 1:
            raise TooComplex
        for case in cases:
            if (unsolved := case.pop(UNSOLVED, None)) is True:
                for name in sorted(schema.keys() & COMBINING):
                    self._report.note(name, schema[name])
            elif unsolved:
                self._report.note(unsolved, case[unsolved])
        if len(cases) == 1:
            return self._plain(cases[0] | remarks)
        return _any_of([self._plain(case) for case in cases], remarks)

    def _uncombined(self, schema: Json) -> Schema:
        """Keeps the plain rules, or else the branches or the reference."""
        kept = {name: value for name, value in schema.items() if name not in COMBINING}
        if rules_in(kept) <= {"type"}:
            remarks = {name: value for name, value in kept.items() if name != "type"}
            if branches := schema.get("anyOf") or schema.get("oneOf"):
                kept = remarks | {"anyOf": branches}
            elif "$ref" in schema:
                kept = remarks | {"$ref": schema["$ref"]}
        for name in sorted(schema.keys() & COMBINING):
            self._report.note(name, schema[name])
            if "anyOf" not in kept:
                self._report.describe(kept, name, schema[name])
        return self._rewrite(kept)

    def _plain(self, given: Json) -> Schema:
        schema = dict(given)
        if values_in(schema):
            return self._listed(schema)
        kinds = types_in(schema)
        for name in rules_in(schema):
            kind = TYPE_OF_RULE.get(name)
            if kind and kinds.isdisjoint((kind, "integer" if kind == "number" else kind)):
                del schema[name]
        if schema.keys().isdisjoint(_IMPLY_A_TYPE):
            if implied := [kind for kind, names in OF_TYPE.items() if schema.keys() & names]:
                schema["type"] = implied[0] if len(implied) == 1 else implied
            elif not self._report.shown:
                schema |= ANYTHING
        present = [kind for kind in ("object", "array") if schema.keys() & OF_TYPE[kind]]
        if len(present) > 1:
            sides = ["object"], sorted(kinds - {"object"})
            return _any_of([self._plain(given | {"type": side}) for side in sides], {})
        for kind in present:
            if (forms := (self._object if kind == "object" else self._array)(schema)) is not None:
                if "type" in given and (others := sorted(kinds - {kind})):
                    forms.append(self._plain(given | {"type": others}))
                return forms[0] if len(forms) == 1 else _any_of(forms, {})
        self._parts.append(schema)
        return schema

    def _listed(self, schema: Json) -> Json:
        try:
            valid = self._cases.with_valid_values(schema)
        except Undecided:
            valid = None
        if valid is None:
            self._report.note("enum", values_in(schema))
        held = ("properties", "additionalProperties", "items", "prefixItems", "pattern")
        return {name: value for name, value in (valid or schema).items() if name not in held}

    def _object(self, schema: Json) -> list[Schema] | None:
        """Changes the schema in place. Or else it returns the alternatives that replace it."""
        rest, patterns = schema.get("additionalProperties"), schema.get("patternProperties", {})
        required, properties = schema.get("required", []), dict(schema.get("properties", {}))
        names = schema.get("propertyNames", True)
        if isinstance(names, dict) and rules_in(names) == {"$ref"}:
            names = self._document.definitions[names["$ref"]]
        if isinstance(names, dict) and (listed := values_in(names)) and not properties:
            # A record with known keys.
            value = True if rest is None else rest
            properties, rest = {name: value for name in listed if isinstance(name, str)}, False
            names = rules_in(names) <= {"type", "enum", "const"}
        if names not in (True, {}, {"type": "string"}):
            self._report.note("propertyNames", schema["propertyNames"])
        if patterns:
            if properties or rest is False:
                self._report.note("patternProperties", list(patterns))
            if not properties:
                rest = {"allOf": [*patterns.values(), *[rest] * isinstance(rest, dict)]}
        # An engine writes only the properties that are listed.
        for name in required:
            if name not in properties and rest is False:
                self._report.note("required", name)
            properties.setdefault(name, rest or True)
        rewritten = {name: self._rewrite(inner) for name, inner in properties.items()}
        if any(rewritten[name] is False for name in required):
            return []
        kept = {name: inner for name, inner in rewritten.items() if inner is not False}
        if len(kept) < len(rewritten) and (rest is not None or not kept):
            rest = False
        if properties:
            schema["properties"] = kept
        if rest is not None:
            schema["additionalProperties"] = rest if isinstance(rest, bool) else self._rewrite(rest)
        most = len(kept) if rest is False or (kept and rest is None) else float("inf")
        if schema.get("minProperties", 0) > len(set(required)):
            self._report.note("minProperties", schema["minProperties"])
        if schema.get("maxProperties", most) < most:
            self._report.note("maxProperties", schema["maxProperties"])
        self._pass_over(schema, "unevaluatedProperties")
        return None

    def _array(self, schema: Json) -> list[Schema] | None:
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
        if lengths and most > len(first):
            # Items are copied for each length, so tuples within tuples would multiply.
            size = len(orjson.dumps([first, rest]))
            self._cases.budget -= len(lengths) * (most - len(first)) * (1 + size // 100)
            if self._cases.budget < 0 or most > MOST_REPEATS:
                lengths = range(len(first), len(first) + 1)
                if least > len(first):
                    self._report.lost.append(f"minItems: {least}")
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


def _any_of(branches: list[Schema], remarks: Json) -> Schema:
    kept = [branch for branch in branches if branch is not False]
    return bool(kept) and remarks | {"anyOf": kept}


def _unwrapped(schema: Json) -> Json:
    """Pydantic 1 wraps a reference in an `allOf`, to describe it."""
    match schema:
        case {"allOf": [dict() as only], **rest} if not rules_in(rest):
            return _unwrapped(only | rest)
    return schema
