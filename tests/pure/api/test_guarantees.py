"""A strict schema is enforced or refused. What is enforced still allows the ordinary values."""

import itertools
import json
import random
import re
from decimal import Decimal

import pytest

from serve_app.api.generation.chat_request import ChatRequest
from serve_app.api.grammars.reader import read
from serve_app.api.parsing.fields import Fields
from serve_app.api.schemas.document import Document
from serve_app.api.schemas.fitting import Fitter
from serve_app.api.schemas.gbnf import as_grammar
from serve_app.api.schemas.validation import Validator
from serve_app.config.ingress import IngressConfig
from serve_app.errors import BadRequest
from tests.support.api_clients import user
from tests.support.grammars import matcher
from tests.support.schemas import random_range

# As zod writes it up to version 4.1.
EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+"
    r"[A-Za-z]{2,}$"
)
# A `Decimal` of ten digits, as pydantic 2.12 writes it.
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,8}|(?=[\d.]{1,11}0*$)\d{0,8}\.\d{0,2}0*$)"
PRICE = {"type": "number", "exclusiveMinimum": 0}


def text(pattern, **rules):
    return {"type": "string", "pattern": pattern} | rules


def request_with(rule, place, strict):
    schema = {"type": "object", "properties": {"x": rule}, "required": ["x"]}
    body = {"response_format": {"type": "json_schema", "schema": schema, "strict": strict}}
    if place != "format":
        function = {"name": "f", "parameters": schema, "strict": strict}
        body = {"tools": [{"function": function}], "tool_choice": place}
    fields = Fields({"messages": user("Hi")} | body)
    return ChatRequest.parse(fields, IngressConfig()), fields.ignored


def asked(rule, place="format", strict=True):
    request, ignored = request_with(rule, place, strict)
    return request.body, ignored


def grammar_of(rule):
    fitted = Fitter().fit(rule, strict=True)
    assert not (fitted.report.unenforced or fitted.report.lost), rule
    return as_grammar(fitted.schema)


def is_valid(rule, written):
    return Validator(5).error(Document(rule), json.loads(written)) is None


def sentences(grammar, rng, count):
    """Most lean to the first or last alternatives and characters, and so to the limits."""
    parsed = read(grammar)
    for lean in [0, -1, None] * count:
        written, stack = "", [~0]
        while stack:
            pick = rng.choice if lean is None or rng.random() < 0.1 else lambda all, n=lean: all[n]
            if (symbol := stack.pop()) < 0:
                stack += reversed(pick(parsed.rules[~symbol]))
            else:
                span = pick([n for n in range(symbol.bit_length()) if symbol >> n & 1])
                written += chr(pick(range(*parsed.spans[span : span + 2])))
        yield written


EXTREME = [
    {"exclusiveMinimum": 0, "exclusiveMaximum": 1},
    {"minimum": 1e40},
    {"minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308},
    {"exclusiveMinimum": 1e-30, "maximum": 2e-30},
    {"minimum": 0.30000000000000004, "maximum": 0.30000000000000004},
    {"exclusiveMinimum": 2**53, "exclusiveMaximum": 2**53 + 100},
    {"exclusiveMinimum": 123456789012345, "exclusiveMaximum": 123456789012346},
    {"multipleOf": 0.07},
    {"type": "integer", "multipleOf": 1.5, "maximum": -1},
]


def test_a_ranges_grammar_writes_only_valid_numbers_and_all_ordinary_ones():
    rng, accepted = random.Random(0), 0
    for rule in [{"type": "number"} | each for each in EXTREME] + [
        random_range(rng) for _ in range(60)
    ]:
        matches = matcher(grammar := grammar_of(rule))
        for written in sentences(grammar, rng, 8):
            assert is_valid(rule, written), (rule, written)
        near = [0, *(value for name, value in rule.items() if name != "type" and abs(value) < 1e9)]
        for limit, offset in itertools.product(near, ["0", "0.001", "0.25", "1", "15", "1200.5"]):
            for number in (Decimal(str(limit)) + sign * Decimal(offset) for sign in (1, -1)):
                written = f"{(number or Decimal(0)).normalize():f}"
                assert matches(written) == is_valid(rule, written), (rule, written)
                accepted += matches(written)
    assert accepted > 400


@pytest.mark.parametrize(
    ("rule", "good", "bad"),
    [
        (PRICE, ["1e-5", "6.02E+23", "12.50", "3"], ["0", "0.0", "0e1", "-1", "01", "1."]),
        ({"minimum": 0, "maximum": 1}, ["1e-5", "1.0", "0.123456789"], ["1e1", "1.01", "-0"]),
        ({"minimum": 1}, ["2e9"], ["2e-9"]),
        ({"multipleOf": 5}, ["-15", "15.0"], ["15.5", "5e-1"]),
    ],
)
def test_a_number_may_be_written_in_the_usual_ways(rule, good, bad):
    assert list(filter(matcher(grammar_of(rule)), good + bad)) == good


@pytest.mark.parametrize("place", ["format", "required"])
@pytest.mark.parametrize(
    "rule",
    [
        PRICE,
        {"type": ["number", "null"], "minimum": -90, "maximum": 90},
        {"type": "array", "items": {"type": "number", "multipleOf": 0.01}},
        {"type": "string", "maxLength": 65_535},
        {"type": "string", "format": "date", "maxLength": 10},
        text(r"^\S+$", maxLength=5000),
        text(EMAIL),
        text(DECIMAL),
        {"type": "string", "format": "date-time", "maxLength": 20},
    ],
)
def test_common_rules_are_enforced_and_leave_room_for_reasoning(rule, place):
    body, ignored = asked(rule, place)
    assert ("json_schema" in body, ignored) == (True, set())


LOOKS = [
    "",
    "",
    "(?!a)",
    "(?=.*1)",
    "(?!.*aa)",
    "(?=.{2,3}$)",
    "(?!^[a-]*$)",
    "(?=a(?!b))",
    r"(?!\s)",
]
PARTS = ["[ab]+", r"\w*", "(a|b1)*", "-?", r"[\s\S]{1,2}", r"(\w*-?){0,4}", "(a|$)"]
VALUES = ["".join(cs) for n in range(5) for cs in itertools.product("ab1-", repeat=n)]
VALUES += ["\n", "a\n", "a\n1", '"', "é1"]


def test_look_aheads_lengths_and_several_patterns_hold_together():
    rng, served = random.Random(0), 0

    def pattern():
        parts = [rng.choice(LOOKS) + rng.choice(PARTS) for _ in range(rng.randint(1, 2))]
        return rng.choice(["^", "^", ""]) + "".join(parts) + rng.choice(["$", "$", ""])

    for _ in range(60):
        patterns = [pattern() for _ in range(rng.choice([1, 1, 2]))]
        least, most = rng.choice([(0, 3), (2, 4), (0, 70), (3, 10**30), (0, 10**30)])
        rule = {"type": "string", "allOf": [{"pattern": each} for each in patterns]}
        rule |= {"minLength": least} | ({"maxLength": most} if most < 100 else {})
        valid = [v for v in VALUES if least <= len(v) <= most]
        valid = [v for v in valid if all(re.search(each, v, re.ASCII) for each in patterns)]
        report = (fitted := Fitter().fit(rule, strict=True)).report
        if report.unenforced:
            assert not valid, rule
            continue
        served, matches = served + 1, matcher(as_grammar(fitted.schema))
        found = {value for value in VALUES if matches(json.dumps(value, ensure_ascii=False))}
        # Only Python's `$` matches before a last line break.
        assert found <= set(valid) and all(v[-1] == "\n" for v in set(valid) - found), rule
    assert served > 45


@pytest.mark.parametrize(
    ("rule", "good", "bad"),
    [
        (text(EMAIL), ["a.b+c@d-e.co.uk"], [".a@b.co", "a..b@c.de"]),
        (text(EMAIL, maxLength=255), ["a" * 250 + "@b.co"], ["a" * 251 + "@b.co"]),
        (text(r"^(\w*,?){0,30}$"), ["ab," * 30], ["a," * 31]),
        (
            {"type": "string", "format": "date-time", "maxLength": 25},
            ["2024-02-03T04:05:06.789Z", "2024-02-03T04:05:06+01:00"],
            ["2024-02-03T04:05:06.789+01:00", "2024-13-03T04:05:06Z"],
        ),
        (text("^a{2,900}$"), ["aa", "a" * 451, "a" * 900], ["a", "a" * 901]),
        ({"minLength": 3, "maxLength": 2003}, ["a\n\\", "é" * 2003], ["ab", "a" * 2004]),
    ],
)
def test_a_string_is_held_to_its_limits_and_no_less(rule, good, bad):
    matches = matcher(grammar_of(rule))
    assert [v for v in good + bad if matches(json.dumps(v, ensure_ascii=False))] == good


@pytest.mark.parametrize(
    "pattern", [r"\ba\b", r"^\b\w+\b$", r"\b(a|b1)\b", r"\ba?1-", r"^a-?1*b\b", r"\ba|1\b$"]
)
def test_a_word_boundary_at_either_end_holds(pattern):
    matches, values = matcher(grammar_of(text(pattern))), [v for v in VALUES if v[-1:] != "\n"]
    found = [value for value in values if matches(json.dumps(value, ensure_ascii=False))]
    assert found == [value for value in values if re.search(pattern, value, re.ASCII)]


def test_only_a_strict_string_is_worth_drovers_own_grammar():
    rule = text(EMAIL, maxLength=255)
    (strict, enforced), (lax, ignored) = asked(rule), asked(rule, strict=False)
    assert ("grammar" in strict, enforced) == (True, set())
    assert ("json_schema" in lax, ignored) == (True, {"schema.pattern"})


def test_a_long_strict_list_is_shortened_and_that_is_named():
    body, ignored = asked({"type": "array", "maxItems": 1000})
    assert (body["json_schema"]["properties"]["x"]["maxItems"], ignored) == (
        500,
        {"schema.maxItems"},
    )


@pytest.mark.parametrize(
    ("rule", "place"),
    [
        (text(r"(?<!a)b"), "format"),
        (text(r"a\b."), "auto"),
        (text(r"(?i)^(?!a)\w$"), "required"),
        (text(r"^(?=a)b"), "format"),
        (text(r"^(?=[ab]*a[ab]{40}$)[ab]*$"), "format"),
        ({"type": "string", "format": "uuid", "maxLength": 20}, "format"),
        ({"type": "integer", "multipleOf": 997}, "format"),
        ({"type": "number", "minimum": 1e200}, "required"),
        ({"type": "number", "minimum": 1e200}, "auto"),
        ({"type": "integer", "multipleOf": 997}, "auto"),
        ({"enum": list(range(3, 9000, 7))}, "auto"),
    ],
)
def test_what_cannot_be_guaranteed_is_refused_if_strict_and_else_named(rule, place):
    assert asked(rule, place, strict=False)[1]
    with pytest.raises(BadRequest, match="turn 'strict' off"):
        asked(rule, place)


@pytest.mark.parametrize(
    ("rule", "held"),
    [
        (text(EMAIL), False),
        (text("^([^,]+,?)*$"), False),
        ({"type": "string", "maxLength": 5000}, False),
        ({"type": "number", "minimum": 0, "maximum": 5, "multipleOf": 0.5}, False),
        (PRICE, True),
        (text(EMAIL, maxLength=255), True),
    ],
)
def test_a_strict_tool_is_held_only_if_the_engine_lacks_one_of_its_rules(rule, held):
    request, ignored = request_with(rule, "auto", strict=True)
    assert ("f" in request.strict.held, "f" in request.strict.tools) == (held, not held)
    assert not ignored


def test_a_client_cannot_reach_drovers_own_rules():
    clash = {"anyOf": [PRICE, {"$ref": "#/$defs/droverDigits-2"}], "$defs": {"droverDigits-2": {}}}
    assert "grammar" in asked(clash)[0]
    assert "grammar" not in asked({"type": "string", "$states": "@0 ::= @0"})[0]
