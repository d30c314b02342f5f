"""How hard a batch pushes, and what it shows meanwhile."""

import asyncio
import contextlib
import os
import pty
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from serve_app.batch import retries, sender
from serve_app.batch.concurrency import ConcurrencyLimiter
from serve_app.cli import batch as command
from serve_app.jobs.http_client import HttpClient
from tests.support.batch_endpoint import failure
from tests.support.batches import prompts
from tests.support.waiting import soon


def run_held(batch, endpoint, watch, *options):
    """Nothing is answered until `watch` has returned."""

    def release():
        try:
            watch()
        finally:
            endpoint.allowance = float("inf")

    endpoint.allowance = 0
    with ThreadPoolExecutor() as pool:
        watching = pool.submit(release)
        printed = batch.run(*options)
        watching.result()
    return printed


@pytest.fixture
def events(monkeypatch):
    """In order, each request sent, refusal, finished pause and reopening of the limiter."""
    log = []
    call, refuse = HttpClient.call, ConcurrencyLimiter.leave_refused
    reopen = ConcurrencyLimiter._reopen

    def record(kind, seconds=None):
        log.append(SimpleNamespace(kind=kind, seconds=seconds, task=asyncio.current_task()))

    async def recorded_call(self, request, *timeout):
        if request.method == "POST":
            record("sent")
        return await call(self, request, *timeout)

    async def recorded_sleep(seconds):
        await asyncio.sleep(seconds)
        record("paused", seconds)

    def recorded_refusal(self, wait_s):
        record("refused", wait_s)
        refuse(self, wait_s)

    def recorded_reopening(self):
        record("reopened")
        reopen(self)

    monkeypatch.setattr(HttpClient, "call", recorded_call)
    monkeypatch.setattr(
        retries, "asyncio", SimpleNamespace(Lock=asyncio.Lock, sleep=recorded_sleep)
    )
    monkeypatch.setattr(ConcurrencyLimiter, "leave_refused", recorded_refusal)
    monkeypatch.setattr(ConcurrencyLimiter, "_reopen", recorded_reopening)
    return log


def test_more_requests_are_opened_as_replicas_are_added(batch, endpoint, monkeypatch):
    def scale():
        soon(lambda: endpoint.open == 8)
        endpoint.replicas = 9
        soon(lambda: endpoint.open == 40)

    monkeypatch.setattr(sender, "_POLL_S", 0.02)
    batch.write(*prompts(100))
    run_held(batch, endpoint, scale)
    assert endpoint.peak == 40
    assert endpoint.headers["x-drover-priority"] == "batch"


@pytest.mark.parametrize("by_size", [False, True])
def test_open_requests_are_bounded_in_number_and_size(batch, endpoint, monkeypatch, by_size):
    monkeypatch.setattr(sender, "MAX_BYTES", 3500 if by_size else 10**6)
    batch.write(*prompts(30, pad="x" * 1000))
    options = () if by_size else ("--concurrency", "3")
    run_held(batch, endpoint, lambda: soon(lambda: endpoint.open == 3), *options)
    assert endpoint.peak == 3


def test_429s_shrink_the_load_to_what_fits_and_are_waited_out(batch, endpoint, events):
    refused = []

    def admit(body):
        if endpoint.open >= 3:
            refused.append(len(endpoint.seen) - 1)
            return failure(429, "queue_full", retry_after="0.3")
        return None

    endpoint.fault = admit
    batch.write(*prompts(100))
    run_held(batch, endpoint, lambda: soon(lambda: len(refused) >= 5), "--patience", "0.01")
    batch.assert_complete(100)
    refusals = [n for n, event in enumerate(events) if event.kind == "refused"]
    assert len(refusals) == len(refused)
    for n in refusals:
        pause, retry, *_ = (later for later in events[n + 1 :] if later.task is events[n].task)
        assert (pause.kind, retry.kind) == ("paused", "sent") and pause.seconds >= 0.3
    assert len(refused) < 10


@pytest.mark.parametrize(("status", "code"), [(429, "rate_limit_exceeded"), (503, "queue_timeout")])
def test_a_busy_endpoint_is_waited_for_with_one_request_at_a_time(
    batch, endpoint, events, status, code
):
    endpoint.fault = lambda b: (
        failure(status, code, retry_after="0.05") if len(endpoint.seen) < 14 else None
    )
    batch.write(*prompts(20))
    assert f"waiting: it said {code}" in batch.run("--patience", "0.01").err
    batch.assert_complete(20)
    assert {event.seconds for event in events if event.kind == "refused"} == {0.05}
    # The first eight go together. Each of the next six needs a reopening of its own.
    kinds = [event.kind for event in events]
    sent = [n for n, kind in enumerate(kinds) if kind == "sent"]
    for count, n in enumerate(sent[8:14], 1):
        assert kinds[:n].count("reopened") >= count


def test_a_log_gets_plain_lines_of_progress(batch, endpoint, monkeypatch):
    monkeypatch.setattr(command, "_LOG_EVERY_S", 0)
    batch.write(*prompts(4), "{bad")
    printed = batch.run(status=1).err
    assert "\n5/5 (100%), 1 failed, " in printed and " tokens/s, 0:00:00 left\n" in printed
    assert "\x1b" not in printed and "\r" not in printed


def test_a_terminal_gets_a_bar_and_the_input_may_be_a_pipe(batch):
    batch.write(*prompts(4))
    lines, batch.source = batch.source.read_text(), "/dev/stdin"
    screen, terminal = pty.openpty()
    env = {"TERM": "xterm", "PYTHONIOENCODING": "utf-8"}
    with batch.spawn(env=env, stdin=-1, stderr=terminal) as process:
        os.close(terminal)
        summary = process.communicate(lines, timeout=20)[0]
    shown = b""
    with contextlib.suppress(OSError), os.fdopen(screen, "rb", buffering=0) as file:
        while piece := file.read(4096):
            shown += piece
    assert "━" in shown.decode() and b"4/4 (100%)" in shown
    assert "4 succeeded" in summary
    batch.assert_complete(4)
