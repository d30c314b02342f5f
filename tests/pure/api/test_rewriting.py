"""Schemas keep their meaning when they are rewritten, or else the request is told."""

import itertools
import json
import random

import pytest
from jsonschema import Draft202012Validator

from serve_app.api.generation.strict import StrictSchemas
from serve_app.api.parsing.fields import Fields
from serve_app.api.parsing.formats import read_format
from serve_app.api.parsing.tools import read_tools
from serve_app.api.schemas.document import Document
from serve_app.api.schemas.fitting import Fitter
from serve_app.errors import BadRequest
from tests.support.schemas import PYDANTIC, ZOD, Dog, random_schema

SCALARS = [None, True, False, -2, 0, 1, 2, 3, 7, 1.5, 2.5, "", "a", "b", "ab", "abc"]
FEW = [None, True, 1, 3, "a", [], {}]
VALUES = [
    *SCALARS,
    *(list(items) for n in range(3) for items in itertools.product(FEW, repeat=n)),
    *({}, *({name: value} for name in "ab" for value in SCALARS)),
    *({"a": a, "b": b} for a in FEW for b in FEW),
]
FLAG = {"type": "boolean"}


def formatted(schema, strict=False):
    form = {"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}}
    fields = Fields({"response_format": form})
    return read_format(fields), fields.ignored


def test_a_rewritten_schema_accepts_nothing_new_and_is_refused_only_if_nothing_meets_it():
    rng, exact = random.Random(0), 0
    for _ in range(300):
        schema = random_schema(rng)
        fitted, given = Fitter().fit(schema), Draft202012Validator(schema)
        text = json.dumps(fitted.schema)
        assert not any(f'"{name}"' in text for name in ("oneOf", "allOf", "not", "if"))
        if fitted.report.lost:
            assert not any(map(given.is_valid, VALUES)), schema
        elif not fitted.report.unenforced:
            exact += 1
            accepted = filter(Draft202012Validator(fitted.schema).is_valid, VALUES)
            assert all(map(given.is_valid, accepted)), schema
    assert exact > 200


@pytest.mark.parametrize("name", [*PYDANTIC, *ZOD])
def test_what_libraries_write_is_served_as_strict(name):
    assert formatted((PYDANTIC | ZOD)[name], strict=True)[0]


def test_an_ordinary_tool_keeps_its_text():
    schema = {"$schema": "http://json-schema.org/draft-07/schema#"} | Dog.model_json_schema()
    schema["properties"] |= {"any": {"title": "Any", "default": None}, "n": {"type": "number"}}
    assert json.dumps(Fitter().fit(schema, shown=True).schema) == json.dumps(schema)


def test_a_tools_parameters_stay_at_the_top():
    schema = {"properties": {"a": FLAG, "b": FLAG}, "oneOf": [{"required": [n]} for n in "ab"]}
    fields = Fields({"tools": [{"function": {"name": "f", "parameters": schema}}]})
    shown = read_tools(fields, 8).offered[0]["function"]["parameters"]
    assert (shown["properties"], fields.ignored) == (schema["properties"], {"schema.oneOf"})
    assert "oneOf" in shown["description"]


@pytest.mark.parametrize(
    ("schema", "name"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "contains": FLAG}, "contains"),
        ({"type": "object", "minProperties": 1}, "minProperties"),
        ({"type": "object", "propertyNames": {"maxLength": 2}}, "propertyNames"),
        ({"type": "string", "not": {"pattern": "a"}}, "not"),
        ({"oneOf": [{"type": "string", "pattern": p} for p in "ab"]}, "oneOf"),
        ({"type": "object", "required": True}, "required"),
    ],
)
def test_a_rule_that_is_not_enforced_is_named_or_else_refused(schema, name):
    assert formatted(schema)[1] == {f"schema.{name}"}
    with pytest.raises(BadRequest, match=f"can't enforce '{name}: .*turn 'strict' off"):
        formatted(schema, strict=True)


def test_cases_that_multiply_are_given_up():
    choices = [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(60)]
    fitted, ignored = formatted({"type": "object", "allOf": choices})
    assert (fitted["type"], ignored) == ("object", {"schema.allOf"})
    nested = FLAG
    for _ in range(40):
        nested = {"prefixItems": [FLAG], "items": nested}
    assert len(json.dumps(formatted(nested)[0])) < 5_000_000


def test_a_combination_may_contain_itself():
    node = {"properties": {"next": {"$ref": "#/$defs/Node", "required": ["ok"]}, "ok": FLAG}}
    fitted, ignored = formatted({"$ref": "#/$defs/Node", "$defs": {"Node": node}})
    valid = Draft202012Validator(fitted).is_valid
    assert not ignored
    assert valid({"next": {"ok": True, "next": {"ok": True, "next": {"ok": False}}}})
    assert not valid({"next": {"ok": True, "next": {"ok": True, "next": {}}}})


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#"},
        {"$ref": "https://schemas.test/a"},
        {"anyOf": []},
        {"not": {}},
        {"type": "int"},
    ],
)
def test_a_format_with_no_meaning_is_refused(schema):
    with pytest.raises(BadRequest, match="can't enforce"):
        formatted(schema)


@pytest.mark.parametrize(
    ("schema", "good", "bad", "problem"),
    [
        ({"items": {"minimum": 0}}, "[0]", "[1, -1]", r"at \$\[1\], -1 is less"),
        ({"multipleOf": 0.01}, "0.07", "0.075", "not a multiple"),
        ({"pattern": r"^(?!a)\p{L}$"}, '"é"', '"a"', "does not match"),
        ({"pattern": "^(a|aa)+$"}, '"aa"', f'"{"a" * 99}b"', "takes too long"),
        ({}, "{}", '{"a":', "not whole JSON"),
    ],
)
def test_a_strict_reply_is_checked(schema, good, bad, problem):
    strict = StrictSchemas(Document(schema), {"f": Document(schema)})

    def call(name, text):
        return {"content": None, "tool_calls": [{"function": {"name": name, "arguments": text}}]}

    for message in ({"content": good}, call("f", good), call("lax", bad)):
        strict.check(message)
    for message in ({"content": bad}, call("f", bad)):
        with pytest.raises(BadRequest, match=problem):
            strict.check(message)
