import itertools
import json
import re

import pytest

from serve_app.api.generation.filters import CallReader
from serve_app.api.request.fields import Fields
from serve_app.api.request.patterns import spelled_out
from serve_app.api.request.sampling import read_sampling
from serve_app.api.request.schemas import Fitter
from serve_app.api.request.tools import read_tools
from serve_app.errors import BadRequest

VALUES = ["".join(cs) for n in range(4) for cs in itertools.product('a1-. "\\\né😀', repeat=n)]


@pytest.mark.parametrize(
    "pattern",
    [
        *(r"^\d{2}$", r"^[\w\-]+$", r"\S", r"^\D\W?$", r"^[^\s.]*$", r"^[\s\S]{1,2}$", r"^.+?$"),
        *(r"^a", r"1$", r"^a$|^1$", r"^(?:a|)1$", r"^(a1|a\.)$", r'^"\\\n$', "^[é-😀]$", "^$", ""),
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


@pytest.mark.parametrize("pattern", [r"^\p{L}$", r"(a)\1", "(", "^a{9000}$", r"\x00", "(" * 5000])
def test_a_format_that_cannot_be_enforced_is_refused(pattern):
    form = {"type": "json_schema", "schema": {"items": {"type": "string", "pattern": pattern}}}
    with pytest.raises(BadRequest, match="can't enforce 'pattern: ") as caught:
        read_sampling(Fields({"response_format": form}))
    assert caught.value.param == "response_format"


def test_only_keywords_are_changed():
    plain = {
        "properties": {"pattern": {"type": "string", "maxLength": 1999}},
        "const": {"pattern": r"\d", "maxItems": 9000},
    }
    assert Fitter().fit(plain) == plain
    nested = {"$defs": {"a": {"anyOf": [{"maxItems": 9000, "description": "Names."}]}}}
    described = {"description": "Names. (maxItems: 9000)"}
    assert Fitter().fit(nested) == {"$defs": {"a": {"anyOf": [described]}}}


def test_the_work_on_patterns_is_bounded():
    fitter = Fitter()
    fitter.fit([{"pattern": "a" * 1000}] * 60)
    assert len(fitter.lost) == 11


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
        ('{"name": "f", "argu', True),
        ("7", True),
    ],
)
def test_a_call_is_told_from_an_answer_wherever_the_text_is_cut(text, answering):
    for cut in range(len(text)):
        reader = CallReader(["f"])
        passed = reader.settle(text[:cut], last=False) + reader.settle(text[cut:], last=True)
        assert (passed, reader.answering) == (text, answering)
