"""Keeps fitted schemas from holding an engine up, by another grammar or by fewer rules."""

import time

import orjson

from serve_app.api.body import Json
from serve_app.api.grammars.bounding import bounded, ways_in
from serve_app.api.grammars.matcher import MOST_WAYS
from serve_app.api.grammars.reader import read
from serve_app.api.grammars.rules import TooCostly
from serve_app.api.grammars.writer import write
from serve_app.api.schemas.containers import ANYTHING
from serve_app.api.schemas.estimate import MOST_WORK, estimate, reading_work
from serve_app.api.schemas.gbnf import as_grammar
from serve_app.api.schemas.keywords import add_remark, remarks_in
from serve_app.api.schemas.ranges import with_ranges
from serve_app.api.schemas.report import Report

_SEARCH_SECONDS = 2.0


class Affording:
    """One request's schemas share the engine's work, and the time to search them."""

    def __init__(self) -> None:
        self._work: float = MOST_WORK
        self._deadline = time.thread_time() + _SEARCH_SECONDS

    def constraint(self, schema: Json) -> Json:
        """The engine's field that holds a whole reply to the schema. Raises TooCostly."""
        if (ranged := with_ranges(schema)) and ranged is not schema:
            self._work -= reading_work(ranged)
        if ranged and self._takes(schema, digits=True):
            return {"json_schema": ranged}
        text = as_grammar(schema)
        cheap = bounded(text)
        # An engine refuses some nested repeats, and takes them unrolled.
        return {"grammar": write(read(text)) if cheap == text else cheap}

    def tool(self, schema: Json, report: Report) -> Json:
        """The engine makes the grammar of calls itself, so costly parameters are only described."""
        if self._takes(schema):
            return schema
        properties, recursive = dict(schema.get("properties", {})), []
        for name, rule in properties.items():
            found = estimate(schema, self._deadline, rule)
            if found.ways > MOST_WAYS or found.work > self._work / 2:
                # Libraries write recursions that are costly, and OpenAI's strict mode takes them.
                note = report.leave_to_check if found.recurs else report.note
                note("complexity", f"the parameter {name}, unless a call is required")
                properties[name] = _described(rule)
            elif found.recurs:
                recursive.append(name)
            if time.thread_time() > self._deadline + _SEARCH_SECONDS:
                break
        if properties and self._takes(simpler := schema | {"properties": properties}):
            return simpler
        # Beside another parameter's union, a recursion needs a search, for which time may be up.
        for name in recursive:
            report.leave_to_check("complexity", name)
            properties[name] = _described(properties[name])
        if recursive and self._takes(simpler := schema | {"properties": properties}):
            return simpler
        raise TooCostly("has too many alternatives or optional properties")

    def _takes(self, schema: Json, *, digits: bool = False) -> bool:
        found = estimate(schema, self._deadline)
        if found.work > self._work:
            return False
        if found.ways > MOST_WAYS and (
            time.thread_time() > self._deadline
            or ways_in(as_grammar(schema, digits=digits)) > MOST_WAYS
        ):
            return False
        self._work -= found.work
        return True


def _described(rule: Json) -> Json:
    kept = remarks_in(rule) | ({"type": rule["type"]} if "type" in rule else {})
    rules = {name: value for name, value in rule.items() if name not in kept}
    add_remark(kept, f"schema: {orjson.dumps(rules).decode()}")
    # Older engines take a schema with no type for an object.
    return ANYTHING | kept
