"""A strict call that the model chooses meets the rules that the engine's own grammar lacks."""

import json
from pathlib import Path

import pytest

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


def habit(rule, value):
    """The model is too small to choose a call unprompted, but it can imitate a bad one."""
    call = {"id": "c", "function": {"name": "plan", "arguments": json.dumps({"p": value})}}
    turn = [*user("Rome?"), {"role": "assistant", "tool_calls": [call]}]
    parameters = {"properties": {"p": rule}, "required": ["p"]}
    return {
        "messages": turn * 2 + user("Rome?"),
        "tools": [{"function": {"name": "plan", "parameters": parameters, "strict": True}}],
        "temperature": 0,
        "max_tokens": 200,
        "logit_bias": {END_OF_TURN: 5},
    }


def choices_of_tool(api):
    return [json.loads(call.body).get("tool_choice") for call in api.backend.calls[-2:]]


def test_a_number_out_of_range_is_written_again(api):
    (choice,) = api.whole(CHAT, model="tools", **habit(PRICE, 3.5)).choices
    (call,) = choice.message.tool_calls
    assert 7.25 <= json.loads(call.function.arguments)["p"] <= 7.26
    assert (choice.finish_reason, choices_of_tool(api)) == ("tool_calls", [None, "none"])


def test_a_string_in_a_tag_of_its_own_is_written_again(tagged):
    stream = tagged.stream(CHAT, **habit(CITY, "Rome"))
    deltas = [choice["delta"] for choice in stream.choices()]
    pieces = [piece for delta in deltas for piece in delta.get("tool_calls", ())]
    assert json.loads("".join(piece["function"]["arguments"] for piece in pieces)) == {"p": "Oslo"}
    assert (stream.finish(), choices_of_tool(tagged)) == ("tool_calls", [None, "none"])


def test_only_a_template_with_tags_holds_a_call_for_its_strings(api, tagged, monkeypatch):
    held = []
    monkeypatch.setattr(HeldCalls, "of", lambda generation: held.append([*generation.strict.held]))
    api.whole(CHAT, model="tools", **habit(CITY, "Rome") | {"max_tokens": 1})
    for rule in (CITY, {"type": "string"}):
        tagged.whole(CHAT, **habit(rule, "Rome") | {"max_tokens": 1})
    assert held == [[], ["plan"], []]
