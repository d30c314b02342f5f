import asyncio

import pytest

from serve_app.engine.calls import Call
from serve_app.engine.slot_queue import SlotQueue


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


async def waiting(queue, **fields):
    task = asyncio.create_task(queue.take(Call("/", b"", **fields)))
    await settle()
    return task


async def test_interactive_first_then_tenants_in_turn_then_in_order():
    queue = SlotQueue(1)
    assert queue.take_now(1)
    tasks = {"batch": await waiting(queue, background=True)}
    for name in ("a1", "a2", "a3", "b1", "b2", "c1"):
        tasks[name] = await waiting(queue, tenant=name[0])
    order = []
    while tasks:
        queue.release(1)
        assert queue.busy == 1, "a freed slot is handed on in the same step"
        await settle()
        (name,) = [name for name, task in tasks.items() if task.done()]
        order.append(name)
        del tasks[name]
    assert order == ["a1", "b1", "c1", "a2", "b2", "a3", "batch"]


async def test_a_wide_call_is_not_overtaken_and_blocks_nobody_once_gone():
    queue = SlotQueue(2)
    queue.take_now(1)
    wide = await waiting(queue, slots=2)
    assert not queue.take_now(1)
    assert queue.take_now(0)
    narrow = await waiting(queue)
    assert not narrow.done()
    wide.cancel()
    await narrow
    assert (queue.busy, queue.queued) == (2, 0)


async def test_a_waiting_wide_batch_call_does_not_hold_up_an_interactive_one():
    queue = SlotQueue(2)
    queue.take_now(1)
    batch = await waiting(queue, slots=2, background=True)
    assert (await waiting(queue)).done()
    batch.cancel()


@pytest.mark.parametrize("cancel_first", [True, False])
async def test_cancellation_at_the_moment_of_a_grant_leaks_nothing(cancel_first):
    queue = SlotQueue(1)
    queue.take_now(1)
    task = await waiting(queue)
    steps = [task.cancel, lambda: queue.release(1)]
    for step in steps if cancel_first else reversed(steps):
        step()
    await settle()
    assert (task.cancelled(), queue.busy, queue.queued) == (True, 0, 0)
