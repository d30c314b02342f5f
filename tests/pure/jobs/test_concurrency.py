import asyncio

import pytest

from serve_app.api.access.admission import background_limit
from serve_app.api.backend import ModelInfo
from serve_app.config.model import ModelConfig
from serve_app.jobs.concurrency import ConcurrencyLimiter, target_concurrency
from serve_app.jobs.requests import Outcome, read_reply


@pytest.mark.parametrize("slots", [1, 4, 256])
@pytest.mark.parametrize("replicas", [0, 1, 50])
def test_demand_covers_what_the_ingress_lets_through_after_the_next_replica(slots, replicas):
    grown = ModelInfo("m", ModelConfig(source="m", slots=slots), "ready", replicas=replicas + 1)
    listed = {"m": {"id": "m", "slots": slots, "replicas": replicas}}
    assert (
        background_limit(grown, 1)
        <= target_concurrency(["m"], listed)
        <= 4 * slots * (replicas + 1)
    )


def test_demand_counts_each_model_once():
    small, large = {"id": "a", "slots": 1, "replicas": 1}, {"id": "b", "slots": 4, "replicas": 2}
    listed = {"a": small, "alias": small, "b": large}
    assert target_concurrency(["a", "alias"], listed) == 4
    assert target_concurrency(["a", "b"], listed) == 28
    assert target_concurrency([""], listed) == 24


async def test_a_refusal_leaves_the_window_at_what_was_accepted():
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


@pytest.mark.parametrize(
    ("status", "body", "outcome"),
    [
        (200, b"{}", Outcome.DONE),
        (200, b"<html>", Outcome.BROKEN),
        (200, b'{"error": "late"}', Outcome.BROKEN),
        (302, b"", Outcome.REFUSED),
        (400, b'{"error": {"param": "messages"}}', Outcome.INVALID),
        (400, b'{"error": {"param": "model"}}', Outcome.REFUSED),
        (404, b"Path not found", Outcome.REFUSED),
        (408, b"", Outcome.BROKEN),
        (413, b"[]", Outcome.INVALID),
        (502, b"\xff", Outcome.BROKEN),
    ],
)
def test_whose_fault_a_reply_is(status, body, outcome):
    assert read_reply(status, {}, body).outcome is outcome


@pytest.mark.parametrize(("text", "seconds"), [("7", 7), ("nan", 1), ("soon", 1), ("inf", 600)])
def test_retry_after(text, seconds):
    assert read_reply(429, {"retry-after": text}, b"").retry_after_s == seconds
