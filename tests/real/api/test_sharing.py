"""Pausing on the real engine: nothing is lost or repeated, and the cache keeps what was read."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from serve_app.engine.scheduling import scheduled_call, slot_queue
from tests.support import shapes
from tests.support.api_clients import CHAT, TEXT, Streamed, events_in, user
from tests.support.local_api import EngineBackend, serving
from tests.support.waiting import soon

BATCH = {"x-drover-priority": "batch"}
COUNTED = "".join(f", {n}" for n in range(6, 40))
PREFILL = {"role": "assistant", "content": "1, 2, 3, 4, 5"}
ASK = {
    CHAT: {"messages": [*user("Count from 1 to 99."), PREFILL]},
    TEXT: {"prompt": "1, 2, 3, 4, 5"},
}
SMALL_WINDOW = "--override-kv gemma3.attention.sliding_window=int:32"


@pytest.fixture(autouse=True)
def short_turns(monkeypatch):
    monkeypatch.setattr(scheduled_call, "_TURN_S", 0)
    monkeypatch.setattr(slot_queue, "_TURN_S", 0)


@contextmanager
def served(engine, weights, **settings):
    with closing(EngineBackend(engine)) as backend:
        backend.add("m", weights, **settings)
        with serving(backend, model="m") as api:
            yield api


@pytest.fixture(scope="module")
def one_slot(each_engine, chat_gguf):
    with served(each_engine, chat_gguf, slots=1) as api:
        yield api


@pytest.mark.parametrize("path", [CHAT, TEXT])
def test_batch_work_gives_up_its_slot_and_goes_on_from_the_cache(one_slot, path):
    api, ask, events = one_slot, ASK[path] | {"temperature": 0}, []
    prompt_tokens = api.whole(path, **ask, max_tokens=1).usage.prompt_tokens
    with api.open(
        path, BATCH, **ask, max_tokens=40, stream_options={"include_usage": True}
    ) as response:
        for event in events_in(response.iter_lines()):
            events.append(event)
            if len(events) == 6:
                assert api.whole(TEXT, prompt="Once upon a time", max_tokens=1).choices
    stream = Streamed.of(events)
    # Each character of the count is one token.
    assert (stream.text(), stream.finish()) == (COUNTED[:40], "length")
    assert (stream.usage["prompt_tokens"], stream.usage["completion_tokens"]) == (prompt_tokens, 40)
    assert api.backend.calls[-1].resumed and api.record(response).failovers == 0
    assert stream.chunks[-1]["timings"]["prompt_n"] <= 2


@pytest.mark.parametrize(
    ("shape", "flags", "tokens", "stored"),
    [("dense", "", 350, False), ("sliding", SMALL_WINDOW, 400, True), ("hybrid", "", 1500, False)],
    ids=["dense", "sliding, with a kv_store", "hybrid"],
)
def test_a_short_request_passes_a_long_prompt_which_is_not_read_twice(
    engine, tmp_path, shape, flags, tokens, stored
):
    settings = {"slots": 2, "context": tokens + 100, "engine_args": f"-b 32 {flags}"}
    settings |= {"kv_store": str(tmp_path)} if stored else {}
    turns = user(" the" * tokens)
    with served(engine, shapes.path(shape), **settings) as api, ThreadPoolExecutor() as pool:
        long = pool.submit(api.whole, CHAT, messages=turns, max_tokens=1)
        soon(lambda: 0 < api.backend.snapshot("m").unread_tokens < 0.85 * tokens)
        assert api.whole(CHAT, messages=user("Hi"), max_tokens=1).choices
        assert not long.done()
        reply = long.result()
        assert reply.timings["cache_n"] > 0.15 * tokens
        assert reply.usage.prompt_tokens_details.cached_tokens < 40
        turns += [{"role": "assistant", "content": "Yes."}, *user("And then?")]
        assert api.whole(CHAT, messages=turns, max_tokens=1).timings["prompt_n"] < 60


def test_one_input_passes_a_large_embedding_request(api):
    texts = [f"{n} sheep " * 20 for n in range(120)]
    with ThreadPoolExecutor() as pool:
        before = len(api.backend.calls)
        large = pool.submit(api.openai.embeddings.create, model="embed", input=texts)
        soon(lambda: len(api.backend.calls) > before)
        (alone,) = api.openai.embeddings.create(model="embed", input=texts[110]).data
        assert not large.done()
    assert large.result().data[110].embedding == pytest.approx(alone.embedding, abs=0.01)
