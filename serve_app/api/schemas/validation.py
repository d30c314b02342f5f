"""Judges values with `jsonschema`, within a limit on time, since the schema is a client's."""

import re
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import regex
from jsonschema import Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry

from serve_app.api.body import Json
from serve_app.api.schemas.document import Document
from serve_app.api.schemas.keywords import Schema, identity
from serve_app.api.schemas.numbers import exact

_LONGEST_PATTERN = 5000
_MOST_UNROLLED = 50_000
_TOKEN = re.compile(r"(?s)\\.|\[\^?\]?(?:\\.|[^\]\\])*+\]?|\{\s*([0-9]+)[0-9,\s]*\}?|.")
_JAVASCRIPT = re.compile(
    r"(?is)\\u\{(?P<code>[0-9a-f]{1,6})\}|(?P<pair>\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})"
    r"|(?P<any>\[\^\](?!\]))|\\."
)

Errors = Iterator[ValidationError]


class Undecided(Exception):
    """A judgement ran out of time, or met a pattern that can't be run."""


class Validator:
    """All of its judgements together get `seconds` of a core. Other threads run meanwhile."""

    def __init__(self, seconds: float) -> None:
        self._left = seconds
        self._deadline = 0.0
        self._patterns: dict[str, Any] = {}
        self.definitions: dict[str, Schema] = {}

    def accepts(self, document: Document, schema: Schema, value: Any) -> bool:
        return self._timed(document, lambda: next(_errors(schema, value), None)) is None

    def error(self, document: Document, value: Any) -> ValidationError | None:
        first = self._timed(document, lambda: next(_errors(document.root, value), None))
        found: ValidationError | None = first and best_match([first])
        return found

    def search(self, pattern: str, text: str) -> bool:
        if pattern not in self._patterns:
            self.time_left()
            self._patterns[pattern] = _compiled(pattern)
        return bool(self._patterns[pattern].search(text, timeout=self.time_left(), concurrent=True))

    def time_left(self) -> float:
        if (left := self._deadline - time.thread_time()) <= 0:
            raise TimeoutError
        return left

    def _timed(self, document: Document, judge: Callable[[], Any]) -> Any:
        self._deadline, self.definitions = time.thread_time() + self._left, document.definitions
        token = _CURRENT.set(self)
        try:
            return judge()
        except (TimeoutError, RecursionError):
            raise Undecided("it takes too long to check") from None
        finally:
            _CURRENT.reset(token)
            self._left = self._deadline - time.thread_time()


# jsonschema makes a new validator for each part of a schema, and passes no state along.
_CURRENT: ContextVar[Validator] = ContextVar("validator")


def _compiled(pattern: str) -> Any:
    if len(pattern) > _LONGEST_PATTERN or _unrolled(pattern) > _MOST_UNROLLED:
        raise Undecided(f"the pattern {pattern[:200]} is too large")
    # With the ASCII flag, Unicode's properties would match only ASCII too.
    flags = 0 if re.search(r"\\[pP]\{|\(\?[a-z]*u", pattern) else regex.ASCII
    try:
        return regex.compile(_JAVASCRIPT.sub(_as_python, pattern), flags, cache_pattern=False)
    except (regex.error, ValueError, KeyError, OverflowError):
        raise Undecided(f"{pattern[:200]} is not a regular expression") from None


def _unrolled(pattern: str) -> int:
    """Compiling copies a repeat's body as often as its lower bound says."""
    sizes, last = [0], 1
    for token in _TOKEN.finditer(pattern):
        if token[0] == "(":
            sizes.append(0)
        elif token[1] or token[0] == "+":
            more = last * (int(token[1][:10]) if token[1] else 1)
            sizes[-1], last = sizes[-1] + more, last + more
        else:
            last = sizes.pop() if token[0] == ")" and len(sizes) > 1 else 1
            sizes[-1] += last
    return sum(sizes)


def _as_python(found: re.Match[str]) -> str:
    if found["pair"]:
        return bytes.fromhex(found[0].replace("\\u", "")).decode("utf-16-be")
    if found["code"]:
        return f"\\U{found['code']:0>8}"
    return r"[\s\S]" if found["any"] else found[0]


def _reference(validator: Any, key: str, value: Any, _: Json) -> Errors:
    yield from validator.descend(value, _CURRENT.get().definitions[key])


def _pattern(_: Any, pattern: str, value: Any, __: Json) -> Errors:
    if isinstance(value, str) and not _CURRENT.get().search(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, rules: Json, value: Any, _: Json) -> Errors:
    for name in value if isinstance(value, dict) else ():
        for pattern, rule in rules.items():
            if _CURRENT.get().search(pattern, name):
                yield from validator.descend(value[name], rule, path=name)


def _additional_properties(validator: Any, rule: Schema, value: Any, schema: Json) -> Errors:
    listed, patterns = schema.get("properties", ()), schema.get("patternProperties", ())
    for name in value if isinstance(value, dict) else ():
        if name not in listed and not any(_CURRENT.get().search(p, name) for p in patterns):
            if rule is False:
                yield ValidationError(f"the property {name!r} is not allowed")
            else:
                yield from validator.descend(value[name], rule, path=name)


def _unevaluated(*_: Any) -> Errors:
    # jsonschema follows references and runs patterns for these by itself, with no limit.
    raise Undecided("it has an 'unevaluated' rule")


def _multiple_of(_: Any, step: float, value: Any, __: Json) -> Errors:
    if type(value) in (int, float) and exact(value) % exact(step):
        yield ValidationError(f"{value} is not a multiple of {step}")


def _unique_items(_: Any, wanted: bool, value: Any, __: Json) -> Errors:
    # jsonschema's own compares every pair.
    if wanted and isinstance(value, list) and len(set(map(identity, value))) < len(value):
        yield ValidationError("the items are not unique")


def _watched(rule: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*arguments: Any) -> Any:
        _CURRENT.get().time_left()
        return rule(*arguments)

    return apply


_RULES: dict[str, Callable[..., Any]] = dict(Draft202012Validator.VALIDATORS) | {
    "$ref": _reference,
    "pattern": _pattern,
    "patternProperties": _pattern_properties,
    "additionalProperties": _additional_properties,
    "unevaluatedProperties": _unevaluated,
    "unevaluatedItems": _unevaluated,
    "multipleOf": _multiple_of,
    "uniqueItems": _unique_items,
}
_Limited = validators.extend(  # type: ignore[no-untyped-call]
    Draft202012Validator, {name: _watched(rule) for name, rule in _RULES.items()}
)
# An empty registry has no way to fetch a schema.
_BASE = _Limited(True, registry=Registry())


def _errors(schema: Schema, value: Any) -> Errors:
    errors: Errors = _BASE.descend(value, schema)
    return errors
