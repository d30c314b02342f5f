"""Long prompts beside a stream, on a supervised fake engine whose batch takes over a second."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import pytest

from serve_app.engine.scheduling import policy, slot_queue
from tests.support import fake_engine
from tests.support.api_clients import CHAT, TEXT, error_of, user
from tests.support.engines import ask, chat, fake_binary, make_plan, running, until
from tests.support.local_api import EngineBackend, serving
from tests.support.waiting import soon

FLAGS = "--fake-prompt-tps 2000 --batch-size 200"


def words(name, count):
    return f"{name} begins " + "word " * (count - 2)


@pytest.fixture(scope="module")
def binary(tmp_path_factory):
    return fake_binary(tmp_path_factory.mktemp("engine"))


@pytest.fixture(autouse=True)
def short_gaps(monkeypatch):
    """Every batch is too long, and every piece is the smallest."""
    monkeypatch.setattr(slot_queue, "GAP_S", 0)
    monkeypatch.setattr(policy, "_PIECE_S", 0)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as pool:
        yield pool


@pytest.fixture(params=["plain", "kv_store"])
def start(request, binary, tmp_path, pool):
    store = {"kv_store": str(tmp_path / "kv")} if request.param == "kv_store" else {}
    (weights := tmp_path / "m.gguf").touch()
    with ExitStack() as stack:

        def start(slots=3):
            backend = stack.enter_context(closing(EngineBackend(binary)))
            backend.add("m", weights, context=4096, slots=slots, engine_args=FLAGS, **store)
            return stack.enter_context(serving(backend, model="m"))

        yield start


def sends(api, name):
    """How often the engine has begun a prompt with this name."""
    prompts = fake_engine.inspect(api.backend.snapshot("m").pid)["prompts"]
    return sum(f"{name} begins" in prompt for prompt in prompts)


@contextmanager
def streaming(api):
    with api.open(CHAT, messages=user("FAKE:hold"), max_tokens=20) as response:
        lines = response.iter_lines()
        next(line for line in lines if "t7" in line)
        yield


def used(reply):
    return reply.usage.prompt_tokens, reply.usage.prompt_tokens_details.cached_tokens


def test_a_prompt_is_cut_only_beside_a_stream_and_its_usage_is_the_same(start):
    api = start()
    alone = api.whole(CHAT, messages=user(words("alone", 800)), max_tokens=2)
    with streaming(api):
        cut = api.whole(CHAT, messages=user(words("cut", 800)), max_tokens=2)
    assert (sends(api, "alone"), sends(api, "cut")) == (1, 10)
    assert cut.timings["prompt_n"] < 2 * policy.SMALLEST_PIECE
    assert used(cut)[0] == used(alone)[0] == 802 and used(cut)[1] <= 1
    assert cut.choices[0].message.content == "t0 t1 "


def test_a_follow_up_keeps_its_cache_and_only_a_long_new_part_is_cut(start):
    api, turns = start(), user(words("talk", 800))
    api.whole(CHAT, messages=turns, max_tokens=300)
    turns += [{"role": "assistant", "content": "".join(f"t{n} " for n in range(300))}]
    with streaming(api):
        short = api.whole(CHAT, messages=turns + user("Why?"), max_tokens=2)
        assert (used(short), sends(api, "talk")) == ((1105, 1102), 2)
        long = api.whole(CHAT, messages=turns + user(words("more", 400)), max_tokens=2)
        assert (used(long), sends(api, "talk")) == ((1504, 1103), 2 + 5)


def test_a_prompt_that_may_be_cached_is_cut_once_the_engine_has_said_that_it_is_not(start):
    api = start()
    with streaming(api):
        reply = api.whole(TEXT, prompt=words("text", 1200), max_tokens=2)
    assert (used(reply), reply.choices[0].text) == ((1200, 0), "t0 t1 ")
    assert sends(api, "text") > 5 and len(api.backend.calls) == 2
    assert api.records[0].failovers == 0


def test_a_prompt_that_is_too_long_is_refused_before_any_piece(start):
    api = start()
    with streaming(api):
        response = api.post(CHAT, messages=user(words("huge", 5000)))
    assert (error_of(response, 400)["code"], sends(api, "huge")) == ("context_length_exceeded", 0)


@pytest.mark.parametrize("slots", [2, 3], ids=["it loses its slot", "it keeps its slot"])
def test_a_short_request_passes_between_two_pieces(start, pool, slots):
    api, batch = start(slots), {"x-drover-priority": "batch"}
    with streaming(api):
        long = pool.submit(
            api.whole, CHAT, headers=batch, messages=user(words("long", 3000)), max_tokens=2
        )
        soon(lambda: sends(api, "long") > 2)
        assert api.whole(CHAT, messages=user("Hi"), max_tokens=2).choices
        assert not long.done()
        assert (used(long.result())[0], long.result().choices[0].message.content) == (
            3002,
            "t0 t1 ",
        )
        assert used(long.result())[1] <= 1
    api.wait_until_idle()
    assert [record.failovers for record in api.records] == [0] * 3
    soon(lambda: api.backend.snapshot("m").busy == 0)


@pytest.mark.parametrize("store", [False, True])
async def test_leaving_at_any_step_frees_the_slot(binary, store, tmp_path):
    kv_store = str(tmp_path) if store else None
    plan = make_plan(binary, slots=2, context=4096, engine_args=FLAGS, kv_store=kv_store)
    fields = {"stream": True, "return_progress": True, "call": {"streamed": True, "rereads": True}}
    stream = chat("FAKE:hold", max_tokens=20, **fields)
    async with running(plan) as supervisor, supervisor.call(stream):
        for steps in range(60):
            # A text that was seen before is sent whole, and then hung up on.
            text = words(f"n{steps // 2}", 3000)
            call = asyncio.create_task(ask(supervisor, chat(text, **fields)))
            for _ in range(steps):
                await asyncio.sleep(0.0005)
            call.cancel()
            await asyncio.wait([call])
            assert call.cancelled()
            await until(lambda: supervisor.snapshot().busy == 1)
        assert supervisor.snapshot().restarts == 0


def test_a_lone_prompt_that_others_may_join_is_cut_into_whole_batches(start):
    api, batch_work = start(), {"x-drover-priority": "batch"}
    reply = api.post(CHAT, batch_work, messages=user(words("lone", 800)), max_tokens=2).json()
    assert (sends(api, "lone"), reply["usage"]["prompt_tokens"]) == (4, 802)
