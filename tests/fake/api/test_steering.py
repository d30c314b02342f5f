"""Steering over the Responses WebSocket. Each steer is applied once, or else handed back."""

from contextlib import contextmanager

import pytest

from serve_app.api.protocols.openai.responses.steering import MOST_STEERS
from serve_app.errors import Unavailable
from tests.support.api_clients import CHAT, user
from tests.support.fake_script import Raw
from tests.support.local_api import PROMPT_TOKENS, SCRIPT
from tests.support.response_sockets import Talk
from tests.support.waiting import soon

TOOLS = [{"type": "function", "name": "look"}]
OPENING = {"index": 0, "id": "c1", "type": "function", "function": {"name": "look"}}
CALL = [("tool_calls", [OPENING]), ("tool_calls", [{"index": 0, "function": {"arguments": "{}"}}])]
THOUGHT = [("reasoning_content", "Hm"), ("reasoning_content", "m.")]
RESULT = {"type": "function_call_output", "call_id": "c1", "output": "Fog"}
NOT_APPLIED = "successor_creation_failed"


@contextmanager
def talking(api):
    with api.socket() as socket:
        yield Talk(socket)
    api.wait_until_idle()  # So no byte of any steer is still held.


@pytest.fixture
def talk(api):
    with talking(api) as talk:
        yield talk


def held(api, talk, tokens=None, *, upto=None, **body):
    """Begins a response that stops after its first token until `release`, and gives its id."""
    pieces = api.backend.script.recite(CHAT, tokens=tokens)
    api.backend.script.plan = [Raw(200, [*pieces[:3], None, *pieces[3:upto]])]
    talk.create(**{"input": "one"} | body)
    return talk.begun()


def release(api):
    api.backend.script.released.append(len(api.backend.calls) - 1)


def accepted(talk, target, given="two"):
    talk.steer(target, given)
    steer = talk.told("accepted")["steer"]
    assert steer["previous_response_id"] == target
    return steer


def refused(talk, target, given="two", **more):
    talk.steer(target, given, **more)
    failed = talk.told("failed")
    assert failed["steer"] == {"previous_response_id": target, "input": given}
    return failed["error"]["code"]


def handed_back(talk, steer):
    failed = talk.told("failed")
    assert (failed["steer"], failed["error"]["code"]) == (steer | {"input": "two"}, NOT_APPLIED)
    return failed["error"]["message"]


def prompt(api):
    return [(m["role"], m["content"]) for m in api.backend.bodies()[-1]["messages"]]


def test_a_successor_takes_the_steers_in_order_and_keeps_the_settings(api, talk):
    settings = {"instructions": "Be brief.", "max_output_tokens": 99, "metadata": {"a": "b"}}
    first = held(api, talk, tools=TOOLS, temperature=0.5, stream_id="lane", **settings)
    parts = [{"type": "input_text", "text": "three"}]
    assert accepted(talk, first)["id"] != accepted(talk, first, user(parts))["id"]
    release(api)
    original = talk.ended()
    assert [event["sequence_number"] for event in talk.events] == list(range(len(talk.events)))
    successor = talk.ended()
    assert (original["status"], successor["status"]) == ("completed", "completed")
    differing = {name for name in original if original[name] != successor[name]}
    assert differing - {"created_at", "completed_at"} == {"id", "previous_response_id", "output"}
    assert successor["previous_response_id"] == first
    assert {event["stream_id"] for event in talk.events} == {"lane"}
    said = [("system", "Be brief."), ("user", "one"), ("assistant", SCRIPT)]
    assert prompt(api) == [*said, ("user", "two"), ("user", "three")]

    talk.create(input="four", previous_response_id=successor["id"], stream_id="lane")
    talk.ended()
    assert [text for role, text in prompt(api) if role == "user"] == ["one", "two", "three", "four"]


@pytest.mark.parametrize(
    ("tokens", "kind"),
    [([*THOUGHT, ("content", "No")], "reasoning"), ([("content", "So")] * 2 + CALL, "message")],
)
def test_it_stops_between_items_and_each_response_is_counted_once(api, talk, tokens, kind):
    accepted(talk, held(api, talk, tokens, upto=5, tools=TOOLS))
    release(api)
    original, successor = talk.until("response.incomplete")["response"], talk.ended()
    assert original["status"] == "incomplete"
    assert original["incomplete_details"] == {"reason": "steered"}
    assert [(item["type"], item["status"]) for item in original["output"]] == [(kind, "completed")]
    assert talk.kinds().count("output_item.added") == talk.kinds().count("output_item.done") == 2
    soon(lambda: len(api.records) == 2)
    used = [(r.status, r.prompt_tokens, r.generated_tokens) for r in api.records]
    assert used == [
        (200, PROMPT_TOKENS, r["usage"]["output_tokens"]) for r in (original, successor)
    ]
    assert (used[0][2], len(api.backend.calls), api.backend.running) == (3, 2, 0)


def test_a_steer_that_comes_after_the_end_is_still_applied_but_only_once(api, talk):
    talk.create(input="one", max_output_tokens=2)
    accepted(talk, first := talk.ended()["id"])
    assert talk.ended()["previous_response_id"] == first
    assert refused(talk, first, "three") == "response_not_found"
    assert (prompt(api)[-1], len(api.backend.calls)) == (("user", "two"), 2)


def test_a_steer_is_refused_once_the_successor_is_on_its_way(api, talk):
    talk.create(input="one")
    first = talk.ended()["id"]
    api.backend.script.hold = True
    accepted(talk, first)
    soon(lambda: api.backend.running)
    assert refused(talk, first, "three") == "response_not_found"
    release(api)
    assert talk.ended()["previous_response_id"] == first


@pytest.mark.parametrize("late", [False, True])
def test_after_a_call_it_waits_for_the_result(api, talk, late):
    first = held(api, talk, CALL, tools=TOOLS, instructions="Old.")
    steer = None if late else accepted(talk, first)
    release(api)
    assert talk.ended()["status"] == "completed"
    steer = steer or accepted(talk, first)
    pending = talk.told("pending")
    assert (pending["steer"], pending["reason"]) == (steer, "waiting_for_required_input")
    (stub,) = pending["required_input"]
    assert stub == {"type": "function_call_output", "call_id": "c1", "name": "look"}
    assert accepted(talk, first, "three") == talk.told("pending")["steer"]
    own = {"instructions": "New.", "tools": [], "tool_choice": "none"}
    talk.create(input=[stub | {"output": "Fog"}], previous_response_id=first, **own)
    assert own.items() <= talk.ended().items()
    assert prompt(api)[-3:] == [("tool", "Fog"), ("user", "two"), ("user", "three")]
    assert (talk.kinds().count("steer.pending"), len(api.backend.calls)) == (2, 2)


def test_a_call_that_is_demanded_is_made_first(api, talk):
    call = [("content", '{"name": "look", "arguments": {}}')]
    accepted(talk, held(api, talk, THOUGHT + call, tools=TOOLS, tool_choice=TOOLS[0]))
    release(api)
    assert [item["type"] for item in talk.ended()["output"]] == ["reasoning", "function_call"]
    assert talk.told("pending")["required_input"][0]["name"] == "look"


def test_a_custom_call_has_its_own_stub(api, talk):
    accepted(talk, held(api, talk, CALL, tools=[{"type": "custom", "name": "look"}]))
    release(api)
    stubs = talk.told("pending")["required_input"]
    assert stubs == [{"type": "custom_tool_call_output", "call_id": "c1"}]


@pytest.mark.parametrize(("tokens", "given"), [(CALL, [RESULT]), (None, "three")])
def test_a_continuation_that_is_already_waiting_takes_the_steers(api, talk, tokens, given):
    first = held(api, talk, tokens, tools=TOOLS)
    talk.create(input=given, previous_response_id=first)
    accepted(talk, first)
    release(api)
    assert [talk.ended()["previous_response_id"] for _ in range(2)] == [None, first]
    assert (prompt(api).count(("user", "two")), len(prompt(api))) == (1, 4)
    assert "steer.pending" not in talk.kinds()


def test_a_successor_goes_before_other_requests(api, talk):
    first = held(api, talk)
    talk.create(input="other")
    accepted(talk, first)
    release(api)
    assert [talk.ended()["previous_response_id"] for _ in range(3)] == [None, first, None]


def test_a_waiting_steer_comes_back_when_its_response_is_replaced(api, talk):
    steer = accepted(talk, first := held(api, talk, CALL, tools=TOOLS))
    release(api)
    talk.told("pending")
    talk.create(input=[RESULT], previous_response_id=first, stream_id="branch")
    talk.ended()
    assert ("user", "two") not in prompt(api)
    talk.create(input="afresh")
    handed_back(talk, steer)


def test_it_comes_back_when_the_continuation_is_refused(api, talk):
    steer = accepted(talk, first := held(api, talk, CALL, tools=TOOLS))
    release(api)
    talk.create(input=[RESULT | {"call_id": "nope"}], previous_response_id=first)
    assert talk.until("error")["status"] == 400
    assert "names no call" in handed_back(talk, steer)


def test_it_comes_back_when_its_response_fails(api, talk):
    steer = accepted(talk, held(api, talk, upto=4))
    api.backend.errors = [Unavailable("No slot.")]
    release(api)
    assert talk.until("error")["status"] == 503
    handed_back(talk, steer)


def test_it_outlives_a_lost_engine(api, talk):
    accepted(talk, held(api, talk, upto=4))
    release(api)
    assert talk.ended()["output"][0]["content"][0]["text"] == SCRIPT
    talk.ended()
    assert prompt(api) == [("user", "one"), ("assistant", SCRIPT), ("user", "two")]


def test_after_a_successor_fails_to_begin_the_client_can_go_on(api, talk):
    steer = accepted(talk, first := held(api, talk))
    api.backend.errors = [Unavailable("No slot.")]
    release(api)
    assert "No slot." in handed_back(talk, steer)
    talk.create(input="again", previous_response_id=first)
    talk.ended()
    assert prompt(api) == [("user", "one"), ("assistant", SCRIPT), ("user", "again")]


@pytest.mark.parametrize(
    ("limit", "code"),
    [("requests_per_minute", "rate_limit_exceeded"), ("tokens_per_day", "token_limit_exceeded")],
)
def test_a_successor_counts_against_the_key(serve, tmp_path, limit, code):
    (file := tmp_path / "keys.yaml").write_text(f"keys: [{{name: a, key: sk-a, {limit}: 1}}]")
    with talking(api := serve(api_keys_file=str(file), key="sk-a")) as talk:
        steer = accepted(talk, held(api, talk))
        release(api)
        handed_back(talk, steer)
    assert ([r.code for r in api.records[1:]], len(api.backend.calls)) == ([code], 1)


def test_a_client_that_leaves_gets_no_successor(api):
    with talking(api) as talk:
        accepted(talk, held(api, talk))
    assert ([record.status for record in api.records], api.backend.running) == ([499], 0)


def test_what_is_refused_leaves_the_response_alone(api, talk):
    first = held(api, talk)
    with api.socket() as other:
        assert refused(Talk(other), first) == "response_not_found"
    assert refused(talk, "resp_none") == "response_not_found"
    for more in ({"model": "m"}, {"stream_id": "lane"}):
        assert refused(talk, first, **more) == "invalid_input"
    said = user("a")[0]
    wrong = [{"role": "system"}, {"id": "m1"}, {"type": "item_reference"}, {"content": 1}]
    wrong += [{"content": [{"type": kind}]} for kind in ("input_text", "input_audio")]
    for given in (None, 7, [], ["a"], [RESULT], *([said | change] for change in wrong)):
        assert refused(talk, first, given) == "invalid_input"
    assert refused(talk, [first]) == "invalid_input"
    release(api)
    talk.create(input="next")
    assert [talk.ended()["previous_response_id"] for _ in range(2)] == [None, None]


def test_a_response_with_no_reply_cannot_be_steered(talk):
    for body in ({"generate": False}, {"input": [*user("a"), {"type": "compaction_trigger"}]}):
        talk.create(**{"input": "one"} | body)
        assert refused(talk, talk.ended()["id"]) == "steering_not_supported"


def test_waiting_steers_are_bounded(serve):
    with talking(api := serve(limits={"max_body": 2000})) as talk:
        first = held(api, talk)
        assert refused(talk, first, "a" * 2000) == "too_many_pending_steers"
        for _ in range(MOST_STEERS):
            accepted(talk, first)
        assert refused(talk, first) == "too_many_pending_steers"
