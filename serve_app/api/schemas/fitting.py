"""Rewrites JSON schemas so that an engine does not hang on them, refuse them or ignore them."""

import math
import sys
from typing import Any

from serve_app.api.body import Json
from serve_app.api.schemas.patterns import MOST_REPEATS, spelled_out

_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
# These keywords hold plain data. Any other may hold a schema, since a `$ref` can point anywhere.
_VALUES = ("const", "enum", "default", "examples", "example")
_COUNTS = {"Length": 1999, "Items": MOST_REPEATS}
_LIMITS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_LARGEST_INTEGER = 2**63 - 2
_ROOT = "whole-schema"
# Parsing blocks the event loop, so one request may have only this many characters of patterns.
_PATTERN_BUDGET = 50_000


class Fitter:
    """Rewrites one request's schemas. A rule that it removes is noted in the `description`."""

    def __init__(self) -> None:
        self.lost: list[str] = []
        """The rules that were removed, apart from upper bounds that were only too large."""
        self._budget = _PATTERN_BUDGET
        self._recursive = False

    def fit(self, schema: Json, *, patterns: bool = True) -> Json:
        """Returns a rewritten copy. If `patterns` is false, they are described but not enforced."""
        self._recursive = False
        fitted: Json = self._fit(schema, patterns)
        if self._recursive and isinstance(definitions := fitted.pop("$defs", {}), dict):
            return fitted | {"$defs": definitions | {_ROOT: fitted}}
        return fitted

    def _fit(self, schema: Any, patterns: bool) -> Any:
        if isinstance(schema, list):
            return [self._fit(item, patterns) for item in schema]
        if not isinstance(schema, dict):
            return schema
        fitted: Json = {}
        for name, value in _unwrapped(schema).items():
            if name in _NAMED_SCHEMAS and isinstance(value, dict):
                fitted[name] = {k: self._fit(v, patterns) for k, v in value.items()}
            else:
                fitted[name] = value if name in _VALUES else self._fit(value, patterns)
        if fitted.get("$ref") == "#":
            # The engines can't follow a bare `#`, so `fit` copies the whole schema into `$defs`.
            fitted["$ref"], self._recursive = f"#/$defs/{_ROOT}", True
        empty = [self._lose(fitted, n) for n in ("enum", "anyOf", "oneOf") if fitted.get(n) == []]
        notes = empty + self._counts(fitted) + self._integers(fitted)
        if isinstance(fitted.get("pattern"), str):
            notes.append(self._pattern(fitted, patterns))
        if notes:
            fitted["description"] = (
                f"{fitted.get('description') or ''} ({'; '.join(notes)})".strip()
            )
        return fitted

    def _counts(self, schema: Json) -> list[str]:
        """Removes length and item limits that are impossible or too large. Returns the notes."""
        notes = []
        for what, largest in _COUNTS.items():
            low, high = f"min{what}", f"max{what}"
            given = {name: schema[name] for name in (low, high) if _is_number(schema.get(name))}
            least, most = given.get(low, 0), given.get(high, math.inf)
            if not 0 <= least <= min(most, largest):
                notes.append(self._lose(schema, *given))
            elif high in given and most > largest:
                notes.append(f"{high}: {schema.pop(high)}")
        return notes

    def _integers(self, schema: Json) -> list[str]:
        """Makes an integer's limits whole and inclusive. Returns a note if no integer meets them.

        The engines round a limit towards zero, and crash on an empty range.
        """
        kind = schema.get("type")
        if "integer" not in (kind if isinstance(kind, list) else [kind]):
            return []
        given = {name: schema[name] for name in _LIMITS if type(schema.get(name)) in (int, float)}
        lows, highs = [-_LARGEST_INTEGER], [_LARGEST_INTEGER]
        for name, value in given.items():
            # Older JSON Schema drafts make `minimum` exclusive with a flag beside it.
            strict = name.startswith("ex") or schema.get(f"exclusive{name.title()}") is True
            if name.endswith("inimum"):
                lows.append(math.floor(value) + 1 if strict else math.ceil(value))
            else:
                highs.append(math.ceil(value) - 1 if strict else math.floor(value))
        if max(lows) > min(highs):
            return [self._lose(schema, *given)]
        for name in _LIMITS:
            schema.pop(name, None)
        limits = {"minimum": max(lows), "maximum": min(highs)}
        schema |= {name: n for name, n in limits.items() if abs(n) < _LARGEST_INTEGER}
        return []

    def _pattern(self, schema: Json, wanted: bool) -> str:
        pattern, spelling = schema["pattern"], None
        if wanted:
            self._budget -= len(pattern) + 10
        if wanted and self._budget >= 0:
            lengths = (
                int(schema[name]) if _is_number(schema.get(name)) else usual
                for name, usual in (("minLength", 0), ("maxLength", sys.maxsize))
            )
            spelling = spelled_out(pattern, *lengths)
        if not spelling:
            return self._lose(schema, "pattern")
        schema["pattern"] = spelling
        return f"pattern: {pattern}"

    def _lose(self, schema: Json, *names: str) -> str:
        """Removes the keywords, records them in `lost`, and returns the note about them."""
        self.lost.append(", ".join(f"{name}: {schema.pop(name)}" for name in names))
        return self.lost[-1]


def _unwrapped(schema: Json) -> Json:
    """Merges an `allOf` of one schema into its parent.

    Pydantic 1 wraps references that way, and the engines treat every `allOf` as an object.
    """
    match schema:
        case {"allOf": [dict() as only], **rest} if "properties" not in rest:
            return _unwrapped(only | rest)
    return schema


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)
