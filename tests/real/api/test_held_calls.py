"""A strict call that the model chooses meets the rules that the engine's own grammar lacks."""

import json
from pathlib import Path

import pytest
from jsonschema import validate

from serve_app.api.generation.held_calls import HeldCalls
from tests.support.api_clients import CHAT, user
from tests.support.cut_streams import END_OF_TURN
from tests.support.local_api import EngineBackend, serving

PRICE = {"type": "number", "minimum": 7.25, "maximum": 7.26}
CITY = {"type": "string", "enum": ["Oslo"]}


@pytest.fixture(scope="module")
def tagged(each_engine, chat_gguf):
    backend, template = EngineBackend(each_engine), Path(__file__).with_name("tagged.jinja")
    try:
        backend.add("tagged", chat_gguf, slots=1, chat_template=str(template))
        with serving(backend, model="tagged") as api:
            yield api
    finally:
        backend.close()


def habit(**given):
    """The model is too small to choose a call unprompted, but it can imitate a bad one."""
    rules, values = ({name: pair[n] for name, pair in given.items()} for n in (0, 1))
    call = {"id": "c", "function": {"name": "plan", "arguments": json.dumps(values)}}
    turn = [*user("Rome?"), {"role": "assistant", "tool_calls": [call]}]
    parameters = {"properties": rules, "required": list(rules)}
    return {
        "messages": turn * 2 + user("Rome?"),
        "tools": [{"function": {"name": "plan", "parameters": parameters, "strict": True}}],
        "temperature": 0,
        "max_tokens": 200,
        "logit_bias": {END_OF_TURN: 5, ",": 5, "}": 5},
    }


def test_a_bad_number_and_a_bad_string_are_written_again(tagged):
    ask = habit(p=(PRICE, 3.5), c=(CITY, "Rome"))
    stream = tagged.stream(CHAT, **ask)
    pieces = [piece for each in stream.choices() for piece in each["delta"].get("tool_calls", ())]
    found = json.loads("".join(piece["function"]["arguments"] for piece in pieces))
    validate(found, ask["tools"][0]["function"]["parameters"])
    modes = [json.loads(call.body).get("tool_choice") for call in tagged.backend.calls[-2:]]
    assert (stream.finish(), modes) == ("tool_calls", [None, "none"])


def test_only_a_template_with_tags_holds_a_call_for_its_strings(api, tagged, monkeypatch):
    held = []
    monkeypatch.setattr(HeldCalls, "of", lambda generation: held.append([*generation.strict.held]))
    api.whole(CHAT, model="tools", **habit(c=(CITY, "Rome")) | {"max_tokens": 1})
    for rule in (CITY, {"type": "string"}):
        tagged.whole(CHAT, **habit(c=(rule, "Rome")) | {"max_tokens": 1})
    assert held == [[], ["plan"], []]
