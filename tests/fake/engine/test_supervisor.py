import asyncio
import logging
import os
import select
import signal
import stat
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from serve_app.engine.process.log import EngineLog
from serve_app.engine.process.scratch import Scratch
from serve_app.engine.supervisor import Supervisor
from serve_app.errors import BadRequest, ConfigError, EngineError, EngineLost, Unavailable
from tests.support import engines, fake_engine
from tests.support.engines import ask, chat, content, gone, make_plan, option, post, running, until

LONG = {"max_tokens": 900}


@pytest.fixture(scope="module")
def fake(tmp_path_factory):
    return engines.fake_binary(tmp_path_factory.mktemp("fake"))


@pytest.fixture
def weights(tmp_path):
    (tmp_path / "m.gguf").write_bytes(b"GGUF")
    return tmp_path / "m.gguf"


def counts(supervisor):
    return supervisor.snapshot().busy, supervisor.snapshot().queued


def spawn(supervisor, call):
    return asyncio.create_task(ask(supervisor, call))


async def test_the_child_is_private_pinned_and_leaves_nothing(fake, monkeypatch, tmp_path):
    monkeypatch.setenv("DROVER_API_KEYS", "secret")
    monkeypatch.setenv("MY_SETTING", "kept")
    (deep := tmp_path / ("long" * 30)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(deep))
    mine, before = os.sched_getaffinity(0), set(psutil.Process().children())
    async with running(make_plan(fake, plan={"cores": (max(mine),)})) as supervisor:
        pid = supervisor.snapshot().pid
        child, folder = fake_engine.inspect(pid), Path(option(pid, "--host")).parent
        assert (child["cores"], os.sched_getaffinity(0)) == ([max(mine)], mine)
        assert child["env"]["MY_SETTING"] == "kept"
        assert "DROVER_API_KEYS" not in child["env"]
        assert len(child["prompts"]) == 1, "it is warm before it takes calls"
        assert os.getpgid(pid) == os.getpgrp()
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert set(psutil.Process().children()) <= before
    assert not folder.exists()
    with pytest.raises(EngineLost, match="stopped"):
        await ask(supervisor, chat("hi"))


@pytest.mark.parametrize(
    ("config", "kind", "words"),
    [
        ({"engine_args": "--fake-exit 3 --fake-log oops"}, EngineError, "(?s)code 3.*oops"),
        ({"engine_args": "--fake-exit 1 --fake-log bad_alloc"}, EngineError, "memory ran out"),
        ({"engine_args": "--metrics stray"}, ConfigError, "(?s)`engine_args`.*stray"),
        ({"engine_args": "--fake-trained 512"}, ConfigError, "gives 4 of 512.*lower `context`"),
        ({"engine_args": "--fake-load 99", "load_timeout_s": 0.3}, EngineError, "load_timeout_s"),
        ({"warmup": ["ok", "word " * 2000]}, ConfigError, "warmup.1.*exceeds"),
    ],
)
async def test_a_failed_start_says_why(fake, weights, config, kind, words):
    supervisor = Supervisor(make_plan(fake, weights, **config))
    with pytest.raises(kind, match=words):
        await supervisor.start()
    assert supervisor.snapshot().pid is None


async def test_a_slow_log_is_read_to_its_end_before_an_exit_is_explained(
    fake, weights, monkeypatch
):
    drain = EngineLog.drain

    def late(log, pipe, path):
        select.select([pipe], [], [])
        time.sleep(0.5)
        drain(log, pipe, path)

    monkeypatch.setattr(EngineLog, "drain", late)
    plan = make_plan(fake, weights, engine_args="--fake-exit 1 --fake-log bad_alloc")
    with pytest.raises(EngineError, match="memory ran out"):
        await Supervisor(plan).start()


async def test_a_wake_that_is_held_up_can_turn_its_calls_away(fake):
    waits, memory = [], asyncio.Event()

    async def before_wake(turn_away):
        waits.append(turn_away)
        await memory.wait()

    async with running(make_plan(fake, sleep_after_s=0.1), before_wake=before_wake) as supervisor:
        await until(lambda: supervisor.snapshot().state == "asleep")
        waiting = asyncio.create_task(ask(supervisor, chat("a")))
        await until(lambda: waits)
        assert supervisor.snapshot().pid is None
        waits[0]()
        with pytest.raises(EngineLost, match="is starting"):
            await waiting
        memory.set()
        await until(lambda: supervisor.snapshot().state != "starting")
        assert await ask(supervisor, chat("a"))


PARENT = """
import asyncio, sys
from tests.support.engines import *
async def main():
    supervisor = Supervisor(make_plan(fake_binary(sys.argv[1]), engine_args=sys.argv[2]))
    start = asyncio.create_task(supervisor.start())
    await (until(lambda: supervisor.snapshot().pid) if "load" in sys.argv[2] else start)
    print(supervisor.snapshot().pid, option(supervisor.snapshot().pid, "--host"), flush=True)
    await asyncio.sleep(60)
asyncio.run(main())
"""


@pytest.mark.parametrize("args", ["--fake-load 99", "--fake-ignore-term"])
async def test_the_child_never_outlives_a_killed_parent(tmp_path, args):
    command = [sys.executable, "-c", PARENT, str(tmp_path), args]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[3]) as parent:
        pid, socket = parent.stdout.readline().decode().split()
        assert not gone(int(pid))
        parent.kill()
    await until(lambda: gone(int(pid)) and not Path(socket).parent.exists())


def test_a_folder_whose_whole_process_group_was_killed_is_swept(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as parent:
        monkeypatch.setattr(tempfile, "tempdir", parent)
        live, left = Scratch(), Path(parent, "drover-engine-left")
        left.mkdir()
        for path in (live.path, left):
            os.utime(path, (0, 0))
        Scratch().remove()
        assert list(Path(parent).iterdir()) == [live.path]
        live.remove()


async def test_stop_kills_a_child_that_ignores_sigterm(fake):
    async with running(make_plan(fake, engine_args="--fake-ignore-term")) as supervisor:
        pid = supervisor.snapshot().pid
    assert gone(pid)


async def test_stop_ends_a_start_that_is_still_loading(fake, weights):
    supervisor = Supervisor(make_plan(fake, weights, engine_args="--fake-load 99"))
    start = asyncio.create_task(supervisor.start())
    await until(lambda: supervisor.snapshot().pid)
    pid = supervisor.snapshot().pid
    await supervisor.stop()
    with pytest.raises(EngineError):
        await start
    assert (gone(pid), supervisor.snapshot().state) == (True, "stopped")


async def test_queueing(fake):
    async with running(make_plan(fake, slots=1, engine_args="--fake-tps 100")) as supervisor:
        holder = spawn(supervisor, chat("holder", **LONG))
        batch = spawn(supervisor, chat("batch", call={"background": True}))
        leaver, person = spawn(supervisor, chat("leaver")), spawn(supervisor, chat("person"))
        await until(lambda: counts(supervisor) == (1, 3))
        with pytest.raises(Unavailable) as late:
            await ask(supervisor, chat("late", call={"timeout_s": 0.05}))
        assert late.value.code == "queue_timeout"
        with pytest.raises(BadRequest, match="needs 2 slots"):
            await ask(supervisor, chat("wide", call={"slots": 2}))
        assert await ask(supervisor, post("/tokenize", {"content": "no slot"}, slots=0))
        leaver.cancel()
        holder.cancel()
        await asyncio.gather(batch, person)
        prompts = fake_engine.inspect(supervisor.snapshot().pid)["prompts"]
        assert [prompt.split()[1] for prompt in prompts[1:]] == ["holder", "person", "batch"]
        assert counts(supervisor) == (0, 0)


async def test_a_slow_reader_holds_the_engine_back_and_is_no_stall(fake):
    plan = make_plan(fake, stall_timeout_s=0.3, engine_args="--fake-pad 10000")
    call = chat("hi", stream=True, **LONG)
    async with running(plan) as supervisor, supervisor.call(call) as (_, body):
        await asyncio.sleep(0.8)
        assert await engines.metric(supervisor, "requests_processing") == 1
        pieces = [piece async for piece in body]
        assert max(map(len, pieces)) < 2**20 < sum(map(len, pieces)) / 8
        assert supervisor.snapshot().restarts == 0


async def test_a_crash_loses_running_and_queued_calls_and_heals(fake, weights, tmp_path):
    broken, states = tmp_path / "broken", []
    plan = make_plan(
        fake, weights, slots=1, engine_args=["--fake-tps=10", f"--fake-exit-if={broken}"]
    )
    supervisor = Supervisor(plan, on_change=lambda: states.append(supervisor.snapshot().state))
    await supervisor.start()
    try:
        broken.touch()
        calls = [spawn(supervisor, chat(text, stream=True, **LONG)) for text in ("FAKE:crash", "x")]
        errors = await asyncio.gather(*calls, return_exceptions=True)
        assert [error.code for error in errors] == ["engine_lost", "engine_restarting"]
        await until(lambda: "code 134" in supervisor.snapshot().reason)
        assert "GGML_ASSERT" in supervisor.snapshot().reason
        await until(lambda: supervisor.snapshot().failures == 2)
        with pytest.raises(EngineLost, match="code 1 while starting") as refused:
            await ask(supervisor, chat("hi"))
        assert refused.value.code == "engine_restarting"
        broken.unlink()
        await engines.until_state(supervisor, "ready")
        assert content(await ask(supervisor, chat("hi"))) == "t0 t1 "
        assert (supervisor.snapshot().failures, counts(supervisor)) == (0, (0, 0))
        assert (states[0], set(states[1:-1]), states[-1]) == ("ready", {"restarting"}, "ready")
    finally:
        await supervisor.stop()


async def test_a_call_that_a_dying_engine_never_read_is_not_blamed(fake):
    async with running(make_plan(fake)) as supervisor:
        child = psutil.Process(supervisor.snapshot().pid)
        child.suspend()
        await until(lambda: child.status() == psutil.STATUS_STOPPED)
        call = spawn(supervisor, chat("hi"))
        await until(lambda: counts(supervisor) == (1, 0))
        child.kill()
        with pytest.raises(EngineLost) as caught:
            await call
        assert caught.value.code == "engine_restarting"


@pytest.mark.parametrize("fault", ["kill", "freeze", "unlink"])
async def test_an_idle_engine_that_breaks_is_replaced(fake, fault):
    plan = make_plan(fake, stall_timeout_s=0.3 if fault == "freeze" else 120)
    async with running(plan) as supervisor:
        pid = supervisor.snapshot().pid
        if fault == "unlink":
            Path(option(pid, "--host")).unlink()
            with pytest.raises(EngineLost):
                await ask(supervisor, chat("hi"))
        else:
            os.kill(pid, signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
        await until(lambda: supervisor.snapshot().restarts == 1)
        await engines.until_state(supervisor, "ready")
        assert gone(pid)
        assert await ask(supervisor, chat("hi"))


@pytest.mark.parametrize("prompt", ["FAKE:stall", "FAKE:burn=99"])
async def test_a_wedged_engine_is_killed(fake, prompt):
    plan = make_plan(fake, stall_timeout_s=0.3, engine_args="--fake-ignore-term")
    async with running(plan) as supervisor:
        pid = supervisor.snapshot().pid
        with pytest.raises(EngineLost):
            await ask(supervisor, chat(prompt))
        assert "no progress" in supervisor.snapshot().reason
        await until(lambda: gone(pid))


async def test_a_call_abandoned_on_a_frozen_engine_still_frees_its_slot(fake):
    async with running(make_plan(fake, slots=1, stall_timeout_s=1)) as supervisor:
        child = psutil.Process(supervisor.snapshot().pid)
        child.suspend()
        call = spawn(supervisor, chat("hi", stream=True))
        await until(lambda: counts(supervisor) == (1, 0))
        call.cancel()
        await until(lambda: supervisor.snapshot().restarts == 1)
        assert counts(supervisor) == (0, 0)


async def test_impatient_clients_and_tokenizing_do_not_hide_a_stall(fake):
    async with running(make_plan(fake, stall_timeout_s=0.4)) as supervisor:

        async def noticed():
            tokenize = post("/tokenize", {"content": "a"}, slots=0)
            calls = spawn(supervisor, chat("FAKE:stall")), spawn(supervisor, tokenize)
            await asyncio.wait(calls, timeout=0.1)
            calls[0].cancel()
            await asyncio.gather(*calls, return_exceptions=True)
            return supervisor.snapshot().failures

        await until(noticed)


@pytest.mark.parametrize(
    ("args", "call", "counter", "tokens"),
    [
        ("--fake-prompt-tps 800 -b 16", chat("word " * 900), "prompt_n", 900),
        ("--fake-tps 100", chat("hi", max_tokens=110), "predicted_n", 110),
        ("--fake-prompt-tps 500", chat("FAKE:burn=1.1"), "predicted_n", 2),
    ],
    ids=["long prompt", "long silent reply", "one long batch"],
)
async def test_slow_work_is_progress(fake, args, call, counter, tokens):
    """At the fake's set rates each call takes over a second, which is well past the limit."""
    async with running(make_plan(fake, stall_timeout_s=0.4, engine_args=args)) as supervisor:
        assert (await ask(supervisor, call))["timings"][counter] >= tokens
        assert (supervisor.snapshot().failures, supervisor.snapshot().restarts) == (0, 0)


async def test_a_stream_continues_from_a_prefill_and_an_error_event_passes_through(fake):
    async with running(make_plan(fake)) as supervisor:
        assert content(await ask(supervisor, chat("hi", "t0 t1 ", stream=True))) == "t2 t3 "
        _, body = await engines.raw(supervisor, chat("FAKE:error", stream=True, **LONG))
        assert body.split(b"data: ")[-1].startswith(b'{"error"')


async def test_a_log_flood_neither_blocks_nor_passes_on(fake, caplog):
    with caplog.at_level(logging.INFO, "drover.engine"):
        async with running(make_plan(fake)) as supervisor:
            assert await ask(supervisor, chat("FAKE:flood"))
    assert 0 < sum("flood" in record.message for record in caplog.records) < 500


async def test_sleep_and_wake(fake):
    plan = make_plan(fake, slots=2, sleep_after_s=0.3, engine_args="--fake-tps 100")
    async with running(plan) as supervisor:
        pid = supervisor.snapshot().pid
        await ask(supervisor, chat("longer than the idle limit", max_tokens=50))
        assert supervisor.snapshot().state == "ready"
        await engines.until_state(supervisor, "asleep")
        assert (gone(pid), supervisor.snapshot().pid) == (True, None)
        await asyncio.gather(*(ask(supervisor, chat("wake")) for _ in range(5)))
        now = supervisor.snapshot()
        assert (now.starts, now.wakes, now.restarts) == (2, 1, 0)
        assert len(fake_engine.inspect(now.pid)["prompts"]) == 5, "a wake runs no warm-up"


async def test_a_failed_wake_turns_callers_away_and_recovers(fake, weights, tmp_path):
    broken = tmp_path / "broken"
    plan = make_plan(fake, weights, sleep_after_s=0.1, engine_args=[f"--fake-exit-if={broken}"])
    async with running(plan) as supervisor:
        await engines.until_state(supervisor, "asleep")
        broken.touch()
        with pytest.raises(EngineLost) as caught:
            await ask(supervisor, chat("hi"))
        assert (caught.value.code, counts(supervisor)) == ("engine_restarting", (0, 0))
        broken.unlink()
        await until(lambda: supervisor.snapshot().state != "restarting")
        assert await ask(supervisor, chat("hi"))


@pytest.mark.parametrize("store", [False, True])
async def test_cancellation_at_any_step_leaves_the_counters_at_zero(fake, store, tmp_path):
    kv_store = {"dir": str(tmp_path), "min_tokens": 8} if store else None
    plan = make_plan(fake, slots=2, kv_store=kv_store, engine_args="--fake-tps 100")
    async with running(plan) as supervisor:
        for steps in range(60):
            await ask(supervisor, chat(f"{steps} " * 20, max_tokens=1))
            calls = [spawn(supervisor, chat(f"{n} " * 20, stream=n == 1, **LONG)) for n in range(3)]
            for _ in range(steps):
                await asyncio.sleep(0)
            for call in calls:
                call.cancel()
            ends = await asyncio.gather(*calls, return_exceptions=True)
            assert all(isinstance(end, asyncio.CancelledError) for end in ends)
        await until(lambda: counts(supervisor) == (0, 0))
        await engines.until_working(supervisor, 0)
        assert supervisor.snapshot().restarts == 0
