"""However a schema spells thousands of choices, an engine follows only a few at once."""

import itertools
import json
import random
from types import SimpleNamespace

import pytest
from jsonschema import Draft202012Validator

from serve_app.api.generation.chat_request import ChatRequest
from serve_app.api.grammars import bounding
from serve_app.api.grammars.bounding import FEW_WAYS, ways_in
from serve_app.api.parsing.fields import Fields
from serve_app.api.schemas import affording
from serve_app.api.schemas.fitting import Fitter
from serve_app.api.schemas.gbnf import as_grammar
from serve_app.config.ingress import IngressConfig
from serve_app.errors import BadRequest
from tests.support.api_clients import user
from tests.support.grammars import matcher, words
from tests.support.schemas import PYDANTIC, ZOD, random_schema

WORDS = words(1500)
NUMBERS = random.Random(0).sample(range(10**6), 1500)
FLAG = {"type": "boolean"}


def holding(rule, **beside):
    return {"type": "object", "properties": {"x": rule}, "required": ["x"]} | beside


def tagged(tag):
    return {"type": "object", "properties": {"n": FLAG, "kind": {"const": tag}}, "required": ["n"]}


def tool(parameters, name="f", **more):
    return {"function": {"name": name, "parameters": parameters} | more}


def as_format(schema, strict=False):
    return {"response_format": {"type": "json_schema", "schema": schema, "strict": strict}}


def parsed(**body):
    fields = Fields({"messages": user("Hi")} | body)
    return ChatRequest.parse(fields, IngressConfig()), fields.ignored


def grammar_of(body):
    return body.get("grammar") or as_grammar(body["json_schema"])


def accepted(grammar, *values):
    return list(map(matcher(grammar), (json.dumps(each, ensure_ascii=False) for each in values)))


STRINGS = {
    "enum": holding({"enum": WORDS}),
    "enum and null": holding({"enum": [*WORDS, None]}),
    "anyOf": holding({"anyOf": [{"const": word} for word in WORDS]}),
    "oneOf": holding({"type": "string", "oneOf": [{"const": w, "title": w} for w in WORDS]}),
    "small enums": holding({"anyOf": [FLAG, *({"enum": WORDS[n::300]} for n in range(300))]}),
    "references": holding(
        {"oneOf": [{"$ref": f"#/$defs/{word}"} for word in WORDS]},
        **{"$defs": {word: {"const": word} for word in WORDS}},
    ),
    "pattern": holding({"type": "string", "pattern": f"^(?:{'|'.join(WORDS)})$"}),
}
WORD = {"x": WORDS[5]}, {"x": WORDS[5] + "0"}
OTHERS = {
    "numbers": (holding({"enum": NUMBERS}), {"x": NUMBERS[3]}, {"x": 10**6}),
    "optional properties": (
        holding({"properties": dict.fromkeys(WORDS, FLAG)}),
        {"x": {WORDS[1]: True, WORDS[-1]: False}},
        {"x": {"0": True}},
    ),
    "tagged union": (
        holding({"oneOf": list(map(tagged, WORDS))}),
        {"x": {"n": True, "kind": WORDS[9]}},
        {"x": {"n": True, "kind": "0"}},
    ),
    "nested repeats": (holding({"pattern": "^([^,]+,?)*$"}), {"x": "a,b"}, {"x": "a,,b"}),
    "recursion that doubles": (
        holding(
            node := {"$ref": "#/$defs/Node"},
            **{
                "$defs": {
                    "Node": {
                        "anyOf": [
                            FLAG,
                            *(holding(node, properties={"x": node, n: FLAG}) for n in "ab"),
                        ]
                    }
                }
            },
        ),
        {"x": {"x": {"x": True, "a": True}, "b": True}},
        {"x": {"x": True, "a": True, "b": True}},
    ),
}
COSTLY = {name: (schema, *WORD) for name, schema in STRINGS.items()} | OTHERS


@pytest.mark.parametrize("name", COSTLY)
def test_a_costly_format_is_made_cheap(name):
    schema, good, bad = COSTLY[name]
    request, ignored = parsed(**as_format(schema, strict=True))
    assert ("grammar" in request.body, ignored) == (name in OTHERS, set())
    assert ways_in(grammar := grammar_of(request.body)) <= FEW_WAYS
    assert accepted(grammar, good, bad) == [True, False]
    request.strict.check({"content": json.dumps(good)})


@pytest.mark.parametrize("name", ["enum", "numbers", "tagged union"])
def test_a_costly_required_call_is_made_cheap(name):
    schema, *values = COSTLY[name]
    request, _ = parsed(tools=[tool(schema)], tool_choice="required")
    calls = [{"name": "f", "arguments": each} for each in values]
    assert "pattern" not in request.body["tools"][0]["function"]["parameters"]["properties"]["x"]
    assert ways_in(grammar := grammar_of(request.body)) <= FEW_WAYS
    assert accepted(grammar, *calls) == [True, False]


@pytest.mark.parametrize("name", COSTLY)
def test_a_tool_that_the_model_may_choose_is_made_cheap_and_still_shows_its_choices(name):
    schema, good, bad = COSTLY[name]
    request, ignored = parsed(tools=[tool(schema)])
    shown = request.body["tools"][0]["function"]["parameters"]
    assert ways_in(grammar := as_grammar(shown)) <= FEW_WAYS
    assert accepted(grammar, good, bad) == [True, name in OTHERS]
    loosened = {"schema.pattern" if name == "nested repeats" else "schema.complexity"}
    assert ignored == (loosened if name in OTHERS else set())
    assert name in OTHERS or all(word in str(shown) for word in WORDS)


@pytest.mark.parametrize(("begun", "before"), [('{"x": ', ""), ("The JSON:", '{"x": ')])
def test_drovers_own_grammar_goes_on_from_a_final_assistant_message(begun, before):
    messages = [*user("Hi"), {"role": "assistant", "content": begun}]
    request, _ = parsed(**as_format(OTHERS["numbers"][0]), messages=messages)
    assert matcher(request.body["grammar"])(f"{before}{NUMBERS[3]}}}")
    assert request.body["messages"] == messages


# Its recursion and its union are each harmless, which only a search can tell.
TREE = {
    "type": "object",
    "properties": {
        "tree": {"$ref": "#/$defs/Tree"},
        "target": {"anyOf": [holding(FLAG), {"type": "object", "properties": {"y": FLAG}}]},
    },
    "$defs": {"Tree": holding({"type": "array", "items": {"$ref": "#/$defs/Tree"}})},
}


def test_a_recursive_tool_is_not_searched_again_at_every_turn(monkeypatch):
    first, ignored = parsed(tools=[tool(TREE)])
    monkeypatch.delattr(bounding, "ways")
    assert (parsed(tools=[tool(TREE)])[0].body, ignored) == (first.body, set())


def test_a_recursive_tool_is_described_once_the_time_to_search_is_up(monkeypatch):
    monkeypatch.setattr(affording, "time", SimpleNamespace(thread_time=lambda: next(clock)))
    clock = itertools.chain([0], itertools.repeat(3))
    request, ignored = parsed(tools=[tool(TREE)])
    shown = request.body["tools"][0]["function"]["parameters"]["properties"]
    assert (shown["target"], ignored) == (TREE["properties"]["target"], {"schema.complexity"})
    assert "#/$defs/Tree" in shown["tree"]["description"]


def test_thousands_of_tools_need_a_required_call():
    tools = [tool(holding(FLAG), name) for name in WORDS]
    grammar = parsed(tools=tools, tool_choice="required")[0].body["grammar"]
    calls = [{"name": name, "arguments": {"x": True}} for name in (WORDS[4], "0")]
    assert (ways_in(grammar) <= FEW_WAYS, accepted(grammar, *calls)) == (True, [True, False])
    with pytest.raises(BadRequest, match="the limit is 1000"):
        parsed(tools=tools)


def test_choices_keep_their_special_characters_and_may_begin_one_another():
    odd = [
        "",
        "a",
        "ab",
        'a"b',
        "a\\",
        "a\n",
        "é😀",
        "(x|y)*",
        "[^]{2}$.",
        *("z" * n for n in range(130)),
    ]
    grammar = grammar_of(parsed(**as_format({"enum": odd}))[0].body)
    assert all(accepted(grammar, *odd))
    assert not any(accepted(grammar, "b", "x", "é", "z" * 130))


def test_a_value_in_two_branches_of_a_one_of_is_left_out():
    schema = {"oneOf": [{"const": word} for word in [*WORDS[:200], WORDS[0]]]}
    assert accepted(grammar_of(parsed(**as_format(schema))[0].body), *WORDS[:2]) == [False, True]


def test_a_large_set_of_ordinary_tools_is_left_as_it_is():
    text = {"type": "string", "description": "What to look for. " * 20}
    rules = {"enum": WORDS[:600]}, {"anyOf": [text, {"type": "null"}]}, {"items": holding(text)}
    schema = holding(text, properties={"x": text} | {f"p{n}": rules[n % 3] for n in range(12)})
    request, ignored = parsed(tools=[tool(schema, name) for name in WORDS[:40]])
    assert [each["function"]["parameters"] for each in request.body["tools"]] == [schema] * 40
    assert not ignored


@pytest.mark.parametrize("name", PYDANTIC | ZOD)
def test_the_engine_makes_its_own_grammar_of_what_libraries_write(name):
    assert "json_schema" in parsed(**as_format((PYDANTIC | ZOD)[name]))[0].body


TOO_MUCH = {
    "4 MiB": holding({"description": "x" * 2**22}),
    "100,000 parts": holding(
        {"anyOf": [{"prefixItems": [True], "items": True, "minItems": 490}] * 200}
    ),
    "1,200 ways": holding({"enum": [chr(0x4E00 + n) * 2 for n in range(1300)]}),
}


@pytest.mark.parametrize("limit", TOO_MUCH)
@pytest.mark.parametrize("param", ["response_format", "tools"])
def test_a_schema_above_a_limit_is_refused(limit, param):
    forced = {"tools": [tool(TOO_MUCH[limit])], "tool_choice": "required"}
    with pytest.raises(BadRequest, match=limit) as caught:
        parsed(**forced if param == "tools" else as_format(TOO_MUCH[limit]))
    assert (caught.value.code, caught.value.param) == ("too_complex", param)


@pytest.mark.parametrize(("low", "high"), [(0, 0), (-120, 7), (-31, -9), (17, 1203), (100, 999)])
def test_a_grammar_keeps_an_integer_in_its_range(low, high):
    matches = matcher(as_grammar({"type": "integer", "minimum": low, "maximum": high}))
    assert [n for n in range(-200, 1300) if matches(str(n))] == list(range(low, high + 1))
    assert not matches("-0") and not matches("017")


def test_an_additional_property_is_none_of_the_listed_ones():
    grammar = as_grammar({"properties": {"ab": FLAG}, "additionalProperties": {"type": "null"}})
    values = [{"ab": True, "a": None, "abc": None}, {"b": None}, {"ab": None}, {"b": True}]
    assert accepted(grammar, *values) == [True, True, False, False]


def test_a_random_schemas_grammar_accepts_only_what_the_fitted_schema_does():
    scalars = [None, True, 0, 2, 3, 2.5, "", "a", "abc"]
    values = [*scalars, [], {}, *([a, b] for a in scalars[:4] for b in scalars)]
    values += [{"a": a} for a in scalars] + [{"a": a, "b": b} for a in scalars[:4] for b in scalars]
    rng, matched = random.Random(0), 0
    for _ in range(160):
        fitted = Fitter().fit(random_schema(rng))
        if fitted.report.unenforced:
            continue
        schema = fitted.schema
        for value, matches in zip(values, accepted(as_grammar(schema), *values), strict=True):
            assert not matches or Draft202012Validator(schema).is_valid(value), (schema, value)
            matched += matches
    assert matched > 150
