"""One model over llama-server and two RPC servers, each on a loopback address of its own."""

import asyncio
import os
import pickle
import signal
import socket
import sys
from contextlib import ExitStack
from dataclasses import replace

import psutil
import pytest

from serve_app.cluster.planning.engine_plan import plan_engine
from serve_app.config.model import ModelConfig
from serve_app.engine.hardware import resources
from serve_app.engine.hardware.pinning import CpuGrant
from serve_app.engine.multinode.rpc_server import RpcServer
from serve_app.engine.supervisor import Supervisor
from serve_app.errors import ConfigError, EngineError, EngineLost
from tests.support import assets
from tests.support.engines import ask, chat, content, gone, running, until, until_state

MIB = 2**20
HOSTS = ("127.0.0.2", "127.0.0.3") if sys.platform == "linux" else ("127.0.0.1", "localhost")
CORE = resources.usable_cores()[-1]
FRANCE = chat("What is the capital of France?", max_tokens=8)


@pytest.fixture
def planned(chat_gguf, tmp_path, monkeypatch, engine):
    """Plans as a replica does, on nodes that each have `free` MiB for the model."""
    monkeypatch.setenv("DROVER_LLAMA_SERVER", str(engine.path))
    monkeypatch.setenv("DROVER_HOME", str(tmp_path))

    def plan(free=100, **args):
        monkeypatch.setattr(resources, "total_memory", lambda: 200 * MIB)
        monkeypatch.setattr(resources, "available_memory", lambda: (266 + free) * MIB)
        args = {"nodes": 3, "trusted_network": True, "context": 512, "slots": 1} | args
        config = ModelConfig(source=str(chat_gguf), prompt_cache=0, cpus=0.5, **args)
        return plan_engine("m", config, node_cpus=1, pins=None, report=print, cleanup=held)

    with ExitStack() as held:
        yield plan


def peers(binary, kind=RpcServer):
    return [kind(host, binary, CpuGrant(1, (CORE,), "")) for host in HOSTS]


def pids(supervisor):
    now = supervisor.snapshot()
    return [now.pid, *now.peer_pids]


def children():
    return {child.pid for child in psutil.Process().children(recursive=True)}


async def test_a_model_that_fits_no_node_runs_on_three(planned, engine, tmp_path):
    before, plan = children(), planned()
    assert plan.weights_bytes > 100 * MIB
    assert pickle.loads(pickle.dumps(plan)) == plan  # Ray sends it to the members.
    async with running(plan, peers=peers(engine)) as supervisor:
        assert "Paris" in content(await ask(supervisor, FRANCE))
        first, *members = map(psutil.Process, pids(supervisor))
        assert first.memory_info().rss < plan.weights_bytes
        assert str(plan.weights.resolve()) not in {item.path for item in first.memory_maps()}
        endpoints = set()
        for member, host in zip(members, HOSTS, strict=True):
            assert plan.weights_bytes / 4 < member.memory_info().rss < 100 * MIB
            assert member.environ()["CUDA_VISIBLE_DEVICES"] == ""
            assert sys.platform != "linux" or member.cpu_affinity() == [CORE]
            (endpoint,) = {item.laddr for item in member.net_connections("inet")}
            assert endpoint.ip == socket.gethostbyname(host)
            endpoints.add(endpoint)
        assert {item.raddr for item in first.net_connections("inet")} == endpoints

        # A member's exit cuts a running call, and the group comes back as one.
        (tensor,) = tmp_path.glob("tensors/*/rpc/*")
        written, old = tensor.stat().st_mtime_ns, pids(supervisor)
        story = chat("Tell a story.", stream=True, max_tokens=400, ignore_eos=True)
        async with supervisor.call(story) as (_, body):
            await anext(aiter(body))
            members[0].kill()
            with pytest.raises(EngineLost):
                [piece async for piece in body]
        await until(lambda: supervisor.snapshot().restarts == 1)
        await until_state(supervisor, "ready")
        assert all(map(gone, old))
        assert "Paris" in content(await ask(supervisor, FRANCE))
        assert (tensor.stat().st_mtime_ns, len(list(tmp_path.glob("tensors/*")))) == (written, 2)

        # An idle llama-server would not notice.
        old = pids(supervisor)
        os.kill(old[2], signal.SIGKILL)
        await until_state(supervisor, "restarting")
        assert f"member on {HOSTS[1]}: its RPC server was ended" in supervisor.snapshot().reason
        with pytest.raises(EngineLost):
            await ask(supervisor, FRANCE)
        await until(lambda: all(map(gone, old)))
    assert children() <= before


async def test_members_sleep_and_wake_and_a_cut_tensor_is_sent_again(planned, engine, tmp_path):
    before = children()
    async with running(planned(sleep_after_s=0.05), peers=peers(engine)) as supervisor:
        await until_state(supervisor, "asleep")
        assert pids(supervisor) == [None] * 3
        assert children() <= before
        (tensor,) = tmp_path.glob("tensors/*/rpc/*")
        size = tensor.stat().st_size
        os.truncate(tensor, 4096)
        assert "Paris" in content(await ask(supervisor, FRANCE))
        assert all(pids(supervisor))
        assert (tensor.stat().st_size, supervisor.snapshot().restarts) == (size, 0)


async def test_a_member_that_hangs_is_a_stall(planned, engine):
    async with running(planned(stall_timeout_s=0.7), peers=peers(engine)) as supervisor:
        old = pids(supervisor)
        os.kill(old[1], signal.SIGSTOP)
        with pytest.raises(EngineLost):
            await ask(supervisor, FRANCE)
        assert "no progress" in supervisor.snapshot().reason
        await until(lambda: all(map(gone, old)))


async def refusal(plan, members):
    before = children()
    with pytest.raises((ConfigError, EngineError)) as caught:
        await Supervisor(plan, peers=members).start()
    assert children() <= before
    return caught.value.message


async def test_what_cannot_work_says_why(planned, engine):
    assert "room for 150.0 MiB: 50.0 MiB on the first" in await refusal(planned(50), peers(engine))
    other = await refusal(planned(), peers(replace(engine, build="7 (abc)")))
    assert all(part in other for part in (HOSTS[0], "7 (abc)", engine.build, "same build"))
    anywhere = RpcServer("::1", engine, CpuGrant(1, None, ""))
    assert "IPv4" in await refusal(planned(), [peers(engine)[0], anywhere])


@pytest.fixture(scope="module")
def conda():
    return assets.binary("conda-forge")


async def test_an_engine_without_rpc_is_named(conda, planned, monkeypatch):
    assert f"on node {HOSTS[0]}" in (message := await refusal(planned(), peers(conda)))
    assert "has no rpc-server" in message
    monkeypatch.setenv("DROVER_LLAMA_SERVER", str(conda.path))
    with pytest.raises(ConfigError, match=r"`nodes: 3` needs llama.cpp's RPC.*DROVER_LLAMA_SERVER"):
        planned()


async def test_a_member_out_of_reach_is_explained(planned, engine):
    class Walled(RpcServer):
        async def start(self, *args):
            return f"127.0.0.1:{closed.getsockname()[1]}", (await super().start(*args))[1]

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "check the firewalls" in await refusal(planned(), peers(engine, Walled))


async def test_a_member_lost_while_loading_is_named(planned, engine):
    class Doomed(RpcServer):
        async def start(self, *args):
            endpoint, pid = await super().start(*args)
            asyncio.get_running_loop().call_soon(os.kill, pid, signal.SIGKILL)
            return endpoint, pid

    members = [peers(engine)[0], peers(engine, Doomed)[1]]
    assert f"lost its member on {HOSTS[1]}" in await refusal(planned(), members)
