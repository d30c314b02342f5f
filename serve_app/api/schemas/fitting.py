"""Rewrites JSON schemas so that an engine does not hang on them, refuse them or ignore them."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import partial

from serve_app.api.body import Json
from serve_app.api.schemas import numbers
from serve_app.api.schemas.budget import Budget
from serve_app.api.schemas.cases import Cases
from serve_app.api.schemas.choices import gather
from serve_app.api.schemas.digits import Range, Unspellable, range_of
from serve_app.api.schemas.document import Document
from serve_app.api.schemas.gbnf import kinds_of, needs_digits
from serve_app.api.schemas.keywords import LIMITS, types_in
from serve_app.api.schemas.patterns import MOST_REPEATS
from serve_app.api.schemas.report import Report
from serve_app.api.schemas.strings import MOST_COUNTED, Strings
from serve_app.api.schemas.structure import Structure
from serve_app.api.schemas.validation import Validator

_COUNTS = {"Length": MOST_COUNTED, "Items": MOST_REPEATS}
_NUMBER_RULES = (*LIMITS, "multipleOf")
_MOST_LISTED = 101
_LARGEST_INTEGER = 2**63 - 2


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
        self._strings = Strings()
        self._digit_rules = 10_000
        self._spellable: dict[Range, bool] = {}
        self._cases = 20_000
        self._validator = Validator(seconds=0.25)

    def fit(
        self, schema: Json, *, shown: bool = False, enforced: bool = True, strict: bool = False
    ) -> Fitted:
        """See `Report` for the options. Raises TooBig."""
        document, report = Document(schema, self._budget), Report(shown, enforced, strict)
        gather(document, self._budget, shown=shown)
        report.unenforced |= document.malformed
        report.unguaranteed |= document.malformed
        report.lost += [document.malformed[n] for n in ("type", "$ref") if n in document.malformed]
        cases = Cases(document, self._validator, self._cases)
        finish = partial(self._finish, report=report)
        fitted = Structure(document, cases, self._budget, report, finish).rewritten()
        self._cases = cases.budget
        # A schema that needed no change keeps its text, and so its place in prompt caches.
        fitted |= {name: schema[name] for name in ("$schema", "$id") if name in schema}
        in_order = dict.fromkeys(name for name in schema if name in fitted) | fitted
        return Fitted(in_order, document, report)

    def _finish(self, schema: Json, report: Report) -> None:
        if schema.get("enum") == []:
            report.lose(schema, "enum")
        _fit_counts(schema, report)
        self._strings.fit(schema, report)
        if schema.keys() & _NUMBER_RULES:
            self._fit_number(schema, report)

    def _fit_number(self, schema: Json, report: Report) -> None:
        kinds = types_in(schema)
        kind = "number" if "number" in kinds else "integer"
        given = [name for name in _NUMBER_RULES if name in schema]
        if not numbers.has_room(schema, kind) or (kind == "integer" and not _fit_range(schema)):
            report.lose(schema, *given)
            return
        wanted = [each for each in kinds_of(schema) if needs_digits(schema, each)]
        if not wanted:
            return
        if report.shown:
            _fit_shown_number(schema, kind, report)
            return
        if "multipleOf" in schema and not self._can_spell(schema, wanted):
            report.drop(schema, "multipleOf")
        if kind == "number" and not self._can_spell(schema, wanted):
            for name in schema.keys() & LIMITS:
                report.drop(schema, name)

    def _can_spell(self, schema: Json, kinds: list[str]) -> bool:
        ranges = [range_of(schema, kind) for kind in kinds]
        for each in [each for each in ranges if each not in self._spellable]:
            try:
                self._spellable[each] = bool(each.spelled(self._counted))
            except Unspellable:
                self._spellable[each] = False
        return all(self._spellable[each] for each in ranges)

    def _counted(self, _: str) -> str:
        self._digit_rules -= 1
        if self._digit_rules < 0:
            raise Unspellable
        return "rule"


def _fit_shown_number(schema: Json, kind: str, report: Report) -> None:
    """The model reads a tool's schema, so a short list is all that can hold its numbers."""
    may_list = report.guaranteed and schema.get("type") == kind
    if may_list and (found := numbers.listed(schema, kind, _MOST_LISTED)):
        schema["enum"] = found
        return
    for name in _NUMBER_RULES if kind == "number" else ["multipleOf"]:
        if name in schema:
            report.leave_to_check(name, schema[name])


def _fit_counts(schema: Json, report: Report) -> None:
    """Removes length and item limits that are impossible, and item limits that are too large."""
    for what, largest in _COUNTS.items():
        low, high = f"min{what}", f"max{what}"
        least, most = schema.get(low, 0), schema.get(high, math.inf)
        if not 0 <= least <= min(most, largest):
            report.lose(schema, *(name for name in (low, high) if name in schema))
    if schema.get("maxItems", 0) > MOST_REPEATS:
        if report.guaranteed:
            schema["maxItems"] = MOST_REPEATS
            report.narrowed.add("maxItems")
        else:
            report.drop(schema, "maxItems")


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
