"""Any schema, pattern or grammar gives a result or a clear 400. FUZZ_CASES makes a run longer."""

import json
from contextlib import suppress

import orjson

from serve_app.api.body import parse_body
from serve_app.api.generation.chat_request import ChatRequest
from serve_app.api.grammars.lookahead import Lookahead
from serve_app.api.grammars.reader import read
from serve_app.api.grammars.rules import TooCostly
from serve_app.api.parsing.fields import Fields
from serve_app.api.schemas.gbnf import as_grammar
from serve_app.api.schemas.keywords import RULES, TYPES
from serve_app.config.ingress import IngressConfig
from serve_app.errors import BadRequest
from tests.support.api_clients import user
from tests.support.fuzzing import fuzz, mutate_json, mutate_text
from tests.support.grammars import ORDINARY, random_grammar, words
from tests.support.schemas import PYDANTIC, ZOD, random_schema

CONFIG = IngressConfig()
WORDS = words(140)
SCHEMAS = [
    *(PYDANTIC | ZOD).values(),
    {"properties": {"a": {"enum": WORDS}}, "additionalProperties": {"$ref": "#"}},
    {
        "oneOf": [{"$ref": "#/$defs/a"}, *({"const": w} for w in WORDS)],
        "$defs": {"a": {"enum": [1]}},
    },
    {"type": "string", "pattern": f"^({'|'.join(WORDS)})$"},
]
KEYWORDS = [*sorted(RULES), *TYPES, "#", "#/$defs/a", "$defs", "$id", "nullable", "description"]
PATTERNS = [r"^(\w+\s?)*$", r"^[a-f\d]{2,8}(-[^\s]+)?$", r"(?i)(?:a|b\.)+?(?=c)\u00e9", "^(a|ab|)$"]
PATTERN_PARTS = ["(", ")", "(?:", "|", "[^", "]", "{2,}", "{0,400}", "*", "\\b", "\\x", ".", "$"]
GRAMMAR_PARTS = [
    "::=",
    "root",
    "\nx ::= ",
    "{0,1999}",
    "{2,}",
    '""',
    "[^",
    "<[1]>",
    "\\x",
    "(",
    ")*",
]


def parse(given):
    """Also checks that the engine's grammar would be well formed."""
    data = json.dumps({"messages": user("Hi")} | given).encode()
    body = ChatRequest.parse(Fields(parse_body(data, CONFIG.limits)), CONFIG).body
    orjson.dumps(body)
    with suppress(TooCostly):
        if "json_schema" in body:
            Lookahead(read(as_grammar(body["json_schema"])))
        elif "grammar" in body:
            Lookahead(read(body["grammar"]))


def request_with(rng, schema):
    strict = rng.random() < 0.3
    form = {"response_format": {"type": "json_schema", "schema": schema, "strict": strict}}
    tools = {"tools": [{"function": {"name": "f", "parameters": schema, "strict": strict}}]}
    return rng.choice([form, form, tools, tools | {"tool_choice": "required"}, tools | form])


def test_schemas():
    def make(rng):
        schema = rng.choice(SCHEMAS) if rng.random() < 0.5 else random_schema(rng, 3)
        return request_with(rng, mutate_json(rng, schema, KEYWORDS))

    assert fuzz(parse, make, clear=BadRequest, cases=200).accepted


def test_patterns():
    def make(rng):
        rule = {"type": "string", "pattern": mutate_text(rng, rng.choice(PATTERNS), PATTERN_PARTS)}
        return request_with(rng, {"properties": {"x": rule | rng.choice([{}, {"maxLength": 9}])}})

    assert fuzz(parse, make, clear=BadRequest, cases=100).accepted


def test_grammars():
    def make(rng):
        if rng.random() < 0.1:
            return {"grammar": random_grammar(rng)}
        return {"grammar": mutate_text(rng, rng.choice(list(ORDINARY.values())), GRAMMAR_PARTS)}

    assert fuzz(parse, make, clear=BadRequest, cases=30, cpu_s=20).accepted
