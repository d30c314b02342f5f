import itertools
import json
import re

import pytest

from serve_app.api.generation.filters import CallReader
from serve_app.api.parsing.fields import Fields
from serve_app.api.parsing.sampling import read_sampling
from serve_app.api.parsing.tools import read_tools
from serve_app.api.schemas.fitting import Fitter
from serve_app.api.schemas.patterns import spelled_out
from serve_app.errors import BadRequest

VALUES = ["".join(cs) for n in range(4) for cs in itertools.product('a1-. "\\\né😀', repeat=n)]


@pytest.mark.parametrize(
    "pattern",
    [
        *(r"^\d{2}$", r"^[\w\-]+$", r"\S", r"^\D\W?$", r"^[^\s.]*$", r"^[\s\S]{1,2}$", r"^.+?$"),
        *(r"^a", r"1$", r"^a$|^1$", r"^(?:a|)1$", r"^(a1|a\.)$", r'^"\\\n$', "^[é-😀]$", "^$", ""),
        *(r"^a|1$", r"^a\.|^1$", r"^a(\.|$)", r"(^|-)a(1$|\.)", r"(^)", r"^(a?){2,3}$"),
    ],
)
def test_a_spelling_accepts_the_json_of_the_same_strings(pattern):
    spelling = spelled_out(pattern)
    assert not re.search(r"\\[^xU]|\(\?|[.]", spelling)
    for value in VALUES:
        matches = re.search(pattern.replace("$", r"\Z"), value, re.ASCII)
        written = json.dumps(value, ensure_ascii=False)[1:-1]
        assert bool(re.search(spelling, written)) == bool(matches), value


def test_what_a_grammar_cannot_hold_is_left_out():
    assert spelled_out(r"(?!b)^(?<name>a)\b$") == "^[a]$"
    assert spelled_out("^a{2,9000}$") == "^([a]){2,}$"
    assert spelled_out("^(a?){2,30}$") == "^(([a]){0,1}){0,}$"
    assert spelled_out("^(a{1,99}){2,99}$") == "^(([a]){1,99}){2,}$"


@pytest.mark.parametrize(
    ("javascript", "python"),
    [
        (r"^[\w-\.][a-\d]\\d-x\--\w$", r"^[\w.-][\da-][\\]d[-]x[-][-]\w$"),
        (r"^[^]\[^]$", r"^[\s\S][\[]^[\]]$"),
        (r"^\ud83d\uDE00\u{2a}$", "^😀[*]$"),
    ],
)
def test_javascripts_forms_are_read(javascript, python):
    assert spelled_out(javascript) == spelled_out(python) is not None


def test_a_length_is_kept_beside_a_pattern():
    fitted = Fitter().fit({"pattern": "^ab*$", "minLength": 3, "maxLength": 5}).schema
    assert fitted["pattern"] == "^[a]([b]){2,4}$"


@pytest.mark.parametrize(
    "pattern",
    [
        *(r"^\p{L}$", r"(a)\1", "(", "^a{9000}$", r"\x00", "(" * 5000, "." * 5001),
        *("[[:alpha:]]", r"[\ud800-\udbff]", "((a+){99}){99}"),
    ],
    ids=lambda pattern: pattern[:20],
)
def test_a_format_that_cannot_be_enforced_is_refused(pattern):
    form = {"type": "json_schema", "schema": {"items": {"type": "string", "pattern": pattern}}}
    with pytest.raises(BadRequest, match="can't enforce 'pattern: ") as caught:
        read_sampling(Fields({"response_format": form}))
    assert caught.value.param == "response_format"


@pytest.mark.parametrize(
    "rule",
    [
        {"minLength": 5, "maxLength": 2},
        {"minItems": True, "maxItems": 0},
        {"maxLength": -1},
        {"minimum": 5, "maximum": 2},
        {"exclusiveMinimum": 1, "exclusiveMaximum": 2},
        {"minimum": 1.2, "maximum": 1.8},
        {"enum": []},
    ],
)
def test_a_rule_that_nothing_meets_never_reaches_the_engine(rule):
    kind, names = {"type": ["integer", "string", "array"]}, ", ".join(rule)
    fitted = Fitter().fit({"$ref": "#/components/A", "components": {"A": kind | rule}})
    assert rule.keys().isdisjoint(fitted.schema["$defs"]["A"])
    (lost,) = fitted.report.lost
    assert ", ".join(re.findall(r"(\w+):", lost)) == names


@pytest.mark.parametrize(
    ("given", "limits"),
    [
        ({"exclusiveMinimum": -0.5, "maximum": 0.5}, {"minimum": 0, "maximum": 0}),
        ({"minimum": 1, "exclusiveMinimum": True, "maximum": 1e300}, {"minimum": 2}),
        ({"exclusiveMinimum": True, "exclusiveMaximum": False}, {}),
    ],
)
def test_an_integers_limits_become_whole_and_inclusive(given, limits):
    assert Fitter().fit({"type": "integer"} | given).schema == {"type": "integer"} | limits


def test_a_grammar_with_a_reversed_repetition_is_refused():
    sound = 'root ::= "\\"{5,2}" [{5,2}]{2,10} # {5,2}'
    assert read_sampling(Fields({"grammar": sound}))["grammar"] == sound
    with pytest.raises(BadRequest, match="m above n"):
        read_sampling(Fields({"grammar": sound + '\nx ::= "a"{ 10, 2 }'}))


def test_only_keywords_are_changed():
    data = {"const": {"pattern": r"\d", "maxItems": 9000}}
    plain = {"properties": {"pattern": {"type": "string", "maxLength": 1999}, "b": data}}
    assert Fitter().fit(plain).schema == plain
    names = {"items": {"type": "string"}, "description": "Names."}
    nested = {"anyOf": [names | {"maxItems": 9000}]}
    described = names | {"description": "Names. (maxItems: 9000)"}
    assert Fitter().fit(nested).schema == {"anyOf": [described]}


def test_the_work_on_patterns_is_bounded():
    assert len(Fitter().fit({"anyOf": [{"pattern": "a" * 1000}] * 60}).report.lost) == 11


@pytest.mark.parametrize(("strict", "kept"), [(False, {}), (True, {"pattern": "^[0-9]$"})])
def test_the_model_sees_a_tools_pattern_as_it_was_written(strict, kept):
    function = {"name": "f", "strict": strict, "parameters": {"items": {"pattern": r"^\d$"}}}
    (tool,) = read_tools(Fields({"tools": [{"function": function}]}), 8).offered
    shown = {"items": kept | {"description": r"(pattern: ^\d$)"}}
    assert tool["function"] == {"name": "f", "description": "", "parameters": shown}


@pytest.mark.parametrize(
    ("text", "answering"),
    [
        ('{ "name": "f",\n "arguments": {"a": 1}}', False),
        ('{"name": "f", "age": 3}', True),
        ('{"name": "g", "arguments": {}}', True),
        ("7", True),
    ],
)
def test_a_call_is_told_from_an_answer_wherever_the_text_is_cut(text, answering):
    for cut in range(len(text)):
        reader = CallReader(["f"])
        passed = reader.settle(text[:cut]) + reader.settle(text[cut:])
        assert (passed, reader.answering) == (text, answering)
