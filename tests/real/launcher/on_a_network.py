"""Three machines and an outsider. `test_network.py` runs this in namespaces of its own."""

import os
import signal
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import grpc
import httpx
import pytest
from ray import serve

from serve_app.cluster.state import discovery
from serve_app.cluster.state.serve_details import failure
from tests.support.api_clients import CHAT, TEXT, Clients, user
from tests.support.cluster import BIN, alive, ingress_app, midstream, model_app, traffic
from tests.support.network import Network, listening
from tests.support.networked_cluster import FILES, NetworkedCluster, fetched_app
from tests.support.next_release import next_release, runs_next_release
from tests.support.waiting import until

# Serve's replicas, and Ray's store, scheduler, workers, object store and agent.
GRPC_METHODS = (
    "/ray.serve.ASGIService/HandleRequest",
    "/ray.rpc.InternalKVGcsService/InternalKVKeys",
    "/ray.rpc.NodeManagerService/GetSystemConfig",
    "/ray.rpc.CoreWorkerService/NumPendingTasks",
    "/ray.rpc.ObjectManagerService/Pull",
    "/ray.rpc.ReporterService/HealthCheck",
)
HTTP_PATHS = (
    TEXT,
    "/completion",
    "/api/jobs/",
    "/get_or_create_runtime_env",
    "/api/job_agent/jobs/",
)


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    folder = tmp_path_factory.mktemp("network")
    with NetworkedCluster(folder, Network(), num_cpus=1) as cluster:
        for _ in range(2):
            cluster.add_node("worker", num_cpus=4)
        yield cluster


@pytest.fixture
def cluster(three):
    """With a replica of `chat` on each worker."""
    if "chat" not in three.apps:
        apart = {"deployments": [{"name": "Replica", "max_replicas_per_node": 1}]}
        three.start(ingress_app(), fetched_app("chat", on="worker", replicas=(2, 2)) | apart)
    three.ready("chat", 2)
    return three


def answers(clients):
    with suppress(httpx.TransportError):
        return clients.post(TEXT, prompt="a", max_tokens=1).status_code == 200


def test_each_node_downloads_through_the_proxy_and_nothing_else_goes_there(cluster):
    for machine in (cluster.network, *cluster.machines.values()):
        clients = Clients(f"http://{machine.address}:{cluster.port}", cluster.key, "chat")
        until(lambda: answers(clients))  # noqa: B023
    assert len(list(cluster.folder.glob("home*/models/**/*.gguf"))) == 2
    assert {path for _, path in cluster.proxy.requests} == {f"{FILES}/chat.gguf"}


def answers_to_an_outsider(address, port):
    """The status of each HTTP request, and each gRPC method that asks for a token."""
    body = {"model": "chat", "prompt": "a", "max_tokens": 1}
    with httpx.Client(base_url=f"http://{address}:{port}", trust_env=False) as http:
        for path in HTTP_PATHS:
            with suppress(httpx.TransportError):
                status = http.post(path, json=body).status_code
                assert status in (401, 403, 404, 405, 501), (address, port, path, status)
                yield status
    with grpc.insecure_channel(f"{address}:{port}") as channel:
        for method in GRPC_METHODS:
            with pytest.raises(grpc.RpcError) as refusal:
                channel.unary_unary(method)(b"", timeout=20)
            code = refusal.value.code().name
            assert code in ("UNAUTHENTICATED", "UNIMPLEMENTED", "UNAVAILABLE"), (port, method)
            if code == "UNAUTHENTICATED":
                yield method


def test_no_port_serves_an_outsider(cluster):
    outsider, seen = cluster.network.machine(), []
    for machine in (cluster.network, *cluster.machines.values()):
        for port in machine.run(listening):
            seen += outsider.run(list, answers_to_an_outsider(machine.address, port))
    assert {401, *GRPC_METHODS} <= set(seen)


def test_streams_leave_a_silent_node_before_ray_gives_up_on_it(cluster):
    with traffic(cluster, "chat", pause_s=0.5) as served, ExitStack() as silence:
        with midstream(cluster, "chat", 150) as seen:
            silence.enter_context(cluster.machine_of("chat", seen.replica).silent())
        before = len(served)
        until(lambda: len(served) >= before + 3)
        assert seen.replica not in served[before + 1 :]
        assert len(discovery.nodes()) == 3
    with traffic(cluster, "chat", clients=3) as served:
        until(lambda: seen.replica in served)


@pytest.mark.parametrize("victim", ["haproxy", "its manager"])
def test_a_killed_proxy_is_replaced_without_serves_health_checks(cluster, victim):
    def proxy():
        return cluster.details()["proxies"][cluster.head.id]

    clients, before = cluster.clients("chat"), proxy()
    manager = cluster.proxy_process()
    until(lambda: len(manager.children()) == 1 and answers(clients))
    (haproxy,) = manager.children()
    os.kill(haproxy.pid if victim == "haproxy" else manager.pid, signal.SIGKILL)
    until(lambda: not alive(haproxy.pid))
    until(lambda: answers(clients))
    assert (proxy()["actor_id"] == before["actor_id"]) == (victim == "haproxy")
    (log,) = Path(cluster.head.logs, "serve").glob("controller_[0-9]*.log")
    assert "failed the health check" not in log.read_text()


@pytest.mark.timeout(400)
def test_a_rolling_upgrade_fails_no_request(cluster, tmp_path):
    following = {"runtime_env": next_release(tmp_path)}
    old = {r.id for r in cluster.view("chat").running}
    # The soak has the other order: newer replicas under an older ingress.
    with traffic(cluster, "chat", clients=2, pause_s=0.3) as served:
        with midstream(cluster, "chat", 200):
            cluster.put(ingress_app() | following)
            until(lambda: cluster.clients().http.get("/health").json().get("release") == "next")
        with midstream(cluster, "chat", 200):
            cluster.put(fetched_app("chat", on="worker", replicas=(2, 2)) | following)
            cluster.wait("chat", lambda v: v.listed and not old & {r.id for r in v.replicas}, 200)
        until(lambda: served[-1] not in old)
    assert all(runs_next_release(r.id) for r in cluster.view("chat").running)
    assert cluster.problems() == ""


def test_a_model_on_three_nodes_leaves_a_silent_member(cluster):
    cluster.put(fetched_app("wide", on="worker", nodes=3, trusted_network=True, slots=1))
    (replica,) = cluster.ready("wide").running
    assert len({member.node for member in replica.report.members}) == 3
    question = {"messages": user("What is the capital of France?"), "temperature": 0}
    assert "Paris" in cluster.clients("wide").post(CHAT, max_tokens=8, **question).text
    (other,) = cluster.machines.keys() - {replica.node}
    with midstream(cluster, "wide", 40), cluster.machines[other].silent():
        cluster.wait("wide", lambda view: "been silent" in view.replicas[0].report.reason)
    cluster.drop("wide")


def test_an_ingress_goes_only_with_the_last_launcher_that_uses_it(three):
    def launch(name):
        file = three.write(f"{name}.yaml", [ingress_app(), model_app(name, replicas=(0, 1))])
        command = [BIN / "drover", "serve", file, "--address", three.address]
        launcher = subprocess.Popen(command, env=three.env, stdout=subprocess.PIPE, text=True)
        stack.enter_context(launcher)
        stack.callback(launcher.kill)
        next(line for line in launcher.stdout if "serving" in line)
        return launcher

    if three.apps:
        three.drop(*three.apps)
        until(lambda: not three.details()["applications"])
    with ExitStack() as stack:
        launchers = launch("first"), launch("second")
        for launcher, left in zip(launchers, ({"ingress", "second"}, set()), strict=True):
            launcher.terminate()
            assert launcher.wait(90) == 0
            assert three.details()["applications"].keys() == left


def test_a_loopback_host_is_refused_unless_only_the_head_has_a_proxy(three, monkeypatch):
    def restart():
        serve.shutdown()
        three.start(ingress_app())

    monkeypatch.setattr(three, "host", "127.0.0.1")
    try:
        restart()
        cause = until(lambda: failure(three.details()["applications"]["ingress"]))
        assert "on 127.0.0.1, an ingress is out of reach" in cause
        monkeypatch.setattr(three, "proxy_location", "HeadOnly")
        restart()
        three.put(fetched_app("chat", on="worker"))
        three.ready("chat")
        assert answers(three.clients("chat"))
    finally:
        serve.shutdown()
        three.apps = {}
