import asyncio
import os
from types import SimpleNamespace

import pytest

from serve_app.engine.calls import json_object
from serve_app.engine.process.client import Exchange
from serve_app.engine.prompt_cache.kv_store import KvStoreClient
from serve_app.engine.prompt_cache.slot_manager import SlotManager
from tests.support.engines import (
    ask,
    cached,
    chat,
    fake_binary,
    make_plan,
    post,
    raw,
    running,
    until,
    until_working,
)


@pytest.fixture(scope="module")
def fake(tmp_path_factory):
    return fake_binary(tmp_path_factory.mktemp("fake"))


@pytest.fixture
def serve(fake, tmp_path):
    return lambda **config: running(make_plan(fake, **{"kv_store": str(tmp_path)} | config))


@pytest.fixture
def entries(tmp_path):
    return lambda: list(tmp_path.glob("*/*.kv"))


def document(name):
    return f"{name} " * 300


def follow_up(name, **options):
    return chat(document(name), "t0 t1 ", "and then?", **options)


async def test_a_conversation_is_saved_before_its_slot_is_reused(serve, entries):
    async with serve(slots=1) as supervisor:
        await ask(supervisor, chat("too short to keep"))
        await ask(supervisor, chat(document("a"), stream=True))
        await ask(supervisor, follow_up("a"))
        assert not entries(), "a follow-up in its own slot needs no store"
        await ask(supervisor, chat(document("b")))
        assert await cached(supervisor, follow_up("a", stream=True)) > 300
    assert len(entries()) == 2


async def test_interleaved_conversations_keep_their_slots(serve, entries):
    async with serve(slots=3) as supervisor:
        for name in "abc":
            await ask(supervisor, chat(document(name), system="Be brief."))
        for name in "bca":
            assert await cached(supervisor, follow_up(name, system="Be brief.")) > 300
        assert not entries()


@pytest.mark.parametrize("processed", [0, 128])
async def test_a_prompt_that_was_hung_up_on_comes_back_to_its_slot(fake, tmp_path, processed):
    plan = make_plan(fake, slots=3, kv_store=str(tmp_path))
    store, call = KvStoreClient(plan, b"model"), chat(document("a"))
    manager, request = (
        SlotManager(SimpleNamespace(plan=plan, folder=tmp_path), store),
        json_object(call.body),
    )
    first = await manager.assign(call, request, cut := Exchange())
    cut.tail = b'\ndata: {"prompt_progress":{"processed":%d}}\n\n' % processed
    cut.close()
    assert (await manager.assign(call, request, Exchange())).slot == first.slot
    await store.close()


async def test_another_question_on_the_same_document_is_restored(serve):
    async with serve() as supervisor:
        await ask(supervisor, chat("one", "t0 t1 ", "two", system=document("a")))
    async with serve() as supervisor:
        assert await cached(supervisor, chat("other", system=document("a"))) >= 300


async def test_a_refused_call_does_not_inherit_the_slot(serve, entries):
    async with serve(slots=1) as supervisor:
        await ask(supervisor, chat(document("a"), call={"tenant": "ann"}))
        assert (await raw(supervisor, chat(document("b") * 9, call={"tenant": "bob"})))[0] == 400
    assert len(entries()) == 1


async def test_nothing_is_lost_to_or_saved_from_a_call_whose_slots_the_engine_picks(serve, entries):
    async with serve(slots=3, engine_args="--fake-tps 100") as supervisor:
        await ask(supervisor, chat(document("a")))
        wide = chat(document("b"), max_tokens=700, call={"slots": 2})
        task = asyncio.create_task(ask(supervisor, wide))
        await until_working(supervisor, 1)
        await ask(supervisor, chat(document("c")))
        assert not task.done(), "an assigned call goes round the busy slot"
        task.cancel()
    assert len(entries()) == 1
    async with serve(slots=3, engine_args="--fake-tps 100") as supervisor:
        assert await cached(supervisor, follow_up("a")) > 300


async def test_useless_entries_are_dropped_and_the_store_is_suspended(serve, entries, caplog):
    async with serve(engine_args="--fake-forget") as supervisor:
        for name in "abc":
            await ask(supervisor, chat(document(name)))
    assert len(entries()) == 3
    async with serve(engine_args="--fake-forget") as supervisor:
        for name in "abc":
            assert await cached(supervisor, follow_up(name)) == 0
    await until(lambda: not entries())
    assert "reuses nothing" in caplog.text


async def test_an_entry_that_is_slower_to_read_than_to_recompute_is_left(serve, entries):
    async with serve() as supervisor:
        await ask(supervisor, chat(document("a")))
    (entry,) = entries()
    os.truncate(entry, 2**30)
    async with serve() as supervisor:
        assert await cached(supervisor, follow_up("a")) < 5
        assert entry.exists(), "had it been read, it would have been removed as damaged"


async def test_a_store_that_cannot_be_written_costs_only_a_warning(serve, tmp_path, caplog):
    (tmp_path / "file").touch()
    async with serve(slots=1, kv_store=str(tmp_path / "file" / "kv")) as supervisor:
        for name in "aba":
            await ask(supervisor, chat(document(name)))
    assert "prompts are recomputed" in caplog.text


async def test_a_hanging_store_does_not_hold_a_call(serve, tmp_path):
    async with serve() as supervisor:
        await ask(supervisor, chat(document("a")))
    (reference,) = tmp_path.glob("*/*.ref")
    reference.unlink()
    os.mkfifo(reference)
    async with serve() as supervisor:
        assert await cached(supervisor, follow_up("a")) < 5
        os.close(os.open(reference, os.O_WRONLY | os.O_NONBLOCK))


async def test_warmup_prompts_beyond_the_slots_come_from_the_store_for_any_tenant(serve):
    async with serve(slots=2, warmup=[document(name) for name in "abc"]) as supervisor:
        for name in "abca":
            call = chat("hi", system=document(name), call={"tenant": name})
            assert await cached(supervisor, call) >= 300


@pytest.mark.parametrize("ending", ["", 'data: {"error":{"code":500}}\n\n'])
async def test_a_prompt_that_was_only_partly_read_is_not_saved(serve, entries, ending):
    progress = 'data: {"timings":{"cache_n":0,"prompt_n":290},"prompt_progress":{}}\n\n'
    async with serve(slots=1) as supervisor:
        await ask(supervisor, chat(document("a")))
        plan = [{"status": 200, "chunks": [progress, progress, ending]}]
        await ask(supervisor, post("/fake", {"plan": plan}, slots=0))
        await raw(supervisor, chat(document("b"), stream=True))
    assert len(entries()) == 1
