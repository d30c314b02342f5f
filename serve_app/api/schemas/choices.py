"""Long lists of values. An engine follows each value apart, so they must share their prefixes."""

import re
from collections import Counter
from itertools import groupby
from typing import Any

import orjson

from serve_app.api.body import Json
from serve_app.api.grammars.bounding import FEW_WAYS
from serve_app.api.schemas.budget import Budget
from serve_app.api.schemas.document import Document
from serve_app.api.schemas.keywords import (
    Schema,
    add_remark,
    identity,
    parts_of,
    remarks_in,
    rules_in,
    type_of,
    types_in,
    values_in,
)
from serve_app.api.schemas.report import Report

# The model reads a tool's schema, which is longer with a pattern than with a list.
_MOST_IN_A_TOOL = 1000
_DEEPEST_BRANCH = 60
_DEEPEST_UNION = 20
_SPECIAL = r'\\"^$.\[\]()|{}*+?'
_WORD = rf"(?:[^{_SPECIAL}]|\\[^0-9A-Za-z]|\")*+"
_WORDS = re.compile(rf"\^\((?:\?:)?+((?:{_WORD}\|)++{_WORD})\)\$")
_NEXT_WORD = re.compile(rf"({_WORD})\|")


def gather(document: Document, budget: Budget, *, shown: bool) -> None:
    """Turns the other ways to spell a long list of values into `enum`, in place."""
    lists, most = _Lists(document, budget), _most_apart(shown)
    used: set[str] = set()
    waiting, changed = [document.root], False
    while waiting:
        if isinstance(schema := waiting.pop(), bool):
            continue
        if "pattern" in schema:
            _list_words(schema)
        for name in ("anyOf", "oneOf"):
            changed |= name in schema and lists.merge(schema, name, most, shown=shown)
        if (pointer := schema.get("$ref")) and pointer not in used:
            used.add(pointer)
            waiting.append(document.definitions[pointer])
        waiting += parts_of(schema)
    if changed:
        document.definitions = {p: each for p, each in document.definitions.items() if p in used}


def with_shared_prefixes(schema: Json, report: Report) -> Json:
    """A schema with an `enum`, whose strings become a pattern if they are many."""
    values = values_in(schema) or []
    words = {value for value in values if isinstance(value, str)}
    if not report.enforced or len(words) <= _most_apart(report.shown):
        return schema
    written = sorted(orjson.dumps(word).decode()[1:-1] for word in words)
    strings = {"type": "string", "pattern": f"^{_tree(written, _DEEPEST_BRANCH)}$"}
    others, remarks = [value for value in values if not isinstance(value, str)], remarks_in(schema)
    if report.shown:
        report.describe(remarks, "enum", values)
    return remarks | ({"anyOf": [strings, {"enum": others}]} if others else strings)


def _most_apart(shown: bool) -> int:
    return _MOST_IN_A_TOOL if shown else FEW_WAYS


def _tree(words: list[str], depth: int) -> str:
    """A pattern for sorted words. It has no `?`, which an engine refuses after a large group."""
    if len(words) == 1:
        return _escaped(words[0])
    pairs = enumerate(zip(words[0], words[-1], strict=False))
    shared = next((place for place, (a, b) in pairs if a != b), len(words[0]))
    prefix, rests = _escaped(words[0][:shared]), [word[shared:] for word in words]
    if not depth:
        return f"{prefix}({'|'.join(map(_escaped, rests))})"
    groups = groupby(rests, lambda rest: rest[:1])
    return f"{prefix}({'|'.join([_tree(list(group), depth - 1) for _, group in groups])})"


def _escaped(text: str) -> str:
    return re.sub(f"[{_SPECIAL}]", lambda found: f"[\\x{ord(found[0]):02x}]", text)


def _list_words(schema: Json) -> None:
    """A pattern like `^(red|green|blue)$`."""
    pattern, kinds = schema["pattern"], types_in(schema)
    if pattern.count("|") < FEW_WAYS or kinds - {"null"} != {"string"} or values_in(schema):
        return
    if found := _WORDS.fullmatch(pattern):
        words = [re.sub(r"(?s)\\(.)", r"\1", each) for each in _NEXT_WORD.findall(f"{found[1]}|")]
        del schema["pattern"]
        schema["enum"] = words + [None] * ("null" in kinds)


class _Lists:
    def __init__(self, document: Document, budget: Budget) -> None:
        self._definitions, self._budget = document.definitions, budget
        self._known: dict[int, tuple[Json, list[Any] | None]] = {}

    def merge(self, schema: Json, name: str, most: int, *, shown: bool) -> bool:
        """Puts one `enum` in place of the union's branches that only list values."""
        pairs = [(branch, self._values(branch, _DEEPEST_UNION)) for branch in schema[name]]
        listed = [(branch, values) for branch, values in pairs if values is not None]
        sizes = [len(values) for _, values in listed]
        # One long list is better left where it is, since many unions may refer to it.
        if sum(sizes) <= most or sum(sizes) - max(sizes) < FEW_WAYS // 2:
            return False
        others = [branch for branch, values in pairs if values is None]
        merged: Json = {"enum": self._joined([values for _, values in listed], name)}
        if others and name == "oneOf" and len(merged["enum"]) < sum(sizes):
            return False  # A value that was listed twice must not pass as another branch's.
        if others or values_in(schema) is not None:
            schema[name] = [merged, *others]
        else:
            del schema[name]
            schema |= merged
        if shown and (notes := [note for pair in listed if (note := self._note(*pair))]):
            add_remark(schema, "; ".join(notes))
        return True

    def _note(self, branch: Json, values: list[Any]) -> str:
        target = self._definitions.get(branch.get("$ref", ""))
        remarks = (target if isinstance(target, dict) else {}) | branch
        text = remarks.get("description") or remarks.get("title")
        note = f"{orjson.dumps(values).decode()[1:-1]}: {text}" if text else ""
        self._budget.spend(len(note) / 100)
        return note

    def _values(self, schema: Schema, depth: int) -> list[Any] | None:
        """All that it accepts, if it only lists them."""
        if isinstance(schema, bool) or not depth:
            return None
        if id(schema) not in self._known:
            self._known[id(schema)] = schema, self._find(schema, depth - 1)
        return self._known[id(schema)][1]

    def _find(self, schema: Json, depth: int) -> list[Any] | None:
        match list(rules_in(schema) - {"type"}):
            case ["enum" | "const"]:
                values = values_in(schema)
            case ["$ref"]:
                values = self._values(self._definitions[schema["$ref"]], depth)
            case ["anyOf" | "oneOf" as name]:
                each = [self._values(branch, depth) for branch in schema[name]]
                lists = [found for found in each if found is not None]
                values = self._joined(lists, name) if len(lists) == len(each) else None
            case _:
                return None
        if values is None or "type" not in schema:
            return values
        kinds = types_in(schema)
        self._budget.spend(len(values) / 16)
        return [value for value in values if type_of(value) in kinds]

    def _joined(self, lists: list[list[Any]], name: str) -> list[Any]:
        self._budget.spend(sum(map(len, lists)) / 4)
        each = [{identity(value): value for value in values} for values in lists]
        counts = Counter(key for values in each for key in values)
        found = {key: value for values in each for key, value in values.items()}
        return [value for key, value in found.items() if name == "anyOf" or counts[key] == 1]
