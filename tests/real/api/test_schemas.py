"""What an engine writes under a rewritten schema meets the schema that the client sent."""

import json
import random

import pytest
from jsonschema.validators import validator_for

from tests.support.api_clients import CHAT, error_of, events_in, user
from tests.support.grammars import words
from tests.support.schemas import PYDANTIC, ZOD, random_range, random_schema

FLAG = {"type": "boolean"}
ITEM = {"properties": {"ok": FLAG}, "required": ["ok"]}


@pytest.fixture(scope="module")
def write(api):
    # The small model would otherwise spend its tokens on white space and endless strings.
    blanks = [a + b * n for a in ("", "\n", "\n\n") for b in " \t" for n in range(21) if a or n]
    tokens = {t for blank in blanks for t in api.post("/tokenize", content=blank).json()["tokens"]}
    bias = dict.fromkeys(map(str, tokens), -100) | {'"': 6, '",': 6, "}": 4, "null": 9, " null": 9}

    def write(schema, strict=False, **settings):
        form = {"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}}
        ask = {"max_tokens": 120, "temperature": 1.5, "logit_bias": bias} | settings
        return api.post(CHAT, messages=user("JSON:"), response_format=form, **ask)

    return write


def written(response):
    assert response.status_code == 200, response.text
    (choice,) = response.json()["choices"]
    assert choice["finish_reason"] == "stop", choice
    return json.loads(choice["message"]["content"])


def test_random_schemas(write):
    rng, checked = random.Random(1), 0
    for seed in range(20):
        response = write(schema := random_schema(rng), seed=seed)
        if "no value meets" not in response.text and "x-drover-ignored" not in response.headers:
            validator_for(schema)(schema).validate(written(response))
            checked += 1
    assert checked >= 14


@pytest.mark.parametrize("name", [name for name in PYDANTIC | ZOD if name != "4: formats"])
def test_what_libraries_write(write, name):
    schema = (PYDANTIC | ZOD)[name]
    validator_for(schema)(schema).validate(written(write(schema, strict=True, seed=1)))


@pytest.mark.parametrize(
    "rule",
    [
        {"properties": {"a": FLAG, "b": FLAG}, "oneOf": [{"required": [n]} for n in "ab"]},
        {"anyOf": [{"not": {}}, FLAG]},
        {"type": "number", "minimum": 0.25, "maximum": 0.5},
        {"type": "string", "enum": ["null", "a"], "not": {"const": "null"}},
    ],
)
def test_rules_that_engines_pass_over(write, rule):
    schema = {"properties": {"x": rule}, "required": ["x"]}
    validator_for(schema)(schema).validate(written(write(schema, temperature=0)))


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize(
    "rule",
    [
        True,
        {"type": "array", "prefixItems": [FLAG, {"enum": ["a"]}], "items": False},
        {"type": "array", "items": {"$ref": "#/$defs/Item", "$defs": {"Item": ITEM}}},
        {"$ref": "#/$defs/a~1b"},
        {"type": "dict", "required": True},
    ],
)
def test_tools_whose_schemas_engines_refuse(api, rule, choice):
    parameters = {"properties": {"x": rule}, "required": ["x"], "$defs": {"a/b": FLAG}}
    tools = [{"function": {"name": "f", "parameters": parameters}}]
    ask = {"model": "tools", "messages": user("Hi"), "max_tokens": 1}
    assert api.whole(CHAT, **ask, tools=tools, tool_choice=choice).choices


def test_random_ranges_hold_in_the_engines_own_grammar(api, write):
    rng = random.Random(2)
    ranges = [each for each in (random_range(rng) for _ in range(12)) if "multipleOf" not in each]
    ranges += [{"type": "number", "minimum": 1e20}, {"type": "integer", "multipleOf": 25}]
    rule = {"type": "array", "prefixItems": ranges, "items": False}
    schema = {"properties": {"x": rule}, "required": ["x"]}
    ask = {"strict": True, "seed": 1, "max_tokens": 400}
    found = written(write(schema, **ask))
    assert len(found["x"]) == len(ranges)
    validator_for(schema)(schema).validate(found)
    assert "json_schema" in json.loads(api.backend.calls[-1].body)


def near(number):
    return {"type": "number", "minimum": number + 0.25, "maximum": number + 0.26}


def having(properties, **more):
    return {"type": "object", "properties": properties, "required": list(properties)} | more


def test_ranges_hold_whatever_their_properties_and_definitions_are_called(write):
    named = {"a": having({"b": near(1)}), "a_b": near(2), "c-d": near(3), "c.d": near(4)}
    properties = {name: {"$ref": f"#/$defs/{name}"} for name in named} | {"价格": near(5)}
    for schema in (having(properties, **{"$defs": named}), having({"$ref": near(6)})):
        validator_for(schema)(schema).validate(written(write(schema, temperature=0)))


def test_a_model_reasons_before_a_required_call_with_a_range(api):
    price = {"type": "number", "exclusiveMinimum": -7.25, "maximum": -7.2}
    function = {"name": "f", "parameters": {"properties": {"p": price}, "required": ["p"]}}
    ask = {"model": "tools", "messages": user("Hi"), "max_tokens": 90, "temperature": 0}
    ask |= {"chat_template_kwargs": {"think": True}, "thinking_budget_tokens": 3}
    reply = api.whole(CHAT, **ask, tools=[{"function": function}], tool_choice="required")
    message = reply.choices[0].message
    assert message.reasoning_content
    assert -7.25 < json.loads(message.tool_calls[0].function.arguments)["p"] <= -7.2


@pytest.mark.parametrize(
    "rule",
    [
        {"type": "integer", "minimum": 1000, "multipleOf": 7},
        {"type": "string", "pattern": r"^(?!.*aa)(?=.*\d)[a\d]{3,5}$"},
        {"type": "string", "allOf": [{"pattern": "^[a-c]{2,4}$"}, {"pattern": "b$"}]},
        {"type": "string", "pattern": r"^[ab]+(-[ab]+)*@[ab]\.c$", "minLength": 8, "maxLength": 70},
    ],
)
def test_rules_that_take_an_automaton(write, rule):
    schema = {"properties": {"x": rule}, "required": ["x"]}
    validator_for(schema)(schema).validate(written(write(schema, strict=True, seed=1)))


def test_a_reply_that_breaks_a_strict_schema_is_an_error(api, write):
    schema = {"type": "array", "prefixItems": [FLAG]}
    ask = {"stop": ["]"], "temperature": 0}
    assert write(schema, **ask).status_code == 200
    assert error_of(write(schema, strict=True, **ask), 400)["code"] == "schema_violation"
    streamed = write(schema, strict=True, stream=True, **ask).text
    assert ("schema_violation" in streamed, "[DONE]" in streamed) == (True, False)


WORDS = [f'"é.{word}' for word in words(10_000)]


@pytest.mark.parametrize("values", [WORDS, list(range(3, 70_000, 7))], ids=["strings", "numbers"])
def test_one_of_ten_thousand_choices_is_written(write, values):
    assert written(write({"enum": values}, strict=True, seed=1)) in values


def test_a_stream_under_drovers_own_grammar_outlives_its_engine(api):
    schema = {
        "type": "array",
        "items": {"enum": list(range(3, 9000, 7))},
        "minItems": 12,
        "maxItems": 12,
    }
    ask = {"model": "tools", "messages": user("JSON:"), "max_tokens": 400, "json_schema": schema}
    text = ""
    with api.open(CHAT, **ask) as response:
        for event in events_in(response.iter_lines()):
            before = text
            text += "" if event == "[DONE]" else event["choices"][0]["delta"].get("content", "")
            if text and not before:
                api.backend.kill("tools")
    assert (text[0], api.record(response).failovers) == ("[", 1)
    validator_for(schema)(schema).validate(json.loads(text))


def test_a_grammar_of_ten_thousand_choices_is_followed(api):
    grammar = "root ::= " + " | ".join(json.dumps(word) for word in WORDS)
    reply = api.whole(CHAT, messages=user("Pick:"), grammar=grammar, max_tokens=20)
    assert reply.choices[0].message.content in WORDS


def test_a_call_under_drovers_own_grammar_is_not_taken_for_reasoning(api):
    # The tool's schema is in the prompt too, so it is short, and costly by its recursion.
    node = {"$ref": "#/$defs/N"}
    forks = [{"properties": {"x": node, name: FLAG}, "required": ["x", name]} for name in "ab"]
    parameters = ITEM | {"properties": {"ok": node}, "$defs": {"N": {"anyOf": [FLAG, *forks]}}}
    tools = [{"function": {"name": "f", "parameters": parameters}}]
    ask = {"model": "tools", "messages": user("Hi"), "max_tokens": 60, "temperature": 0}
    ask |= {"chat_template_kwargs": {"think": True}, "logit_bias": {" true": 100}}
    (call,) = (
        api.whole(CHAT, **ask, tools=tools, tool_choice="required").choices[0].message.tool_calls
    )
    assert "grammar" in json.loads(api.backend.calls[-1].body)
    assert (call.function.name, json.loads(call.function.arguments)) == ("f", {"ok": True})
