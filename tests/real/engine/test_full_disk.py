"""The real engine, with its temporary folder on a disk that fills up."""

import os
import signal
from pathlib import Path

import pytest

from serve_app.engine.build.binary import cpu_features
from serve_app.engine.process import scratch
from serve_app.errors import EngineLost
from tests.support.engines import (
    ask,
    cached,
    chat,
    content,
    make_plan,
    option,
    running,
    until,
    until_state,
)
from tests.support.small_disk import temp_disk

__all__ = ["temp_disk"]
TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"
HELLO = chat("Hello")


@pytest.fixture
def no_spare(monkeypatch):
    monkeypatch.setattr(scratch, "_SPARE_PARENTS", ())


async def restart(supervisor):
    starts = supervisor.snapshot().starts
    os.kill(supervisor.snapshot().pid, signal.SIGKILL)
    await until(lambda: supervisor.snapshot().starts > starts)
    await until_state(supervisor, "ready")


async def test_it_serves_restarts_and_wakes_with_no_bytes(engine, chat_gguf, temp_disk, no_spare):
    async with running(make_plan(engine, chat_gguf, slots=1)) as supervisor:
        answer = content(await ask(supervisor, HELLO))
        temp_disk.fill()
        assert content(await ask(supervisor, HELLO)) == answer
        await restart(supervisor)
        assert content(await ask(supervisor, HELLO)) == answer
    async with running(make_plan(engine, chat_gguf, slots=1, sleep_after_s=0.1)) as supervisor:
        await until_state(supervisor, "asleep")
        assert content(await ask(supervisor, HELLO)) == answer


@pytest.mark.parametrize("full", [True, False], ids=["bytes", "inodes"])
async def test_it_starts_in_a_spare_folder(engine, chat_gguf, temp_disk, caplog, full):
    temp_disk.fill(0 if full else 2**24, inodes=True)
    async with running(make_plan(engine, chat_gguf, slots=1, chat_template=TEMPLATE)) as supervisor:
        assert content(await ask(supervisor, HELLO))
        assert temp_disk.named in caplog.text
        temp_disk.free()
        await restart(supervisor)
        assert Path(option(supervisor.snapshot().pid, "--host")).is_relative_to(temp_disk.path)


@pytest.mark.parametrize("inodes", [False, True], ids=["template", "folder"])
async def test_a_wake_names_the_folder_and_recovers(engine, chat_gguf, temp_disk, no_spare, inodes):
    plan = make_plan(engine, chat_gguf, slots=1, chat_template=TEMPLATE, sleep_after_s=0.2)
    async with running(plan) as supervisor:
        await until_state(supervisor, "asleep")
        temp_disk.fill(inodes=inodes)
        with pytest.raises(EngineLost, match=f"{temp_disk.named}.*TMPDIR"):
            await ask(supervisor, HELLO)
        temp_disk.free()
        await until(lambda: supervisor.snapshot().state in ("ready", "asleep"))
        assert content(await ask(supervisor, HELLO))


@pytest.mark.parametrize("saved", [False, True], ids=["save", "restore"])
async def test_slot_files_cost_only_a_recompute(
    each_engine, chat_gguf, temp_disk, no_spare, tmp_path, caplog, saved
):
    store = {"dir": str(tmp_path), "min_tokens": 64}
    plan, call = make_plan(each_engine, chat_gguf, slots=1, kv_store=store), chat("A fox. " * 40)

    async def reused():
        async with running(plan) as supervisor:
            return await cached(supervisor, call) > 100

    if saved:
        assert not await reused()
    temp_disk.fill(leaving=2**21)
    assert not await reused()
    assert f"{temp_disk.named} for a slot file" in caplog.text
    assert len(list(tmp_path.glob("*/*.kv"))) == saved
    temp_disk.free()
    assert await reused() == saved and await reused()


def test_a_failed_probe_is_not_remembered(engine, temp_disk, tmp_path, monkeypatch):
    monkeypatch.setenv("DROVER_HOME", str(tmp_path))
    temp_disk.fill()
    assert not cpu_features(engine)
    temp_disk.free()
    assert cpu_features(engine)
