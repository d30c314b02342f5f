"""Walks a schema, and rewrites its combinations into the forms that an engine enforces.

A part that already has such a form stays as it is, since the model reads a tool's schema.
"""

import re
from collections.abc import Callable

import orjson

from serve_app.api.body import Json
from serve_app.api.schemas.budget import Budget
from serve_app.api.schemas.cases import Cases, TooComplex
from serve_app.api.schemas.choices import with_shared_prefixes
from serve_app.api.schemas.containers import ANYTHING, Containers
from serve_app.api.schemas.document import Document
from serve_app.api.schemas.keywords import (
    COMBINING,
    OF_TYPE,
    RULES,
    TYPE_OF_RULE,
    Schema,
    remarks_in,
    rules_in,
    types_in,
    values_in,
)
from serve_app.api.schemas.negation import UNSOLVED
from serve_app.api.schemas.report import Report
from serve_app.api.schemas.unions import differ_in_value, size_of, tag_of
from serve_app.api.schemas.validation import Undecided

_IMPLY_A_TYPE = ("type", "properties", "items", "prefixItems", "pattern")
_LEAST_ALLOWANCE, _MOST_GROWTH = 2000, 4
_LONGEST_COPY = 100
_POINTER = re.compile(rb'"\$ref":"(#/[^"]+)"')


class Structure:
    def __init__(
        self,
        document: Document,
        cases: Cases,
        budget: Budget,
        report: Report,
        finish: Callable[[Json], None],
    ) -> None:
        """`finish` changes each part in place, for the rules of its strings, numbers and counts."""
        self._document, self._cases, self._report, self._finish = document, cases, report, finish
        self._budget = budget
        self._containers = Containers(document, budget, report, self._rewrite, self._shared)
        self._parts: list[Json] = []
        self._added: dict[str, Schema] = {}
        self._tags: list[tuple[str, str]] = []
        """Definitions in a union, each with the property that tells it from the others."""
        self._inlined = False
        self._allowance = _LEAST_ALLOWANCE + len(orjson.dumps(document.definitions))
        self._open: dict[bytes, str] = {}
        """The combinations being rewritten, with the pointer of any that contains itself."""

    def rewritten(self) -> Json:
        document = self._document
        # Some templates find a tool's parameters only in `properties` at the top.
        root = self._rewrite(document.root, keep_properties=self._report.shown)
        found = {pointer: self._rewrite(each) for pointer, each in document.definitions.items()}
        for pointer, tag in self._tags:
            _require(found[pointer], tag)
        found |= self._added
        if self._inlined:
            found = _reachable(root, found)
        # Patterns nest deeply too, so they are read once the stack has unwound.
        for part in self._parts:
            self._finish(part)
        named = {pointer.rpartition("/")[2]: self._met(each) for pointer, each in found.items()}
        return self._met(root) | ({document.folder: named} if named else {})

    def _met(self, schema: Schema) -> Json:
        if isinstance(schema, dict):
            return schema
        self._report.lost.append("rules that no value meets")
        self._report.note("unsatisfiable", True)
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
        if rules - {"type"} in ({"anyOf"}, {"oneOf"}) and (union := self._union(schema)):
            return union
        key, self._inlined = orjson.dumps(schema), True
        if key in self._open:
            if not self._open[key]:
                self._open[key] = f"#/{self._document.folder}/combined--{len(self._added)}"
                self._added[self._open[key]] = dict(ANYTHING)
            return {"$ref": self._open[key]}
        self._open[key] = ""
        rewritten: Schema | None
        try:
            rewritten = self._combined(schema, keep_properties and "properties" in schema)
            if len(self._open) == 1 and self._report.shown:
                self._check_for_a_tool(schema, rewritten, len(key))
        except (TooComplex, Undecided, RecursionError):
            if len(self._open) > 1:
                raise  # Only the outermost combination can be given up in linear time.
            rewritten = None
        finally:
            pointer = self._open.pop(key)
        if rewritten is None:
            return self._uncombined(schema)
        if pointer:
            self._added[pointer] = rewritten
        return rewritten

    def _union(self, schema: Json) -> Schema:
        """Branches that need no rule from beside them keep their references. False if they do."""
        name = "anyOf" if "anyOf" in schema else "oneOf"
        given, definitions = schema[name], self._document.definitions
        if not given or not all(isinstance(each, dict) for each in given):
            return False
        meant = [definitions[b["$ref"]] if rules_in(b) == {"$ref"} else b for b in given]
        plain = [each for each in meant if isinstance(each, dict) and COMBINING.isdisjoint(each)]
        if len(plain) < len(given) or any(types_in(each) - types_in(schema) for each in plain):
            return False
        if name == "oneOf":
            self._budget.spend(sum(map(size_of, plain)) / 64)
        tag = None
        if name == "oneOf" and not differ_in_value(plain) and not (tag := tag_of(plain)):
            return False
        branches = [self._rewrite(each) for each in given]
        # A tag with a default is optional in the schema, but its readers need it.
        for branch in branches:
            if tag and isinstance(branch, dict) and "$ref" in branch:
                self._tags.append((branch["$ref"], tag))
            elif tag:
                _require(branch, tag)
        return _any_of(branches, remarks_in(schema))

    def _check_for_a_tool(self, schema: Json, rewritten: Schema, size: int) -> None:
        if rewritten is False and schema.keys() & COMBINING != {"not"}:
            raise TooComplex  # Its author hardly meant that the parameter can't be given.
        if len(orjson.dumps(rewritten)) > self._allowance + _MOST_GROWTH * size:
            raise TooComplex  # The model would have to read it all.

    def _shared(self, schema: Schema) -> Schema:
        """For a part that is used many times. Copies within copies would multiply."""
        if len(orjson.dumps(schema)) <= _LONGEST_COPY:
            return schema
        pointer = f"#/{self._document.folder}/shared--{len(self._added)}"
        self._added[pointer] = schema
        return {"$ref": pointer}

    def _combined(self, schema: Json, as_one: bool) -> Schema:
        remarks = remarks_in(schema)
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
            fit = self._containers.fit_object if kind == "object" else self._containers.fit_array
            if (forms := fit(schema)) is not None:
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
        if not self._open and None in schema.get("enum", ()) and "null" not in types_in(schema):
            valid = None  # People write a nullable choice so.
        if valid is None:
            self._report.note("enum", values_in(schema))
        held = ("properties", "additionalProperties", "items", "prefixItems", "pattern")
        kept = {name: value for name, value in (valid or schema).items() if name not in held}
        return with_shared_prefixes(kept, self._report)


def _require(schema: Schema, name: str) -> None:
    if isinstance(schema, dict) and name not in schema.get("required", ()):
        schema["required"] = [name, *schema.get("required", ())]


def _reachable(root: Schema, definitions: dict[str, Schema]) -> dict[str, Schema]:
    used: set[str] = set()
    waiting = [root]
    while waiting:
        found = {each.decode() for each in _POINTER.findall(orjson.dumps(waiting.pop()))}
        waiting += [definitions[pointer] for pointer in found - used if pointer in definitions]
        used |= found
    return {pointer: each for pointer, each in definitions.items() if pointer in used}


def _any_of(branches: list[Schema], remarks: Json) -> Schema:
    kept = [branch for branch in branches if branch is not False]
    return bool(kept) and remarks | {"anyOf": kept}


def _unwrapped(schema: Json) -> Json:
    """Pydantic 1 wraps a reference in an `allOf`, to describe it."""
    match schema:
        case {"allOf": [dict() as only], **rest} if not rules_in(rest):
            return _unwrapped(only | rest)
    return schema
