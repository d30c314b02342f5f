"""Heavy and short work on one supervised fake engine, which counts: "t0 t1 t2 "."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import pytest

from serve_app.api.generation import failover
from serve_app.engine.scheduling import scheduled_call
from serve_app.errors import Unavailable
from tests.support import fake_engine
from tests.support.api_clients import CHAT, TEXT, error_of, user
from tests.support.engines import fake_binary
from tests.support.fake_script import Raw
from tests.support.local_api import EngineBackend, model, serving
from tests.support.waiting import soon

BATCH = {"x-drover-priority": "batch"}
HELD = {"messages": user("FAKE:hold"), "max_tokens": 20}
COUNTED = "".join(f"t{n} " for n in range(20))
JSON = {"response_format": {"type": "json_object"}}
KEYS = "keys: [{name: a, key: a}, {name: b, key: b}, {name: c, key: c, weight: 3}]"


@pytest.fixture(scope="module")
def binary(tmp_path_factory):
    return fake_binary(tmp_path_factory.mktemp("engine"))


@pytest.fixture
def pool():
    with ThreadPoolExecutor(32) as pool:
        yield pool


@pytest.fixture
def engine_api(binary, tmp_path, monkeypatch, pool):
    monkeypatch.setattr(scheduled_call, "_TURN_S", 0)
    monkeypatch.setattr(scheduled_call, "_TURN_OVER_REREADING", 0)
    with ExitStack() as stack:

        def start(keys=False, **settings):
            backend = stack.enter_context(closing(EngineBackend(binary)))
            (weights := tmp_path / "m.gguf").touch()
            backend.add("m", weights, **{"slots": 1} | settings)
            (tmp_path / "keys").write_text(KEYS)
            access = {"api_keys_file": str(tmp_path / "keys"), "key": "a"} if keys else {}
            return stack.enter_context(serving(backend, model="m", **access))

        yield start


def state(api):
    return api.backend.snapshot("m")


def prompts(api):
    return fake_engine.inspect(state(api).pid)["prompts"]


def until_begun(api, count):
    """Not counting the warm-up."""
    soon(lambda: len(prompts(api)) > count)


@contextmanager
def released_afterwards(api):
    try:
        yield
    finally:
        fake_engine.release(state(api).pid)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, TEXT])
def test_batch_work_is_paused_and_goes_on_with_nothing_lost(engine_api, pool, path, stream):
    api = engine_api()
    ask = HELD if path == CHAT else {"prompt": "FAKE:hold ", "max_tokens": 20}
    batch = pool.submit(api.stream if stream else api.whole, path, headers=BATCH, **ask)
    with released_afterwards(api):
        until_begun(api, 1)
        assert api.whole(CHAT, messages=user("Hi"), max_tokens=2).choices
        assert not batch.done()
    reply = batch.result()
    if stream:
        text, usage = reply.text(), reply.usage
    else:
        (choice,), usage = reply.choices, reply.usage.model_dump()
        text = choice.message.content if path == CHAT else choice.text
    assert text == COUNTED
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (3 if path == CHAT else 1, 20)
    api.wait_until_idle()
    assert [record.failovers for record in api.records] == [0, 0]
    assert [call.resumed for call in api.backend.calls] == [False, False, True]
    assert (state(api).busy, state(api).queued, state(api).unread_tokens) == (0, 0, 0)


@pytest.mark.parametrize("engine_dies", [False, True])
def test_work_that_was_paused_outlasts_the_queue_timeout(engine_api, pool, engine_dies):
    api = engine_api(queue_timeout_s=5 if engine_dies else 0.5)
    batch = pool.submit(api.whole, CHAT, headers=BATCH, **HELD)
    with released_afterwards(api):
        until_begun(api, 1)
        live = pool.submit(api.whole, CHAT, **HELD)
        soon(lambda: len(api.backend.calls) == 3)
        assert api.post(CHAT, BATCH, **HELD).json()["error"]["code"] == "queue_timeout"
        if engine_dies:
            killed = state(api).pid
            api.backend.kill("m")
            soon(lambda: state(api).state == "ready" and state(api).pid not in (None, killed))
    assert {each.result().choices[0].message.content for each in (batch, live)} == {COUNTED}


@pytest.mark.parametrize(("more", "flags"), [(JSON, ""), ({"seed": 1}, ""), ({}, "--fake-trim")])
def test_a_batch_reply_that_cannot_be_continued_starts_again_but_not_for_ever(
    engine_api, pool, monkeypatch, more, flags
):
    monkeypatch.setattr(failover, "MAX_DISCARDS", 1)
    api = engine_api(engine_args=flags)
    batch = pool.submit(api.whole, CHAT, headers=BATCH, **HELD | more)
    with released_afterwards(api):
        until_begun(api, 1)
        api.whole(CHAT, messages=user("Hi"), max_tokens=2)
        until_begun(api, 3)
        assert prompts(api)[3] == prompts(api)[1]
        second = pool.submit(api.whole, CHAT, messages=user("Hi"), max_tokens=2)
        soon(lambda: state(api).queued)
    assert second.result().choices
    reply = batch.result()
    assert (reply.choices[0].message.content, reply.usage.completion_tokens) == (COUNTED, 20)
    assert [call.restarts for call in api.backend.calls] == [True, False, False, False]


def test_a_stream_that_cannot_be_continued_is_left_alone(engine_api, pool):
    api = engine_api()
    batch = pool.submit(api.stream, CHAT, headers=BATCH, **HELD | JSON)
    with released_afterwards(api):
        until_begun(api, 1)
        live = pool.submit(api.whole, CHAT, messages=user("Hi"))
        soon(lambda: state(api).queued)
    assert batch.result().text() == COUNTED and live.result().choices
    assert len(api.backend.calls) == 2


def test_a_reply_is_not_paused_once_it_is_inside_a_tool_call(engine_api, pool):
    api = engine_api(engine_args="--fake-functions")
    api.whole(CHAT, headers=BATCH, messages=user("Hi"))  # The template is tested on the first call.
    call = '{"index":0,"id":"c","type":"function","function":{"name":"f","arguments":"{}"}}'
    deltas = [*['{"content":"a"}'] * 5, f'{{"tool_calls":[{call}]}}']
    events = "".join(f'data: {{"choices":[{{"index":0,"delta":{d}}}]}}\n\n' for d in deltas)
    end = 'data: {"choices":[{"index":0,"delta":{},"finish_reason":"tool_calls"}]}\n\n'
    cut = events.index("_calls")
    chunks = [events[:cut], events[cut:], None, end]
    fake_engine.script(state(api).pid, plan=[{"status": 200, "chunks": chunks}])
    tools = [{"type": "function", "function": {"name": "f"}}]
    with api.open(CHAT, BATCH, messages=user("Hi"), tools=tools) as response:
        lines = response.iter_lines()
        next(line for line in lines if "tool_calls" in line)
        live = pool.submit(api.whole, CHAT, messages=user("Hi"))
        soon(lambda: state(api).queued)
        fake_engine.script(state(api).pid, released=[0])
        assert '"finish_reason":"tool_calls"' in "".join(lines)
    assert live.result().choices and len(api.backend.calls) == 3


def test_a_flood_of_more_than_a_replica_accepts_does_not_hide_another_key(engine_api, pool):
    api = engine_api(keys=True, slots=2)
    flood = [pool.submit(api.stream, CHAT, **HELD) for _ in range(12)]
    with released_afterwards(api):
        soon(lambda: api.open_requests() == 12 and state(api).queued == 2)
        for key in "bcb":
            assert api.as_key(key).whole(CHAT, messages=user("Hi"), max_tokens=2).choices
        assert not any(each.done() for each in flood)
    assert {each.result().text() for each in flood} == {COUNTED}
    assert {(call.key, call.weight) for call in api.backend.calls} == {("a", 1), ("b", 1), ("c", 3)}


def test_with_no_keys_nothing_is_held_or_may_be_paused_while_it_writes(engine_api, pool):
    api = engine_api()
    flood = [pool.submit(api.stream, CHAT, **HELD) for _ in range(6)]
    with released_afterwards(api):
        soon(lambda: len(api.backend.calls) == 6)
    assert {each.result().text() for each in flood} == {COUNTED}
    assert not any(call.continues or call.restarts for call in api.backend.calls)


@pytest.mark.parametrize("stored", [False, True])
def test_a_short_request_passes_a_long_prompt_which_is_read_only_once(
    engine_api, pool, tmp_path, stored
):
    store = {"kv_store": str(tmp_path / "kv")} if stored else {}
    flags = "--fake-prompt-tps 500 --batch-size 32"
    api = engine_api(slots=2, context=4096, engine_args=flags, **store)
    long = pool.submit(api.whole, TEXT, prompt="word " * 1500, max_tokens=2)
    soon(lambda: len(prompts(api)) > 1 and 0 < state(api).unread_tokens < 1050)
    assert api.whole(CHAT, messages=user("Hi"), max_tokens=2).choices
    assert not long.done()
    reply = long.result()
    assert [prompt[:2] for prompt in prompts(api)[1:]] == ["wo", "<u", "wo"]
    assert reply.timings["cache_n"] >= 400
    assert (reply.usage.prompt_tokens, reply.usage.prompt_tokens_details.cached_tokens) == (1500, 0)
    assert (reply.choices[0].text, len(api.backend.calls)) == ("t0 t1 ", 2)


def test_a_large_embedding_request_keeps_every_replica_busy_and_its_order(serve, pool):
    api = serve(model(task="embed", slots=2, replicas=3))
    api.backend.script.hold = True
    texts = [f"{n:0>2048}" for n in range(20)]
    pair = {"data": [{"index": 1, "embedding": [1]}, {"index": 0, "embedding": [0]}]}
    reply = json.dumps(pair | {"usage": {"prompt_tokens": 3}})
    api.backend.script.plan = [Raw(200, [reply]) for _ in range(10)]
    large = pool.submit(api.post, "/v1/embeddings", input=texts)
    soon(lambda: api.backend.running == 6)
    api.backend.script.released.append(4)
    soon(lambda: len(api.backend.calls) == 7)
    api.backend.script.hold = False
    found = large.result().json()
    assert [text for body in api.backend.bodies() for text in body["input"]] == texts
    assert [(row["index"], *row["embedding"]) for row in found["data"]] == [
        (n, n % 2) for n in range(20)
    ]
    assert found["usage"]["prompt_tokens"] == 30


def test_a_piece_that_fails_stops_the_others(serve):
    api = serve(model(task="embed", slots=2, replicas=2))
    api.backend.script.plan = [Raw(200, [None]) for _ in range(3)]
    api.backend.errors = [None, None, None, Unavailable("no room")]
    response = api.post("/v1/embeddings", input=["a" * 4096] * 20)
    assert error_of(response, 503)["message"] == "no room"
    assert (len(api.backend.calls), api.backend.running) == (4, 0)


@pytest.mark.parametrize(
    ("path", "ask", "rereads", "continues"),
    [
        (CHAT, {"messages": user("Hi")}, True, True),
        (CHAT, {"messages": user("Hi"), "thinking_budget_tokens": 10}, True, False),
        (TEXT, {"prompt": "a", "suffix": "b"}, True, False),
        (TEXT, {"prompt": ["a", "b"]}, False, False),
    ],
)
def test_only_what_a_pause_would_not_change_may_be_paused(serve, path, ask, rereads, continues):
    api = serve(model(slots=1, facts={"infill": True}))
    api.post(path, BATCH, **ask)
    call = api.backend.calls[0]
    assert (call.rereads, call.continues) == (rereads, continues)
