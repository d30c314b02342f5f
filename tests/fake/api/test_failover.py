import json
import re

import anthropic
import openai
import pytest

from serve_app.errors import EngineLost, Unavailable
from tests.support.api_clients import CHAT, TEXT, error_of, user
from tests.support.fake_script import Cut, Raw
from tests.support.local_api import CACHED_TOKENS, PROMPT_TOKENS, SCRIPT, TOKENS, model

ASK = {CHAT: {"messages": user("go")}, TEXT: {"prompt": "go"}}
EVERY_EVENT = range(len(TOKENS) + 5)
MARK = "\ufffd"
WEATHER = [{"type": "function", "function": {"name": "weather"}}]


def restarting():
    return EngineLost("the engine is restarting", code="engine_restarting")


def arm(api, *steps):
    api.backend.calls.clear()
    api.backend.errors = [step if isinstance(step, Exception) else None for step in steps]
    api.backend.script.plan = [step for step in steps if not isinstance(step, Exception)]


@pytest.mark.parametrize("limit", [None, 8])
@pytest.mark.parametrize("path", [CHAT, TEXT])
def test_a_stream_cut_anywhere_reads_like_an_unbroken_one(api, path, limit):
    size = len(b"".join(api.backend.script.recite(path)))
    cuts = [Cut(n, events=True, quietly=q) for n in EVERY_EVENT for q in (False, True)]
    for cut in cuts + [Cut(n) for n in range(0, size, 97)]:
        arm(api, cut)
        stream = api.stream(path, max_tokens=limit, **ASK[path])
        assert stream.text() == "".join(TOKENS[:limit]), cut
        assert stream.finish() == ("length" if limit else "stop")
        assert stream.usage["completion_tokens"] == len(TOKENS[:limit]), cut
        assert stream.usage["prompt_tokens"] == PROMPT_TOKENS
        assert stream.usage["prompt_tokens_details"]["cached_tokens"] == CACHED_TOKENS
        assert sum("role" in c.get("delta", ()) for c in stream.choices()) == (path == CHAT)
        assert api.backend.running == 0


@pytest.mark.parametrize("path", [CHAT, TEXT])
def test_several_cuts_in_one_stream(api, path):
    arm(api, Cut(4, events=True), restarting(), Cut(0), Cut(5, events=True))
    stream = api.stream(path, stop=["END"], **ASK[path])
    assert stream.text() == SCRIPT
    assert stream.usage["total_tokens"] == PROMPT_TOKENS + len(TOKENS)
    assert api.backend.avoided[-1] == {"r0", "r2", "r3"}
    assert all(body["stop"] == ["END"] for body in api.backend.bodies())
    api.wait_until_idle()
    (record,) = api.records
    assert (record.failovers, record.replica, record.status) == (3, "r4", 200)
    assert (record.prompt_tokens, record.generated_tokens) == (PROMPT_TOKENS, len(TOKENS))


def test_reasoning_is_continued_as_reasoning(api):
    thoughts = [("reasoning_content", text) for text in ("Let", " me ", "see\n")]
    api.backend.script.tokens = [*thoughts, ("content", "It"), ("content", " is")]
    for after in range(9):
        arm(api, Cut(after, events=True))
        stream = api.stream(CHAT, **ASK[CHAT])
        assert (stream.text(field="reasoning_content"), stream.text()) == ("Let me see\n", "It is")
        assert stream.usage["completion_tokens"] == 5


def test_a_clients_own_prefill_is_extended(api):
    arm(api, Cut(4, events=True))
    messages = [*user("go"), {"role": "assistant", "content": " ha"}]
    assert api.stream(CHAT, messages=messages).text() == SCRIPT[3:]
    assert api.backend.bodies()[1]["messages"][1:] == [
        {"role": "assistant", "content": " ha ha ha"}
    ]


def test_scores_and_echo_are_neither_repeated_nor_lost(api):
    for after in EVERY_EVENT:
        arm(api, Cut(after, events=True))
        scores = [c["logprobs"] for c in api.stream(TEXT, prompt="go", logprobs=1).choices()[:-1]]
        assert [token for each in scores for token in each["tokens"]] == TOKENS
        offsets = [offset for each in scores for offset in each["text_offset"]]
        assert offsets == [2 + len("".join(TOKENS[:n])) for n in range(len(TOKENS))]
        arm(api, Cut(after, events=True))
        choices = api.stream(CHAT, logprobs=True, **ASK[CHAT]).choices()[1:-1]
        assert "".join(s["token"] for c in choices for s in c["logprobs"]["content"]) == SCRIPT
        arm(api, Cut(after, events=True))
        assert api.stream(TEXT, prompt="go", echo=True).text() == "go" + SCRIPT


@pytest.mark.parametrize("ask", [{"prompt": [1, 2]}, {"prompt": "go", "suffix": "end"}])
def test_token_prompts_and_infill_are_continued(api, ask):
    arm(api, Cut(4, events=True))
    stream = api.stream(TEXT, **ask)
    assert (stream.text(), stream.usage["completion_tokens"]) == (SCRIPT, len(TOKENS))
    assert len(api.backend.calls) == 2


def test_translated_and_native_streams_are_continued(api):
    for after in EVERY_EVENT:
        arm(api, Cut(after, events=True))
        with api.openai.responses.stream(model="m", input="go") as stream:
            numbers = [event.sequence_number for event in stream]
            response = stream.get_final_response()
        assert numbers == list(range(len(numbers)))
        assert (response.output_text, response.usage.output_tokens) == (SCRIPT, len(TOKENS))

        arm(api, Cut(after, events=True))
        with api.anthropic.messages.stream(
            model="m", max_tokens=99, messages=user("go"), stop_sequences=["ha\n\n😀!", "he e"]
        ) as stream:
            message = stream.get_final_message()
        assert [block.text for block in message.content] == [SCRIPT.partition("he e")[0]]
        assert (message.stop_sequence, message.usage.output_tokens) == ("he e", len(TOKENS) - 1)

        arm(api, Cut(after, events=True))
        events = api.events("/completion", prompt="go")
        assert "".join(event["content"] for event in events) == SCRIPT
        assert events[-1]["tokens_predicted"] == len(TOKENS)
        assert events[-1]["tokens_evaluated"] == PROMPT_TOKENS


def test_several_choices_end_with_one_error(api):
    arm(api, Cut(4, events=True))
    *chunks, last = api.events(CHAT, **ASK[CHAT], n=2)
    assert all("choices" in chunk for chunk in chunks)
    assert last["error"]["code"] == "engine_lost"
    assert "several choices" in last["error"]["message"]
    assert len(api.backend.calls) == 1


def test_a_choice_that_ended_empty_is_not_sent_again(api):
    empty = b'data: {"choices":[{"index":0,"text":"","finish_reason":"stop"}]}\n\n'
    arm(api, Raw(200, [empty]))
    ended, last = api.events(TEXT, prompt=["go", "go"])
    assert (ended["choices"][0]["finish_reason"], last["error"]["code"]) == ("stop", "engine_lost")
    assert len(api.backend.calls) == 1


def test_with_tools_text_is_continued(api):
    call = [{"index": 0, "id": "c", "type": "function", "function": {"name": "weather"}}]
    api.backend.script.tokens = [("content", "Sure"), ("tool_calls", call)]
    arm(api, Cut(3, events=True))
    assert api.stream(CHAT, tools=WEATHER, **ASK[CHAT]).choices()[2]["delta"]["tool_calls"] == call


def test_a_constrained_stream_with_no_text_yet_starts_again(api):
    arm(api, Cut(2, events=True))
    assert api.stream(CHAT, grammar='root ::= "a"', **ASK[CHAT]).text() == SCRIPT


def test_a_whole_reply_is_asked_for_again_elsewhere(api):
    lost = EngineLost("the node went away")
    lost.replica = "gone"
    arm(api, lost, Cut(30))
    response = api.post(CHAT, **ASK[CHAT])
    assert response.json()["choices"][0]["message"]["content"] == SCRIPT
    assert api.backend.avoided == [set(), {"gone"}, {"gone", "r1"}]
    assert (response.headers["x-drover-replica"], api.record(response).failovers) == ("r2", 2)


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_crashes_engines_is_given_up(api, stream):
    arm(api, *[Cut(0)] * 9)
    response = api.post(CHAT, stream=stream, **ASK[CHAT])
    assert error_of(response, 503)["code"] == "failover_exhausted"
    assert response.headers["x-should-retry"] == "false"
    assert len(api.backend.calls) == 3


def unparsed(output):
    return json.dumps(
        {"error": {"code": 500, "message": f"Failed to parse input at pos 0: {output}"}}
    )


def stray_after(api, path, count):
    """The stream of an older engine whose model writes a stray byte after that many events."""
    pieces = api.backend.script.recite(path)
    return Raw(200, [*pieces[:count], f"data: {unparsed(MARK)}\n\n".encode()])


@pytest.mark.parametrize("path", [CHAT, TEXT, "/completion"])
@pytest.mark.parametrize("stream", [True, False])
def test_a_reply_goes_on_after_a_stray_byte(api, path, stream):
    api.backend.script.tokens = [("content", text) for text in ("a", "b", MARK, "c")]
    arm(api, stray_after(api, path, 4 if path == CHAT else 3))
    response = api.post(path, stream=stream, **ASK.get(path, ASK[TEXT]))
    assert "".join(re.findall(r'"(?:content|text)":"([^"]*)"', response.text)) == f"ab{MARK}c"
    record = api.record(response)
    assert (record.status, record.failovers) == (200, 0)
    assert (record.prompt_tokens, record.generated_tokens) == (PROMPT_TOKENS, 4)
    assert not any(api.backend.avoided)


def test_stray_bytes_that_cannot_be_passed_are_named(api):
    no_prefill = Raw(400, [b'{"error": {"message": "prefill is incompatible with thinking"}}'])
    stray = stray_after(api, CHAT, 4)
    for steps, settings in (([stray, no_prefill], {}), ([stray] * 17, {}), ([stray], {"n": 2})):
        arm(api, *steps)
        error = api.events(CHAT, **ASK[CHAT], **settings)[-1]["error"]
        assert error["code"] == "engine_error" and "not UTF-8" in error["message"]
        assert len(api.backend.calls) == len(steps)


@pytest.mark.parametrize(
    "reply", [unparsed("<tool_call> grammar must be"), "Unexpected empty grammar stack after a"]
)
def test_what_the_model_wrote_is_not_the_clients_mistake(api, reply):
    arm(api, Raw(500, [reply.encode()]))
    assert error_of(api.post(CHAT, **ASK[CHAT]), 500)["code"] == "engine_error"


def test_one_death_seen_twice_counts_once(api, monkeypatch):
    monkeypatch.setattr("serve_app.api.request.retry.DYING_S", 600)
    again = EngineLost("connection reset")
    again.replica = "r0"
    arm(api, Cut(0), again)
    assert api.record(api.post(CHAT, **ASK[CHAT])).failovers == 1
    assert len(api.backend.calls) == 3


def test_progress_does_not_buy_unlimited_attempts(api):
    arm(api, *[Cut(3, events=True)] * 9)
    assert api.events(CHAT, **ASK[CHAT])[-1]["error"]["code"] == "failover_exhausted"
    assert len(api.backend.calls) == 5


def test_restarts_are_waited_out_uncounted_until_the_queue_times_out(serve):
    api = serve(model(queue_timeout_s=500))
    arm(api, *[restarting() for _ in range(4)])
    record = api.record(api.post(CHAT, **ASK[CHAT]))
    assert record.failovers == 0
    timeouts = [call.timeout_s for call in api.backend.calls]
    assert timeouts == sorted(timeouts, reverse=True)
    assert len(timeouts) == 5
    assert 500 - record.duration_s <= timeouts[0] <= 500

    api = serve(model(queue_timeout_s=0.1))
    arm(api, *[restarting() for _ in range(99)])
    error = error_of(api.post(CHAT, **ASK[CHAT]), 503)
    assert error["code"] == "queue_timeout"
    assert "is restarting" in error["message"]


def test_a_continuation_that_fills_the_context_ends_as_length(api):
    full = b'{"error":{"code":400,"message":"x","n_prompt_tokens":9,"n_ctx":9}}'
    arm(api, Cut(4, events=True), Raw(400, [full]))
    stream = api.stream(CHAT, **ASK[CHAT])
    assert (stream.text(), stream.finish(), stream.usage["completion_tokens"]) == (
        " ha",
        "length",
        2,
    )


def test_no_replica_for_the_continuation_is_one_error(api):
    arm(api, Cut(4, events=True), Unavailable("no room"))
    assert api.events(CHAT, **ASK[CHAT])[-1]["error"]["message"] == "no room"


def test_an_engine_error_in_mid_stream_is_one_error_event_in_each_dialect(api):
    pieces = api.backend.script.recite(CHAT)
    failure = b'data: {"error":{"code":500,"message":"Compute error.","type":"server_error"}}\n\n'
    broken = Raw(200, [b"".join([*pieces[:4], failure, *pieces[4:]])])
    arm(api, *[broken] * 4)
    *chunks, last = api.events(CHAT, **ASK[CHAT])
    assert (len(chunks), last["error"]["code"]) == (3, "engine_error")
    with pytest.raises(openai.APIError, match="Compute error"):
        list(api.openai.chat.completions.create(model="m", stream=True, **ASK[CHAT]))
    with pytest.raises(openai.APIError, match="Compute error"):
        list(api.openai.responses.create(model="m", input="go", stream=True))
    with pytest.raises(anthropic.APIError, match="Compute error"):
        list(api.anthropic.messages.create(model="m", max_tokens=9, stream=True, **ASK[CHAT]))
    api.wait_until_idle()
    assert [(r.status, r.code) for r in api.records] == [(500, "engine_error")] * 4


def withholding(api):
    """A reply that reaches its limit of three tokens, of which the last is never sent."""
    api.backend.script.tokens = [("content", text) for text in ("a", "b", "")]
    return {"prompt": "go", "max_tokens": 3, "stop": "c!"}


def test_withheld_text_waits_only_briefly_for_a_slot(api):
    ask = withholding(api)
    arm(api, api.backend.script.tokens, Unavailable("no slot", code="queue_timeout"))
    response = api.post(TEXT, **ask)
    assert response.json()["choices"][0]["text"] == "ab"
    first, second = api.backend.calls
    assert second.timeout_s <= 1 < first.timeout_s
    assert (api.record(response).replica, api.record(response).generated_tokens) == ("r0", 3)


@pytest.mark.parametrize("other_limit", ["n_indent", "t_max_predict_ms"])
def test_nothing_is_added_to_a_reply_that_another_limit_may_have_ended(api, other_limit):
    assert api.post(TEXT, **withholding(api), **{other_limit: 4}).status_code == 200
    assert len(api.backend.calls) == 1
