import json
from dataclasses import replace

import pytest

from serve_app.engine.process.client import Exchange
from serve_app.engine.scheduling.policy import Job, Stage
from serve_app.engine.stalls.blame import (
    Observed,
    Phase,
    Speed,
    costly_fields,
    lone_thread_s,
    suspects,
)
from serve_app.engine.stalls.detector import _Sent
from tests.support.engines import chat

NEW = Speed(token_s=0.005, batch=512, answers_while_computing=True, cache_bytes=2**29)
OLD = replace(NEW, answers_while_computing=False)
PLAIN = Observed(Phase.WRITING)


def costly(phase=Phase.WRITING, **fields):
    return Observed(phase, costly=True, **fields)


def blamed(*calls, speed=NEW, stuck_s=6):
    """The places of the suspects among the calls."""
    found = suspects(calls, speed, stuck_s, sum(not call.gone for call in calls))
    return [calls.index(call) for call in found]


def test_the_one_costly_call_is_blamed_once_others_have_waited_for_seconds():
    assert blamed(PLAIN, costly(), stuck_s=2.9) == []
    assert blamed(PLAIN, costly(), stuck_s=3) == [1]
    assert blamed(PLAIN, costly(), speed=OLD) == [1]


def test_nobody_is_blamed_without_a_costly_call():
    assert blamed(PLAIN, Observed(Phase.FIRST_TOKEN), stuck_s=1e6) == []


def test_a_call_that_holds_up_nobody_gets_longer():
    call = costly()
    assert blamed(call, stuck_s=19) == blamed(costly(gone=True), stuck_s=19) == []
    assert blamed(call, stuck_s=20) == [0]
    assert suspects([call], NEW, 3, open_calls=2) == [call], "a queued call waits too"
    assert blamed(costly(gone=True), PLAIN) == [0]


def test_among_several_only_evidence_singles_one_out():
    assert blamed(costly(), costly(Phase.FIRST_TOKEN), costly(Phase.SENT)) == [1]
    assert blamed(costly(), costly(Phase.READING, unread=513)) == [0]
    assert blamed(costly(), costly(Phase.READING, unread=512)) == [0, 1]
    assert blamed(costly(), PLAIN, costly(Phase.SENT)) == [0, 2]
    assert blamed(costly(), costly(gone=True)) == [0, 1]


LONG = Observed(Phase.READING, unread=9000)


@pytest.mark.parametrize(
    ("other", "speed", "takes_s"),
    [
        pytest.param(PLAIN, replace(OLD, token_s=0.5), 30, id="a 70B model's step on a CPU"),
        pytest.param(LONG, OLD, 15, id="a batch"),
        pytest.param(replace(LONG, depth=100_000), OLD, 300, id="a batch deep in the context"),
        pytest.param(replace(PLAIN, depth=8000), replace(OLD, one_thread=True), 20, id="one core"),
        pytest.param(LONG, replace(OLD, recent_token_s=0.1), 200, id="an engine that has slowed"),
        pytest.param(LONG, replace(NEW, gpu=True), 15, id="waiting for a GPU"),
        pytest.param(PLAIN, replace(NEW, speculates=True, token_s=0.5), 30, id="a draft"),
        pytest.param(replace(LONG, media=True), NEW, 1000, id="an image"),
        pytest.param(PLAIN, replace(NEW, saving_bytes=2**33), 30, id="a slot save"),
        pytest.param(Observed(Phase.SENT), replace(NEW, gpu=True), 12, id="the prompt cache"),
        pytest.param(PLAIN, replace(OLD, cold=True), 50, id="the first call after a wake"),
        pytest.param(PLAIN, replace(OLD, gpu=True), 12, id="a new GPU kernel"),
    ],
)
def test_slow_work_is_no_stall(other, speed, takes_s):
    assert blamed(costly(), other, speed=speed, stuck_s=takes_s) == []
    assert blamed(costly(), PLAIN, stuck_s=takes_s) == [0]


def test_a_batch_explains_nothing_where_the_engine_answers_during_one():
    assert blamed(costly(), LONG, speed=replace(NEW, token_s=0.5, cold=True), stuck_s=3) == [0]


def test_only_a_thread_that_runs_alone_counts():
    assert lone_thread_s([0.5, 0.02, 0]) == 0.5
    assert lone_thread_s([0.5, 0.2]) == lone_thread_s([]) == 0


@pytest.mark.parametrize(
    ("body", "names"),
    [
        ({"grammar": "root ::= x", "dry_multiplier": 0.8}, ("grammar", "dry_multiplier")),
        ({"tools": [{}], "response_format": {"type": "json_object"}}, ("response_format", "tools")),
        ({"tools": [], "dry_multiplier": 0.0, "response_format": {"type": "text"}}, ()),
        ({"messages": [{"tools": [1], "content": '"grammar": 1'}]}, ()),
        (["grammar"], ()),
    ],
)
def test_costly_fields(body, names):
    assert costly_fields(json.dumps(body).encode()) == names


def test_a_prompt_that_reports_no_progress_may_have_ended_in_the_same_batch():
    def observed(status, **fields):
        call = chat("Hi", call={"streamed": True, "rereads": True}, **fields)
        job, exchange = Job(call.flow, 1, 1, stage=Stage.READING, begun=bool(status)), Exchange()
        exchange.status = status
        return _Sent(call, job, exchange, 0).observed(4096)

    agent = observed(200, tools=[{}], return_progress=True)
    short = observed(0, grammar="root ::= .")
    not_begun = observed(0, tools=[{}], return_progress=True)
    speed = Speed(0.01, 512, answers_while_computing=True)
    assert suspects([agent, short, not_begun], speed, 99, 3) == [agent, short]
