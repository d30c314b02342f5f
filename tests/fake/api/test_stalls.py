"""Requests that keep a supervised fake engine's loop busy."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from serve_app.api.request import retry
from serve_app.engine.stalls import blame, detector
from serve_app.errors import EngineLost, Interrupted, Suspected
from tests.support import fake_engine
from tests.support.api_clients import CHAT, error_of, user
from tests.support.engines import ask, chat, fake_binary, make_plan, running, until_working
from tests.support.local_api import EngineBackend, serving
from tests.support.waiting import soon

JSON = {"response_format": {"type": "json_object"}}
COSTLY = {"messages": user("FAKE:burn=99")} | JSON
SLOW = {"messages": user("Count"), "max_tokens": 100}
COUNTED = "".join(f"t{n} " for n in range(100))


@pytest.fixture(scope="module")
def binary(tmp_path_factory):
    return fake_binary(tmp_path_factory.mktemp("engine"))


@pytest.fixture(autouse=True)
def short_limits(monkeypatch):
    monkeypatch.setattr(detector, "_TICK_S", 0.05)
    monkeypatch.setattr(blame, "SHARED_S", 0.3)
    monkeypatch.setattr(blame, "ALONE_S", 0.6)


@pytest.fixture
def api(binary, tmp_path):
    (weights := tmp_path / "m.gguf").touch()
    with closing(EngineBackend(binary)) as backend:
        backend.add("m", weights, prompt_cache=0, engine_args="--fake-tps 100")
        with serving(backend, model="m") as api:
            yield api


@pytest.fixture
def pool(api):
    with ThreadPoolExecutor(8) as pool:
        yield pool


def state(api):
    return api.backend.snapshot("m")


def restarts(api):
    soon(lambda: state(api).state == "ready")
    return state(api).restarts


def until_begun(api, count):
    soon(lambda: len(fake_engine.inspect(state(api).pid)["prompts"]) > count)


def test_the_culprit_fails_alone_and_is_not_sent_again(api, pool):
    stream, whole = pool.submit(api.stream, CHAT, **SLOW), pool.submit(api.whole, CHAT, **SLOW)
    until_begun(api, 2)
    error = error_of(api.post(CHAT, **COSTLY), 400)
    assert error["code"] == "engine_stalled" and "Simplify its" in error["message"]
    assert stream.result().text() == whole.result().choices[0].message.content == COUNTED
    assert sum(b"FAKE:burn" in call.body for call in api.backend.calls) == 1
    assert restarts(api) == 1


def test_among_several_suspects_no_innocent_one_fails(api, pool):
    agents = [pool.submit(api.whole, CHAT, **SLOW | JSON) for _ in range(2)]
    until_begun(api, 2)
    assert error_of(api.post(CHAT, **COSTLY), 400)["code"] == "engine_stalled"
    assert [agent.result().choices[0].message.content for agent in agents] == [COUNTED] * 2
    assert restarts(api) == 2


async def test_a_culprit_whose_client_has_left_is_not_taken_for_another(binary):
    plan = make_plan(binary, prompt_cache=0, engine_args="--fake-tps 100")
    async with running(plan) as supervisor:
        agent = asyncio.create_task(ask(supervisor, chat("Count", max_tokens=900, **JSON)))
        await until_working(supervisor, 1)
        costly = chat("FAKE:burn=99", stream=True, return_progress=True, **JSON)
        async with supervisor.call(costly) as (_, body):
            await anext(body)
        with pytest.raises(Suspected):
            await agent


def test_stalls_are_not_failures_of_the_replica(api):
    for _ in range(2):
        assert error_of(api.post(CHAT, **COSTLY), 400)["code"] == "engine_stalled"
        assert state(api).failures == 0


def test_a_slow_step_with_no_costly_request_is_left_alone(api, pool):
    stream = pool.submit(api.stream, CHAT, **SLOW)
    assert api.whole(CHAT, messages=user("FAKE:burn=1.5")).choices
    assert (stream.result().text(), restarts(api)) == (COUNTED, 0)


def test_restarts_for_stalls_leave_a_request_its_retries_but_are_bounded(serve):
    api, stalls = serve(), [Interrupted("stalled") for _ in range(retry.MAX_INTERRUPTIONS)]
    api.backend.errors = [*stalls, EngineLost("lost"), EngineLost("lost")]
    response = api.post(CHAT, messages=user("Hi"))
    assert (response.status_code, api.record(response).failovers) == (200, len(stalls) + 2)
    api.backend.errors = stalls * 2
    assert error_of(api.post(CHAT, messages=user("Hi")), 503)["code"] == "failover_exhausted"
