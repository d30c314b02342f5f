import asyncio

import pytest

from serve_app.api.access.admission import background_limit
from serve_app.api.backend import ModelInfo
from serve_app.batch.concurrency import ConcurrencyLimiter, target_concurrency
from serve_app.config.model import ModelConfig


@pytest.mark.parametrize("slots", [1, 4, 256])
@pytest.mark.parametrize("replicas", [0, 1, 50])
def test_the_target_covers_what_the_ingress_lets_through_after_the_next_replica(slots, replicas):
    grown = ModelInfo("m", ModelConfig(source="m", slots=slots), "ready", replicas=replicas + 1)
    listed = {"m": {"id": "m", "slots": slots, "replicas": replicas}}
    assert (
        background_limit(grown, 1)
        <= target_concurrency(["m"], listed)
        <= 4 * slots * (replicas + 1)
    )


def test_the_target_counts_each_model_once():
    small, large = {"id": "a", "slots": 1, "replicas": 1}, {"id": "b", "slots": 4, "replicas": 2}
    listed = {"a": small, "alias": small, "b": large}
    assert target_concurrency(["a", "alias"], listed) == 4
    assert target_concurrency(["a", "b"], listed) == 28
    assert target_concurrency([""], listed) == 24


async def test_a_refusal_leaves_the_limit_at_what_was_accepted():
    limiter = ConcurrencyLimiter()
    for _ in range(10):
        await limiter.enter()
    for _ in range(4):
        limiter.leave_refused(60)
    waiting = [asyncio.create_task(limiter.enter()) for _ in range(3)]
    await asyncio.sleep(0)
    limiter.leave()
    await asyncio.sleep(0)
    assert ([task.done() for task in waiting], limiter.open) == ([True, False, False], 6)


async def test_one_request_is_admitted_once_the_wait_that_was_asked_for_is_over(monkeypatch):
    async def admitted_at(now):
        monkeypatch.setattr(asyncio.get_running_loop(), "time", lambda: now)
        for _ in range(3):
            await asyncio.sleep(0)
        return limiter.open

    limiter = ConcurrencyLimiter()
    await limiter.enter()
    assert await admitted_at(0) == 1
    limiter.leave_refused(60)
    waiting = [asyncio.create_task(limiter.enter()) for _ in range(2)]
    assert [await admitted_at(now) for now in (59.9, 60, 600)] == [0, 1, 1]
    assert [task.done() for task in waiting] == [True, False]
