"""Writes a fitted schema as a grammar, in the shape that an engine would give it."""

import re
from itertools import groupby
from typing import Any

import orjson

from serve_app.api.body import Json
from serve_app.api.grammars.writer import literal
from serve_app.api.schemas.digits import Range, range_of
from serve_app.api.schemas.keywords import LIMITS, STATES
from serve_app.api.schemas.references import follow

MOST_IN_ORDER = 300
"""Beyond this many, an object's optional properties may come in any order."""
_LONGEST_SHARED = 12
"""A name that is not listed must part from the listed ones within this many characters."""
_COMMON = r"""
ws ::= "" | " " | "\n"{1,2} [ \t]{0,20}
comma ::= "," ws
character ::= [^"\\\x00-\x1f\x7f] | "\\" (["\\bfnrt] | "u" [0-9a-fA-F]{4})
string ::= "\"" character* "\""
integer ::= "-"? ("0" | [1-9] [0-9]{0,15})
number ::= integer ("." [0-9]{1,16})? ([eE] [-+]? [0-9]{1,2})?
boolean ::= "true" | "false"
null ::= "null"
member ::= string ws ":" ws value ws
object ::= "{" ws (member (comma member)*)? "}"
array ::= "[" ws (value ws (comma value ws)*)? "]"
value ::= object | array | string | number | boolean | null
date ::= [0-9]{4} "-" ("0" [1-9] | "1" [0-2]) "-" ("0" [1-9] | [12] [0-9] | "3" [01])
minute ::= ([01] [0-9] | "2" [0-3]) ":" [0-5] [0-9]
time ::= minute ":" [0-5] [0-9] ("." [0-9]{3})? ("Z" | [+-] minute)
date-time ::= date "T" time
uuid ::= [0-9a-fA-F]{8} ("-" [0-9a-fA-F]{4}){3} "-" [0-9a-fA-F]{12}
"""
FORMATS = {"date": (10, 10), "time": (9, 18), "date-time": (20, 29), "uuid": (36, 36)}
"""Those that an engine knows, with the shortest and longest that it writes."""
_QUOTE = r'"\""'
_PLAIN_TEXT = re.compile(r"\[[^\]]*\]|\{[^}]*\}|([^\[{()|*+?]+)")


def as_grammar(schema: Json, *, digits: bool = True) -> str:
    """Without `digits`, numbers have only the rules that an engine knows."""
    return _Writer(schema, digits).text()


class _Writer:
    def __init__(self, root: Json, digits: bool) -> None:
        self._root, self._digits = root, digits
        self._ranges: dict[Range, str] = {}
        self._automata: dict[str, str] = {}
        self._rules: dict[str, str] = {}
        """Names by their text. Equal parts get one name, so that they can be shared."""
        self._pointers: dict[str, str] = {}
        self._waiting: list[str] = []

    def text(self) -> str:
        lines = [f"root ::= {self._value(self._root)}"]
        while self._waiting:
            pointer = self._waiting.pop()
            target = follow(self._root, pointer.split("/")[1:])
            lines.append(f"{self._pointers[pointer]} ::= {self._value(target)}")
        lines += [f"{name} ::= {text}" for text, name in self._rules.items()]
        lines += [rules.replace("@", name) for rules, name in self._automata.items()]
        return "\n".join(lines) + _COMMON

    def _rule(self, text: str) -> str:
        return self._rules.setdefault(text, f"r{len(self._rules)}")

    def _value(self, schema: Any) -> str:
        if not isinstance(schema, dict):
            return "value"
        if pointer := schema.get("$ref"):
            if pointer not in self._pointers:
                self._pointers[pointer] = f"d{len(self._pointers)}"
                self._waiting.append(pointer)
            return self._pointers[pointer]
        if "anyOf" in schema:
            return self._rule(" | ".join([self._value(each) for each in schema["anyOf"]]))
        if "const" in schema or "enum" in schema:
            values = [schema["const"]] if "const" in schema else schema["enum"]
            return self._rule(" | ".join(map(_constant, values)))
        options = [self._typed(schema, kind) for kind in kinds_of(schema)]
        return options[0] if len(options) == 1 else self._rule(" | ".join(options))

    def _typed(self, schema: Json, kind: str) -> str:
        if kind == "object":
            return self._object(schema)
        if kind == "array":
            return self._array(schema)
        if kind == "string" and STATES in schema:
            name = self._automata.setdefault(schema[STATES], f"a{len(self._automata)}-")
            return self._rule(f"{_QUOTE} {name}0 {_QUOTE}")
        if kind == "string":
            return self._rule(string_rule(schema))
        if self._digits and needs_digits(schema, kind):
            return self._number(range_of(schema, kind))
        if kind == "integer" and (limits := {n: schema[n] for n in LIMITS if n in schema}):
            return self._number(range_of(limits, kind))
        return kind

    def _number(self, numbers: Range) -> str:
        if numbers not in self._ranges:
            self._ranges[numbers] = numbers.spelled(lambda text: f" {self._rule(text)} ").strip()
        return self._ranges[numbers]

    def _array(self, schema: Json) -> str:
        if "prefixItems" in schema:
            items = " comma ".join([f"{self._value(each)} ws" for each in schema["prefixItems"]])
            return self._rule(f'"[" ws {items} "]"')
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        if most is not None and most < 1:
            return self._rule('"[" ws "]"')
        item = f"{self._value(schema.get('items'))} ws"
        bounds = f"{max(0, least - 1)},{'' if most is None else int(most) - 1}"
        items = self._rule(f"{item} (comma {item}){{{bounds}}}")
        return self._rule(f'"[" ws {items}{"" if least else "?"} "]"')

    def _object(self, schema: Json) -> str:
        properties, rest = schema.get("properties", {}), schema.get("additionalProperties")
        if "properties" not in schema and rest in (None, True):
            return "object"
        members = {
            name: f'{_constant(name)} ws ":" ws {self._value(inner)} ws'
            for name, inner in properties.items()
        }
        required = set(schema.get("required", ()))
        needed = " comma ".join(text for name, text in members.items() if name in required)
        optional = [self._rule(text) for name, text in members.items() if name not in required]
        repeated = []
        if len(optional) > MOST_IN_ORDER:
            optional, repeated = [], optional
        if rest not in (None, False):
            name = self._other_name(sorted(properties))
            repeated.append(self._rule(f'{name} ws ":" ws {self._value(rest)} ws'))
        # `some` has one or more of the members from here on.
        some = ""
        if repeated:
            member = self._rule(" | ".join(repeated))
            some = self._rule(f"{member} (comma {member})*")
        for member in reversed(optional):
            some = self._rule(f"{member} (comma {some})? | {some}" if some else member)
        more = some and (f"(comma {some})?" if needed else f"{some}?")
        return self._rule(f'"{{" ws {needed} {more} "}}"')

    def _other_name(self, names: list[str], place: int = 0) -> str:
        """A name that is none of these sorted ones, which all have the same start up to `place`."""
        if not names:
            return "string"
        following = {
            letter: list(group)
            for letter, group in groupby(names, lambda name: name[place : place + 1])
        }
        taken = "".join(f"\\U{ord(letter):08x}" for letter in following if letter)
        options = [rf'[^"\\\x00-\x1f\x7f{taken}] character* {_QUOTE}']
        options += [_QUOTE] * ("" not in following)
        for letter, group in following.items():
            if letter and place < _LONGEST_SHARED:
                written = literal(orjson.dumps(letter).decode()[1:-1])
                options.append(f"{written} {self._other_name(group, place + 1)}")
        return f"{_QUOTE * (not place)} {self._rule(' | '.join(options))}"


def kinds_of(schema: Json) -> list[str]:
    """The types that an engine writes for a schema with no union, reference or list of values."""
    if kinds := schema.get("type"):
        kinds = [kinds] if isinstance(kinds, str) else kinds
        return [kind for kind in dict.fromkeys(kinds) if kind != "integer" or "number" not in kinds]
    if "properties" in schema or "additionalProperties" in schema:
        return ["object"]
    if "items" in schema or "prefixItems" in schema:
        return ["array"]
    return ["string" if "pattern" in schema else "value"]


def needs_digits(schema: Json, kind: str) -> bool:
    """Whether it has a rule for this type of number that an engine does not know."""
    if "enum" in schema or "const" in schema:
        return False
    if kind == "integer":
        return bool(schema.get("multipleOf", 1) != 1)
    return kind == "number" and not schema.keys().isdisjoint((*LIMITS, "multipleOf"))


def string_rule(schema: Json) -> str:
    if "pattern" in schema:
        # But for its plain text, a fitted pattern is GBNF already.
        inner = _PLAIN_TEXT.sub(
            lambda found: literal(found[1]) if found[1] else found[0], schema["pattern"][1:-1]
        )
    elif schema.get("format") in FORMATS:
        inner = schema["format"]
    else:
        most = int(schema["maxLength"]) if "maxLength" in schema else ""
        inner = f"character{{{int(schema.get('minLength', 0))},{most}}}"
    return f"{_QUOTE} ({inner}) {_QUOTE}"


def _constant(value: Any) -> str:
    return literal(orjson.dumps(value).decode())
