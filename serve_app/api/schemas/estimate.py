"""A quick upper bound on what a fitted schema costs an engine that makes its own grammar of it.

Most schemas are far below the limits, and so need no closer look.
"""

import math
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import orjson

from serve_app.api.body import Json
from serve_app.api.grammars.bounding import ways_in
from serve_app.api.schemas.gbnf import MOST_IN_ORDER, kinds_of, needs_digits, string_rule
from serve_app.api.schemas.patterns import IN_BLOCKS
from serve_app.api.schemas.references import follow

MOST_WORK = 3_000_000
"""Roughly the microseconds that an engine takes to make and load a request's grammar."""
_PER_RULE, _PER_PAIR, _PER_BYTE, _PER_COPIED_BYTE = 6, 8, 0.2, 0.015
_LONGEST_PATH = 2000
_WAYS = {"value": 30, "string": 8, "integer": 20, "number": 8, "digits": 80, "blocks": 40}
_BLANKS = 3
"""The ways in which white space can begin, or be left out."""
_POINTER = re.compile(rb'"\$ref":"[^"]*"')
_BOUND = re.compile(r"([0-9]+),?\}")


@dataclass(frozen=True, slots=True)
class Estimate:
    ways: float
    """The most that are open at once. It is infinite where only a search can tell."""
    work: float
    recurs: bool = False


def estimate(root: Json, deadline: float, part: Json | None = None) -> Estimate:
    """Of `root`, or of one part of it. Patterns are searched until the thread's `deadline`."""
    walk, own = _Walk(root, deadline), root if part is None else part
    try:
        ways = walk.ways(own, 0)
    except RecursionError:
        return Estimate(math.inf, math.inf)  # An engine's own stack could overflow too.
    work = walk.work + reading_work(own, walk.reached)
    return Estimate(math.inf if walk.recurs and walk.forks else ways, work, walk.recurs)


def reading_work(schema: Json, reached: Iterable[bytes] = ()) -> float:
    """An engine copies the whole schema to follow each reference."""
    text = orjson.dumps(schema)
    return len(text) * (_PER_BYTE + len({*_POINTER.findall(text), *reached}) * _PER_COPIED_BYTE)


class _Walk:
    def __init__(self, root: Json, deadline: float) -> None:
        self._root, self._deadline = root, deadline
        self.work = 0.0
        self.reached: dict[bytes, float | None] = {}
        """Each reference's ways, or None while it is being followed."""
        self.recurs = self.forks = False
        self._tags: dict[int, tuple[str, bytes] | None] = {}

    def ways(self, schema: Any, path: int) -> float:
        """An engine names each rule after the properties on its `path`, which has this length."""
        self.work += _PER_RULE + path * _PER_BYTE if path <= _LONGEST_PATH else math.inf
        if not isinstance(schema, dict):
            return _WAYS["value"]
        if pointer := schema.get("$ref"):
            if (key := f'"$ref":"{pointer}"'.encode()) not in self.reached:
                self.reached[key] = None
                self.reached[key] = self.ways(self._meant(schema), len(pointer))
            self.recurs |= self.reached[key] is None
            return self.reached[key] or _WAYS["value"]
        if "anyOf" in schema:
            return self._union(schema["anyOf"], path)
        if "const" in schema or "enum" in schema:
            return len(schema.get("enum", ())) + _BLANKS
        return sum([self._typed(schema, kind, path) for kind in kinds_of(schema)])

    def _meant(self, schema: Json) -> Any:
        return follow(self._root, schema["$ref"].split("/")[1:]) if "$ref" in schema else schema

    def _union(self, branches: list[Json], path: int) -> float:
        each = [self.ways(branch, path + 2) for branch in branches]
        meant = [self._meant(branch) for branch in branches]
        for branch in meant:
            if id(branch) not in self._tags:
                self._tags[id(branch)] = _tag(branch)
        tags = {self._tags[id(branch)] for branch in meant}
        if None not in tags and len(tags) == len(branches):
            return max(_BLANKS * len(branches), *each)
        nested = [kind for branch in meant for kind in _containers(branch)]
        self.forks |= len(nested) > len(set(nested))
        return sum(each)

    def _typed(self, schema: Json, kind: str, path: int) -> float:
        if kind == "object":
            properties = schema.get("properties", {})
            inner = [self.ways(each, path + len(name)) for name, each in properties.items()]
            inner.append(self.ways(schema.get("additionalProperties"), path))
            optional = len(properties.keys() - set(schema.get("required", ())))
            self.work += optional**2 * _PER_PAIR if optional <= MOST_IN_ORDER else math.inf
            if schema.get("additionalProperties"):
                self.work += sum(map(len, properties)) * _PER_RULE
                optional += len({name[:1] for name in properties}) // _BLANKS + 2
            return max(_BLANKS * (optional + 1), *inner)
        if kind == "array":
            self.work += schema.get("maxItems", 0) * _PER_RULE + schema.get("minItems", 0)
            items = schema.get("prefixItems") or [schema.get("items")]
            return _BLANKS + max([self.ways(each, path + 5) for each in items])
        if kind == "string" and "pattern" in schema:
            self.work += sum(map(int, _BOUND.findall(schema["pattern"]))) * _PER_RULE
            if IN_BLOCKS.fullmatch(schema["pattern"]):
                return _WAYS["blocks"]
            if time.thread_time() > self._deadline:
                return math.inf
            return ways_in(f"root ::= {string_rule(schema)}")
        if kind == "string":
            self.work += schema.get("maxLength", 0) * _PER_RULE + schema.get("minLength", 0)
        return _WAYS.get("digits" if needs_digits(schema, kind) else kind, 2)


def _tag(schema: Json) -> tuple[str, bytes] | None:
    """The name and value that an object always begins with, if it does."""
    if schema.get("type") != "object" or "enum" in schema or "const" in schema:
        return None
    properties, required = schema.get("properties", {}), set(schema.get("required", ()))
    name = next((name for name in properties if name in required), None)
    if name is None or "const" not in properties[name]:
        return None
    return name, orjson.dumps(properties[name]["const"])


def _containers(schema: Json) -> list[str]:
    if "const" in schema or "enum" in schema:
        return []
    kinds = kinds_of(schema)
    return [kind for kind in ("object", "array") if kind in kinds or "value" in kinds]
