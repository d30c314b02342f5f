"""What makes a private cluster start sooner and idle for less."""

import asyncio
import json
import socket
import sys

import httpx
import pytest
import uvicorn
from ray._private.runtime_env.context import RuntimeEnvContext
from starlette.responses import PlainTextResponse

from serve_app.cluster.ray_compat.dashboard import forward_on_demand
from serve_app.cluster.ray_compat.in_controller import pause_s
from serve_app.cluster.ray_compat.proxy import tick_less_often
from serve_app.cluster.ray_compat.start_worker import (
    ONLY_DROVER,
    PLAIN,
    WITH_SERVE,
    forkable,
    one_loop,
    server_for,
)


def command(language="PYTHON", **context):
    given = f"--serialized-runtime-env-context={RuntimeEnvContext(**context).serialize()}"
    return ["worker.py", "--node-id=1", given, f"--language={language}"]


def test_a_worker_is_forked_with_its_own_arguments_and_variables():
    env = {"RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0", "_DROVER_WORKER_ENV": "digest"}
    assert forkable(command(env_vars=env)) == (["worker.py", "--node-id=1"], env)
    assert forkable(["worker.py", "--language=PYTHON"]) == (["worker.py"], {})


@pytest.mark.parametrize(
    "needs",
    [
        {"language": "JAVA"},
        {"env_vars": {"PYTHONPATH": "mine"}},
        {"env_vars": {"RAY_SERVE_X": "${HOME}"}},
        {"py_executable": f"{sys.executable} -O"},
        {"command_prefix": ["cd", "folder", "&&"]},
        {"container": {"command": ["podman"]}},
    ],
    ids=json.dumps,
)
def test_a_worker_that_needs_more_starts_in_rays_own_way(needs):
    assert forkable(command(**needs)) is None


def test_only_workers_of_drover_and_of_serve_get_serve_ready_made(tmp_path):
    ours = one_loop() | {"_DROVER_WORKER_ENV": "digest"}
    unmarked, users, changed = {}, one_loop(), ours | {"RAY_SERVE_LOG_ENCODING": "JSON"}

    def servers():
        return [server_for(env, tmp_path).name for env in (ours, unmarked, users, changed)]

    assert servers() == [WITH_SERVE, PLAIN, PLAIN, PLAIN]
    (tmp_path / ONLY_DROVER).touch()
    assert servers() == [WITH_SERVE, WITH_SERVE, PLAIN, PLAIN]


async def test_a_uvicorn_that_ticks_less_often_still_dates_its_replies_and_stops(monkeypatch):
    monkeypatch.setattr(uvicorn.Server, "main_loop", usual := uvicorn.Server.main_loop)
    tick_less_often()
    assert uvicorn.Server.main_loop is not usual
    server = uvicorn.Server(
        uvicorn.Config(PlainTextResponse("hi"), lifespan="off", log_config=None)
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        async with httpx.AsyncClient(trust_env=False) as http:
            reply = await http.get(f"http://127.0.0.1:{listener.getsockname()[1]}")
        assert reply.text == "hi" and "date" in reply.headers
        server.should_exit = True
        await asyncio.wait_for(serving, 30)


def test_the_control_loop_slows_while_nothing_changes():
    def pause(unchanged_s, round_s=0.002, settled=True, busy=False):
        return pause_s(unchanged_s, round_s, settled=settled, busy=busy)

    assert [pause(s) for s in (0, 1, 10, 3600)] == [0.03, 0.2, 2, 3]
    assert (pause(3600, busy=True), pause(3600, settled=False)) == (1, 0.2)
    # Long rounds neither fill a core nor hide a fault for long.
    assert (pause(0, round_s=0.1), pause(3600, round_s=0.1)) == (0.4, 6)


async def test_the_dashboard_starts_once_and_only_when_asked_and_again_after_a_failure():
    async def shout(reader, writer):
        writer.write((await reader.read()).upper())
        writer.close()

    def start():
        starts.append(1)
        if len(starts) == 1:
            raise RuntimeError("it did not start")
        return dashboard.sockets[0].getsockname()[1]

    async def ask(text):
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        writer.write(text)
        writer.write_eof()
        try:
            return await reader.read()
        finally:
            writer.close()

    starts, listener = [], socket.create_server(("127.0.0.1", 0))
    async with await asyncio.start_server(shout, "127.0.0.1") as dashboard:
        forwarding = asyncio.create_task(forward_on_demand(listener, start))
        await asyncio.sleep(0.01)
        assert not starts and await ask(b"") == b""
        assert await asyncio.gather(ask(b"a"), ask(b"b" * 10**6)) == [b"A", b"B" * 10**6]
        assert len(starts) == 2
        forwarding.cancel()
