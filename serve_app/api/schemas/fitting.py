"""Rewrites JSON schemas so that an engine does not hang on them, refuse them or ignore them."""

import math
import sys
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, partial

from serve_app.api.body import Json
from serve_app.api.schemas import numbers
from serve_app.api.schemas.budget import Budget
from serve_app.api.schemas.cases import Cases
from serve_app.api.schemas.choices import gather
from serve_app.api.schemas.document import Document
from serve_app.api.schemas.gbnf import FORMATS
from serve_app.api.schemas.keywords import LIMITS, types_in
from serve_app.api.schemas.patterns import MOST_REPEATS, is_exact, spelled_out
from serve_app.api.schemas.report import Report
from serve_app.api.schemas.structure import Structure
from serve_app.api.schemas.validation import Validator

_COUNTS = {"Length": 1999, "Items": MOST_REPEATS}
_NUMBER_RULES = (*LIMITS, "multipleOf")
_LARGEST_INTEGER = 2**63 - 2
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HOST = r"[A-Za-z0-9]+((-+|\.)[A-Za-z0-9]+)*"
_FORMAT_PATTERNS = {
    "email": rf"^[\w+-]+(\.[\w+-]+)*@{_HOST}\.[A-Za-z]{{2,}}$",
    "hostname": f"^{_HOST}$",
    "ipv4": rf"^{_BYTE}(\.{_BYTE}){{3}}$",
}


@dataclass(frozen=True, slots=True)
class Fitted:
    schema: Json
    """For the engine."""
    document: Document
    """What the client meant."""
    report: Report


class Fitter:
    """Rewrites one request's schemas. That takes the ingress's time, so they share budgets."""

    def __init__(self) -> None:
        self._budget = Budget()
        self._pattern_characters = 50_000
        self._listed_numbers = 10_000
        self._cases = 20_000
        self._validator = Validator(seconds=0.25)

    def fit(
        self, schema: Json, *, shown: bool = False, enforced: bool = True, patterns: bool = True
    ) -> Fitted:
        """If `patterns` is false, they are described but not enforced. Raises TooBig."""
        document, report = Document(schema, self._budget), Report(shown, enforced)
        gather(document, self._budget, shown=shown)
        report.unenforced |= document.malformed
        report.lost += [document.malformed[n] for n in ("type", "$ref") if n in document.malformed]
        cases = Cases(document, self._validator, self._cases)
        finish = partial(self._finish, report=report, patterns=patterns)
        fitted = Structure(document, cases, self._budget, report, finish).rewritten()
        self._cases = cases.budget
        # A schema that needed no change keeps its text, and so its place in prompt caches.
        fitted |= {name: schema[name] for name in ("$schema", "$id") if name in schema}
        in_order = dict.fromkeys(name for name in schema if name in fitted) | fitted
        return Fitted(in_order, document, report)

    def _finish(self, schema: Json, report: Report, patterns: bool) -> None:
        if schema.get("enum") == []:
            report.lose(schema, "enum")
        _fit_counts(schema, report)
        self._fit_string(schema, report, patterns)
        if schema.keys() & _NUMBER_RULES:
            self._fit_number(schema, report)

    def _fit_string(self, schema: Json, report: Report, wanted: bool) -> None:
        """An engine follows one rule only: a pattern, or else a format, or else the lengths."""
        lengths = int(schema.get("minLength", 0)), int(schema.get("maxLength", sys.maxsize))
        form, pattern = schema.get("format"), schema.get("pattern")
        if pattern is None:
            if form in FORMATS:
                for name in schema.keys() & {"minLength", "maxLength"}:
                    report.note(name, schema[name])
            elif form in _FORMAT_PATTERNS and not report.shown and lengths == (0, sys.maxsize):
                schema["pattern"] = _format_pattern(form)
            return
        self._pattern_characters -= len(pattern) + 10 if wanted else 0
        if not wanted:
            report.drop(schema, "pattern")
        elif self._pattern_characters < 0 or not (spelling := spelled_out(pattern, *lengths)):
            report.lose(schema, "pattern")
        else:
            if not is_exact(pattern, *lengths):
                report.note("pattern", pattern)
            report.describe(schema, "pattern", pattern)
            schema["pattern"] = spelling

    def _fit_number(self, schema: Json, report: Report) -> None:
        kinds = types_in(schema)
        kind = "number" if "number" in kinds else "integer"
        given = [name for name in _NUMBER_RULES if name in schema]
        if not numbers.has_room(schema, kind) or (kind == "integer" and not _fit_range(schema)):
            report.lose(schema, *given)
            return
        if kind == "integer":
            given = ["multipleOf"] if schema.get("multipleOf", 1) != 1 else []
        # The model would have to read such a list in a tool's schema.
        may_list = given and not report.shown and self._listed_numbers > 0
        if may_list and (found := numbers.listed(schema, kind)):
            self._listed_numbers -= len(found)
            if "multipleOf" not in schema:
                report.note("precision", len(found))
            others = sorted(kinds - {"number", "integer"})
            rest = {name: schema.pop(name) for name in list(schema)} | {"type": others}
            schema |= {"anyOf": [{"enum": found}, rest]} if others else {"enum": found}
        else:
            for name in given:
                report.note(name, schema[name])


@cache
def _format_pattern(form: str) -> str | None:
    return spelled_out(_FORMAT_PATTERNS[form])


def _fit_counts(schema: Json, report: Report) -> None:
    """Removes length and item limits that are impossible or too large."""
    for what, largest in _COUNTS.items():
        low, high = f"min{what}", f"max{what}"
        least, most = schema.get(low, 0), schema.get(high, math.inf)
        if not 0 <= least <= min(most, largest):
            report.lose(schema, *(name for name in (low, high) if name in schema))
        elif high in schema and most > largest:
            report.drop(schema, high)


def _fit_range(schema: Json) -> bool:
    """Makes an integer's limits whole and inclusive, or returns False if none is left.

    The engines round a limit towards zero, and crash on an empty range.
    """
    low, high = numbers.multiples(schema, Fraction(1))
    if max(low, -_LARGEST_INTEGER) > min(high, _LARGEST_INTEGER):
        return False
    for name in LIMITS:
        schema.pop(name, None)
    limits = {"minimum": low, "maximum": high}
    schema |= {name: n for name, n in limits.items() if abs(n) < _LARGEST_INTEGER}
    return True
