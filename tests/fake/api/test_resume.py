"""Streams that are cut inside a JSON format, a grammar or a tool call."""

import json

import pytest

from serve_app.errors import EngineStalled, Unavailable
from tests.support.api_clients import CHAT, TEXT, Streamed, events_in, user
from tests.support.fake_script import Cut, Raw
from tests.support.fake_wire import event
from tests.support.local_api import PROMPT_TOKENS, model

ASK = {"messages": user("go")}
OBJECT = ASK | {"response_format": {"type": "json_object"}}
TOOLS = ASK | {"tools": [{"type": "function", "function": {"name": "weather"}}]}
PIECES = ['{"', "city", '":', ' "', "Ro", "", "me", '"}']
REFUSAL = Raw(400, ['{"error": {"message": "Failed to initialize samplers"}}'])


def content(*texts):
    return [("content", text) for text in texts]


def call(pieces, given="first", index=0, name="weather"):
    opening = {"index": index, "id": given, "type": "function", "function": {"name": name}}
    rest = [{"index": index, "function": {"arguments": text}} for text in pieces if text]
    return [("tool_calls", [delta]) for delta in (opening, *rest)]


def arm(api, tokens, *steps):
    api.backend.calls.clear()
    api.backend.script.unplanned = "/tokenize", "/apply-template"
    api.backend.script.tokens, api.backend.script.plan = tokens, list(steps)


def after(tokens):
    """A chat is cut after this many events of output."""
    return Cut(2 + tokens, events=True)


def generating(api):
    return [json.loads(call.body) for call in api.backend.calls if call.streamed]


def calls_in(chunks):
    deltas = [d for c in Streamed(chunks).choices() for d in c["delta"].get("tool_calls", ())]
    arguments = {}
    for delta in deltas:
        text = delta["function"].get("arguments", "")
        arguments[delta["index"]] = arguments.get(delta["index"], "") + text
    return [delta["id"] for delta in deltas if "id" in delta], list(arguments.values())


def assert_counted_once(stream, tokens):
    assert stream.usage["completion_tokens"] == len(tokens)
    assert stream.usage["prompt_tokens"] == PROMPT_TOKENS


@pytest.mark.parametrize("steps", [(), (REFUSAL,)], ids=["continued", "replayed"])
def test_json_that_is_cut_anywhere_is_whole(api, steps):
    tokens = [("reasoning_content", "Hm"), ("reasoning_content", "."), *content(*PIECES)]
    for count in range(1, len(tokens)):
        arm(api, tokens, after(count), *steps)
        stream = api.stream(CHAT, **OBJECT, max_tokens=20)
        assert (stream.text(field="reasoning_content"), stream.text()) == ("Hm.", "".join(PIECES))
        assert_counted_once(stream, tokens)
        first, *_, last = generating(api)
        assert len(generating(api)) == 2 + len(steps)
        assert last == first if steps else "seed" not in last and last["max_tokens"] < 20
        assert {call.revision for call in api.backend.calls[1:]} == {"first"}


@pytest.mark.parametrize("steps", [(), (REFUSAL,)], ids=["continued", "replayed"])
def test_a_forced_call_keeps_its_one_id(api, steps):
    tokens = content('{"name": "wea', 'ther", "arguments": ', *PIECES, "}")
    for count in range(1, len(tokens)):
        arm(api, tokens, after(count), *steps)
        stream = api.stream(CHAT, **TOOLS, tool_choice="required")
        ids, arguments = calls_in(stream.chunks)
        assert (len(ids), arguments, stream.finish()) == (1, ["".join(PIECES)], "tool_calls")
        assert_counted_once(stream, tokens)


def test_an_echo_that_comes_with_a_report_of_progress_is_read(api):
    choice = {"index": 0, "delta": {"content": '{"city'}}
    echo = {"choices": [choice], "prompt_progress": {}, "timings": {"predicted_n": 99}}
    rest = api.backend.script.recite(CHAT, tokens=content(*PIECES[2:]))
    arm(api, content(*PIECES), after(2), Raw(200, [event(echo), *rest]))
    stream = api.stream(CHAT, **OBJECT)
    assert (stream.text(), len(generating(api))) == ("".join(PIECES), 2)
    assert_counted_once(stream, PIECES)


def test_replayed_calls_keep_their_ids(api):
    # The fake's template writes no calls, so these can only be replayed.
    def reply(one, other):
        return [*content("Sure"), *call(PIECES, one), *call(["{}"], other, 1)]

    tokens = reply("a", "b")
    for count in range(2, len(tokens) + 1):
        arm(api, tokens, after(count), reply("c", "d"))
        stream = api.stream(CHAT, **TOOLS)
        ids = ["a", "b" if count >= len(tokens) - 1 else "d"]
        assert calls_in(stream.chunks) == (ids, ["".join(PIECES), "{}"])
        assert (stream.text(), stream.finish()) == ("Sure", "tool_calls")
        assert_counted_once(stream, tokens)


@pytest.mark.parametrize(
    "other",
    [
        [*content("Sure"), *call(['{"', "town", '": 1}'])],
        [*content("Sure"), *call(PIECES, name="weather2")],
        [*content("Sure"), *call(PIECES[:1])],
        [*content("Sure"), *call(PIECES[:1]), *call(PIECES, index=1)],
        [*content("Sure", " thing"), *call(PIECES)],
        [("reasoning_content", "Hm"), *content("Sure"), *call(PIECES)],
        call(PIECES),
        content("Sure"),
    ],
)
def test_a_replay_that_diverges_adds_nothing_but_an_error(api, other):
    arm(api, [*content("Sure"), *call(PIECES)], after(5), other)
    *chunks, last = api.events(CHAT, **TOOLS)
    assert (Streamed(chunks).text(), calls_in(chunks)) == ("Sure", (["first"], ['{"city":']))
    assert not any(choice["finish_reason"] for choice in Streamed(chunks).choices())
    assert last["error"]["code"] == "engine_lost"
    assert "inside a tool call" in last["error"]["message"]


def test_an_engine_that_starts_the_format_afresh_is_not_passed_on(api):
    other = content('{"', "town", '": 1}')
    arm(api, content(*PIECES), after(3), other, other)
    *chunks, last = api.events(CHAT, **OBJECT)
    assert (Streamed(chunks).text(), last["error"]["code"]) == ('{"city":', "engine_lost")
    assert len(generating(api)) == 3


def test_text_that_spells_a_control_token_is_never_a_grammars_prefill(api):
    tokens = content('{"a": "x', "</s>", "y", '"}')
    arm(api, tokens, after(3))
    assert api.stream(CHAT, **OBJECT).text() == '{"a": "x</s>y"}'
    first, second = generating(api)
    assert second == first


def test_losses_while_it_catches_up_lose_nothing(api):
    tokens = content(*PIECES)
    arm(api, tokens, after(3), after(1), REFUSAL, after(2), after(4))
    stream = api.stream(CHAT, **OBJECT)
    assert stream.text() == "".join(PIECES)
    assert_counted_once(stream, tokens)


def test_replays_that_crash_engines_are_given_up(api):
    arm(api, content(*PIECES), after(4), REFUSAL, *[after(2)] * 9)
    assert api.events(CHAT, **OBJECT)[-1]["error"]["code"] == "failover_exhausted"
    assert len(generating(api)) == 5


def test_an_update_or_a_full_queue_is_reported_as_such(api):
    arm(api, content(*PIECES), after(3))
    api.backend.revisions = ["a", "b"]
    assert api.events(CHAT, **OBJECT)[-1]["error"]["code"] == "model_changed"
    arm(api, content(*PIECES), after(3))
    api.backend.errors = [None, Unavailable("no room")]
    assert api.events(CHAT, **OBJECT)[-1]["error"]["message"] == "no room"


@pytest.mark.parametrize("path", [CHAT, TEXT, "/completion"])
@pytest.mark.parametrize("rule", ['"ab" "cd"', '<[7]> "cd"'], ids=["continued", "replayed"])
def test_a_grammar_goes_on_from_where_it_was_cut(api, path, rule):
    arm(api, content(*"abcd"), Cut(5 if path == CHAT else 4, events=True))
    asked = ASK if path == CHAT else {"prompt": "go"}
    with api.open(path, **asked, grammar=f"root ::= {rule}") as response:
        events = list(events_in(response.iter_lines()))
    native = path == "/completion"
    text = "".join(e["content"] for e in events) if native else Streamed.of(events).text()
    assert (text, api.record(response).generated_tokens) == ("abcd", 4)
    first, second = generating(api)
    assert second == first if "<" in rule else second["grammar"].startswith('root ::= "d"\n')


def test_the_client_is_kept_alive_during_a_replay(serve):
    api = serve(keepalive_s=0.02)
    pieces = api.backend.script.recite(CHAT, tokens=content(*PIECES))
    arm(api, content(*PIECES), after(4), REFUSAL, Raw(200, [*pieces[:4], None, *pieces[4:]]))
    with api.open(CHAT, **OBJECT) as response:
        lines, heard = filter(None, response.iter_lines()), []
        while len(generating(api)) < 3 or heard[-3:] != [": keep-alive"] * 3:
            heard.append(next(lines))
        api.backend.script.released.append(2)
        assert Streamed.of(list(events_in([*heard, *lines]))).text() == "".join(PIECES)


def test_only_streams_that_may_be_replayed_get_a_seed(serve):
    def seed(api, **body):
        assert api.post(CHAT, **{"stream": True} | body).status_code == 200
        return generating(api)[-1].get("seed")

    api = serve(model(facts={"tools": True}))
    assert len({None, *(seed(api, **asked) for asked in (OBJECT, OBJECT, TOOLS))}) == 4
    assert seed(api, **OBJECT, seed=7) == 7
    assert seed(api, **ASK) is seed(api, **OBJECT, stream=False) is None
    assert seed(serve(model(engine_args="--seed 3")), **OBJECT) is None


def test_a_seed_of_drovers_leaves_a_reply_pausable(api):
    api.post(CHAT, {"x-drover-priority": "batch"}, **TOOLS, stream=True)
    assert "seed" in generating(api)[0]
    assert api.backend.calls[0].continues


def test_a_continuation_that_stalls_the_engine_is_not_replayed(api):
    arm(api, content(*PIECES), after(3))
    api.backend.errors = [None, None, None, EngineStalled("stalled")]
    assert api.events(CHAT, **OBJECT)[-1]["error"]["code"] == "engine_stalled"
    assert len(generating(api)) == 2
