"""No fault goes unnoticed."""

import ast
import asyncio
from pathlib import Path
from types import SimpleNamespace

import pytest

from serve_app import cluster
from serve_app.cluster.state import problems
from serve_app.cluster.state.status import status_of
from tests.support.cluster_states import cluster_of, replica, view


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(problems, "time", clock)
    monkeypatch.setattr(problems, "_current", {})
    return clock


def test_a_fault_is_logged_once_and_shown_only_while_it_lasts(clock, caplog):
    def fail_at(now):
        clock.now = now
        with problems.tolerated("Nothing scales"):
            raise OSError(now)
        return problems.lasting()

    assert [fail_at(0), fail_at(4), fail_at(5)] == [(), (), ("Nothing scales: OSError(5)",)]
    (record,) = caplog.records
    assert record.getMessage() == "Nothing scales: OSError(0)" and record.exc_info
    with problems.tolerated("Nothing scales"):
        pass
    assert problems.lasting() == () == fail_at(6)
    clock.now = 11
    assert problems.lasting()
    clock.now = 200
    assert not problems.lasting()


async def test_a_task_that_fails_is_shown_and_one_that_is_cancelled_is_not(clock):
    async def fail():
        raise ValueError("a bug")

    tasks = [problems.background(fail(), "No reports"), problems.background(asyncio.sleep(9), "x")]
    await asyncio.sleep(0)
    tasks[1].cancel()
    await asyncio.wait(tasks)
    clock.now = 60
    assert problems.lasting() == ("No reports: ValueError('a bug')",)


def test_the_status_has_each_replicas_problems_once():
    replicas = [replica(name, problems=("a full disk",)) for name in "ab"]
    assert status_of(cluster_of(view("m", *replicas))).problems == ("a full disk",)


def silent_catches(source):
    """The lines that catch every kind of error, and then make no use of it."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("suppress"):
            if {"Exception", "BaseException"} & set(map(ast.unparse, node.args)):
                yield node.lineno
        elif isinstance(node, ast.ExceptHandler):
            broad = not node.type or ast.unparse(node.type) in ("Exception", "BaseException")
            body = ast.unparse(node.body)
            if broad and not (node.name or "raise" in body or ".exception(" in body):
                yield node.lineno


def test_the_cluster_swallows_no_unknown_error():
    assert list(silent_catches("with suppress(Exception): 1\ntry: 1\nexcept: 1")) == [3, 1]
    files = Path(cluster.__file__).parent.rglob("*.py")
    assert [(file.name, n) for file in files for n in silent_catches(file.read_text())] == []
