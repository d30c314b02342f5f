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
    return read_format(fields).fitted.schema, fields.ignored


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


@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: {"type": "object", "required": ["a", "b"], "additionalProperties": inner},
        lambda inner: {"propertyNames": {"enum": list("abcdefgh")}, "additionalProperties": inner},
        lambda inner: {"prefixItems": [inner], "items": FLAG},
    ],
)
def test_a_part_that_is_used_many_times_is_written_once(wrap):
    schema = FLAG
    for _ in range(40):
        schema = wrap(schema)
    assert len(json.dumps(formatted(schema)[0])) < 100 * len(json.dumps(schema))


def test_a_tagged_union_keeps_its_references_and_always_has_its_tag():
    union = {"oneOf": [{"$ref": f"#/$defs/N{n}"} for n in range(60)]}
    nodes = {
        f"N{n}": {"type": "object", "properties": {"op": {"const": n}, "next": union}}
        for n in range(60)
    }
    schema = {"properties": {"tree": union}, "$defs": nodes}
    fitted = Fitter().fit(schema, shown=True)
    assert fitted.schema["properties"]["tree"] == {"anyOf": union["oneOf"]}
    assert (fitted.schema["$defs"]["N7"]["required"], fitted.report.unenforced) == (["op"], {})


def closed(name):
    return {"type": "object", "properties": {name: FLAG}, "additionalProperties": False}


@pytest.mark.parametrize(
    ("schema", "meant", "name"),
    [
        ({"oneOf": [{"type": "string", "format": f} for f in ("date", "time")]}, "a", "oneOf"),
        (
            {"oneOf": [{"type": "object", "properties": {n: FLAG}} for n in "ab"]},
            {"a": True},
            "oneOf",
        ),
        ({"allOf": [closed("a"), closed("b")]}, {"a": True, "b": True}, "additionalProperties"),
        (
            {"patternProperties": {"^a": FLAG, "^b": {"type": "null"}}},
            {"a": True},
            "patternProperties",
        ),
        ({"type": "string", "enum": ["x", None]}, None, "enum"),
    ],
)
def test_what_an_author_meant_can_still_be_written(schema, meant, name):
    fitted, ignored = formatted({"properties": {"x": schema}, "required": ["x"]})
    rule = fitted["properties"]["x"]
    assert meant in rule["enum"] if "enum" in rule else Draft202012Validator(rule).is_valid(meant)
    assert ignored == {f"schema.{name}"}


def test_a_tool_keeps_a_parameter_that_strictly_no_value_meets():
    fitted = Fitter().fit({"properties": {"x": {"oneOf": [FLAG, FLAG]}}}, shown=True)
    assert (fitted.schema["properties"]["x"], *fitted.report.unenforced) == (
        {"anyOf": [FLAG] * 2},
        "oneOf",
    )


def test_combinations_within_one_that_is_given_up_are_given_up_too():
    assert "schema.oneOf" in formatted({"oneOf": [{"not": {"const": 1}}] * 9000})[1]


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
