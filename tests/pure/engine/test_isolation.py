import asyncio

from serve_app.engine.stalls.isolation import Isolation
from tests.support.engines import chat, post

TOOLS = {"tools": [{}]}
CALLS = {
    "agent": chat("a", **TOOLS),
    "first": chat("a", call={"suspected": 1}, **TOOLS),
    "second": chat("a", call={"suspected": 1}, **TOOLS),
    "later agent": chat("a", **TOOLS),
    "plain": chat("a"),
}


async def test_suspects_run_apart_from_costly_calls_and_hold_up_no_other():
    isolation, inside = Isolation(), set()

    async def run(name):
        async with isolation.admit(CALLS[name], 600):
            inside.add(name)
            await asyncio.Future()

    tasks = {name: asyncio.create_task(run(name)) for name in CALLS}
    for name in CALLS:
        for _ in range(5):
            await asyncio.sleep(0)
        assert inside == {name, "plain"}
        inside.remove(name)
        tasks[name].cancel()


async def test_the_wait_leaves_time_to_get_a_slot():
    isolation = Isolation()
    async with (
        isolation.admit(CALLS["agent"], 600) as none_s,
        isolation.admit(CALLS["first"], 0.02) as some_s,
    ):
        assert none_s == 0 < some_s


async def test_a_suspect_renders_and_tokenizes_without_waiting_for_replies():
    isolation, fields = Isolation(), {"slots": 0, "suspected": 1}

    async def enter(call):
        async with isolation.admit(call, 600):
            pass

    async def is_held(call):
        task = asyncio.create_task(enter(call))
        await asyncio.sleep(0)
        return task.cancel()

    render = post("/apply-template", TOOLS, **fields)
    async with isolation.admit(CALLS["first"], 600):
        assert not await is_held(render)
        assert not await is_held(post("/tokenize", {"content": "a"}, **fields))
        assert not await is_held(post("/apply-template", TOOLS, slots=0))
    async with isolation.admit(render, 600):
        assert await is_held(render)
