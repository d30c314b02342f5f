import asyncio

import pytest

from serve_app.engine.calls import Call, json_object
from serve_app.engine.scheduling.prompt_sizes import PromptSizes
from serve_app.engine.scheduling.scheduled_call import ScheduledCall
from serve_app.engine.scheduling.slot_queue import SlotQueue
from serve_app.errors import EngineLost
from tests.support.engines import chat


def enter(queue, unread=0, **fields):
    return ScheduledCall(Call("/", b"", **fields), queue, unread)


async def test_interactive_first_then_keys_in_turn_then_in_order():
    queue = SlotQueue(1)
    running = enter(queue)
    calls = {"batch": enter(queue, background=True)}
    for name in ("a1", "a2", "a3", "b1", "b2", "c1"):
        calls[name] = enter(queue, key=name[0])
    order = []
    while calls:
        running.close()
        assert queue.busy == 1, "a freed slot is handed on in the same step"
        (name,) = [name for name, call in calls.items() if call.has_slots]
        order.append(name)
        running = calls.pop(name)
    assert order == ["a1", "b1", "c1", "a2", "b2", "a3", "batch"]


async def test_a_wide_call_is_not_overtaken_and_blocks_nobody_once_gone():
    queue = SlotQueue(2)
    enter(queue)
    wide, narrow = enter(queue, slots=2), enter(queue)
    assert enter(queue, slots=0).has_slots and not narrow.has_slots
    wide.close()
    await narrow.wait_for_turn()
    assert (queue.busy, queue.queued) == (2, 0)


async def test_a_waiting_wide_batch_call_does_not_hold_up_an_interactive_one():
    queue = SlotQueue(2)
    enter(queue)
    enter(queue, slots=2, background=True)
    assert enter(queue).has_slots


@pytest.mark.parametrize("waiter_first", [True, False])
async def test_leaving_at_the_moment_of_a_grant_leaks_nothing(waiter_first):
    queue = SlotQueue(1)
    calls = [enter(queue, 10), enter(queue, 20)]
    assert queue.unread_tokens() == 30
    for call in reversed(calls) if waiter_first else calls:
        call.close()
    assert (queue.busy, queue.queued, queue.unread_tokens()) == (0, 0, 0)


async def test_a_refusal_reaches_all_that_are_not_in_the_engine():
    queue = SlotQueue(2)
    reading, *others = (enter(queue, 5000, streamed=True) for _ in range(3))
    waits = asyncio.gather(*(call.wait_for_turn() for call in others), return_exceptions=True)
    queue.refuse_all(lambda: EngineLost("gone"))
    assert [type(error) for error in await waits] == [EngineLost] * 2
    for call in others:
        call.close()
    await reading.wait_for_turn()
    assert (queue.busy, queue.queued) == (1, 0)


def unread(sizes, call):
    return sizes.unread(call, json_object(call.body))


def test_a_follow_up_is_taken_to_be_cached():
    sizes, streamed = PromptSizes(1, 100_000), {"call": {"streamed": True}}
    first = chat("word " * 50_000, system="Be brief.", **streamed)
    assert unread(sizes, first) > 50_000
    sizes.remember(first)
    assert (
        unread(sizes, chat("word " * 50_000, "Yes.", "Why?", system="Be brief.", **streamed)) < 50
    )
    assert unread(sizes, chat("else " * 50_000, system="Be brief.", **streamed)) > 50_000
