"""Mixed requests on the real engine while everything under them is broken in turn.

`test_chaos.py` runs this in namespaces of its own.
"""

import math
import os
import random
import signal
import subprocess
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest
import ray
from websockets.exceptions import WebSocketException

from serve_app.cluster.launcher import deploy
from serve_app.config.file import parse_apps
from tests.support import mixed_requests
from tests.support.cluster import alive, ingress_app, model_app
from tests.support.network import Network
from tests.support.networked_cluster import NetworkedCluster, fetched_app
from tests.support.next_release import next_release, runs_next_release
from tests.support.small_disk import SmallDisk
from tests.support.waiting import until

REQUESTS = int(os.environ.get("SOAK_REQUESTS", 10_000))
CLIENTS, BATCH_LINES, DEADLINE_S = 6, 40, 3600
CUT = (httpx.TransportError, OSError, EOFError, WebSocketException)


class Chaos:
    def __init__(self, cluster, disk):
        self.cluster, self.disk, self.dice = cluster, disk, random.Random(0)
        self.nodes = [cluster.add_node("worker", num_cpus=4) for _ in range(2)]
        self.template = mixed_requests.template(cluster.folder)
        self.releases = [{}, next_release(cluster.folder / "next")]
        self.context, self.proxy_down = 1024, (0, 0)
        self.family = set()

    def app(self):
        settings = {"stall_timeout_s": 4, "context": self.context, "chat_template": self.template}
        app = fetched_app("chat", on="worker", replicas=(2, 2), **settings)
        return app | {"runtime_env": self.releases[0]}

    def settle(self):
        def healthy():
            self.family.update(psutil.Process().children(recursive=True))
            pids, view = list(self.cluster.engines("chat").values()), self.cluster.view("chat")
            current = all(
                r.report and r.report.state == "ready" and not r.outdated for r in view.replicas
            )
            return view.listed and current and len(pids) == 2 and all(map(alive, pids)) and pids

        return until(healthy, 240, lambda: self.cluster.view("chat"))

    def hit(self, strike):
        pid = self.dice.choice(self.settle())
        strike(pid)
        until(lambda: not alive(pid))

    def kill_engine(self):
        self.hit(lambda pid: os.kill(pid, signal.SIGKILL))

    def freeze_engine(self):
        self.hit(lambda pid: os.kill(pid, signal.SIGSTOP))

    def kill_replica(self):
        self.hit(lambda pid: psutil.Process(pid).parent().kill())

    def used_node(self):
        used = {replica.node for replica in self.cluster.view("chat").running}
        return self.dice.choice([node for node in self.nodes if node.id in used])

    def kill_node(self):
        self.nodes.remove(doomed := self.used_node())
        doomed.stop()
        self.nodes.append(self.cluster.add_node("worker", num_cpus=4))

    def silence_link(self):
        before = len(self.cluster.logged("has gone silent"))
        with self.cluster.machines[self.used_node().id].silent():
            until(lambda: len(self.cluster.logged("has gone silent")) > before)
            time.sleep(5)

    def replace_replicas(self):
        old = {replica.id for replica in self.cluster.view("chat").running}
        self.cluster.put(self.app())
        self.cluster.wait("chat", lambda view: not old & {r.id for r in view.replicas}, 240)

    def update_config(self):
        self.context += 256
        self.replace_replicas()

    def change_release(self):
        self.releases.reverse()
        self.replace_replicas()
        running = self.cluster.view("chat").running
        assert {runs_next_release(r.id) for r in running} == {bool(self.releases[0])}

    def deploy_twice_at_once(self):
        apps = [model_app(name, replicas=(0, 1)) for name in ("one", "other")]
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda app: deploy.add(parse_apps("add", [app])), apps))
        assert self.cluster.details()["applications"].keys() >= {"one", "other"}
        deploy.remove(["one", "other"], lambda: False)

    def kill_controller(self):
        actor = self.cluster.details()["controller_info"]["actor_id"]
        os.kill(ray._private.state.actors(actor)["Pid"], signal.SIGKILL)

    def kill_haproxy(self):
        manager = self.cluster.proxy_process()
        self.proxy_down = time.monotonic(), math.inf
        for haproxy in manager.children():
            haproxy.kill()
            until(lambda: not alive(haproxy.pid))  # noqa: B023
        until(self.cluster.listed)
        self.proxy_down = self.proxy_down[0], time.monotonic()

    def send_costly_requests(self):
        mixed_requests.costly_requests(self.cluster.clients("chat"))

    def fill_temp_disk(self):
        problems = self.cluster.problems
        self.disk.fill()
        try:
            until(lambda: f"the temporary folder {self.disk.path}" in problems(), what=problems)
            self.kill_engine()
            time.sleep(5)
        finally:
            self.disk.free()
        until(lambda: not problems(), what=problems)


FAULTS = (
    Chaos.kill_engine,
    Chaos.send_costly_requests,
    Chaos.freeze_engine,
    Chaos.kill_haproxy,
    Chaos.silence_link,
    Chaos.fill_temp_disk,
    Chaos.kill_replica,
    Chaos.deploy_twice_at_once,
    Chaos.kill_controller,
    Chaos.update_config,
    Chaos.kill_node,
    Chaos.change_release,
)


class Load:
    def __init__(self, chaos):
        self.chaos, self.done = chaos, threading.Event()
        self.served, self.failures, self.resent, self.batch_lines = Counter(), [], 0, 0

    def client(self, seed):
        api, dice = self.chaos.cluster.clients("chat"), random.Random(seed)
        while not self.done.is_set():
            (kind,) = dice.choices(*zip(*mixed_requests.WEIGHTS.items(), strict=True))
            try:
                self.send(kind, api, dice.randint(2, 12))
                self.served[kind.__name__] += 1
            except Exception as error:
                self.failures.append(f"{kind.__name__}: {error!r}")
                print(self.failures[-1][:1000])

    def send(self, kind, api, tokens):
        """No connection outlives a killed HAProxy, so only then is a request sent again."""
        began = time.monotonic()
        try:
            kind(api, tokens)
        except CUT:
            killed, back = self.chaos.proxy_down
            if time.monotonic() < killed or began > back:
                raise
            until(lambda: self.chaos.proxy_down[1] < math.inf)
            self.resent += 1
            kind(api, tokens)

    def batches(self):
        while not self.done.is_set():
            mixed_requests.batch(self.chaos.cluster.clients("chat"), BATCH_LINES)
            self.batch_lines += BATCH_LINES


@pytest.fixture
def disk():
    """Its path is short, for Ray's sockets."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=400m", "none", folder], check=True)
        yield SmallDisk(Path(folder))
        subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.timeout(DEADLINE_S + 600)
def test_no_request_is_lost(tmp_path, disk):
    head = {"num_cpus": 8, "labels": {"role": "head"}}
    with NetworkedCluster(tmp_path, Network(), {"TMPDIR": str(disk.path)}, **head) as cluster:
        chaos, faults, memory = Chaos(cluster, disk), Counter(), []
        embed = fetched_app("embed", "embed", on="head", context=512)
        cluster.start(ingress_app(state_dir=str(tmp_path / "state")), chaos.app(), embed)
        cluster.ready("embed")
        cluster.ready("chat", 2)
        deployment = cluster.details()["applications"]["ingress"]["deployments"]["Ingress"]
        # The ingress and the replica that no fault ends.
        pids = deployment["replicas"][0]["pid"], cluster.worker("embed")
        lasting = list(map(psutil.Process, pids))
        load, began = Load(chaos), time.monotonic()
        with ThreadPoolExecutor(CLIENTS + 1) as pool:
            senders = [pool.submit(load.client, seed) for seed in range(CLIENTS)]
            senders.append(pool.submit(load.batches))
            try:
                while len(memory) < 2 or load.served.total() < REQUESTS:
                    for fault in FAULTS:
                        assert time.monotonic() - began < DEADLINE_S
                        # Each fault comes in the middle of traffic.
                        enough = load.served.total() + REQUESTS // 100
                        until(lambda: load.served.total() >= enough, 300)  # noqa: B023
                        fault(chaos)
                        chaos.settle()
                        faults[fault.__name__] += 1
                        counts = f"{load.served.total()} served, {len(load.failures)} failed"
                        print(f"{time.monotonic() - began:.0f} s, {fault.__name__}: {counts}")
                    memory.append([round(each.memory_info().rss / 1e6) for each in lasting])
            finally:
                load.done.set()

        def idle():
            reports = [r.report for name in ("chat", "embed") for r in cluster.view(name).running]
            return not any(c.busy or c.queued for c in reports) and not cluster.in_flight("chat")

        until(idle)
        running = {*chaos.settle(), *cluster.engines("embed").values()}
        engines = {p.pid for p in chaos.family if p.is_running() and p.name() == "llama-server"}
        lines = cluster.logged('"failovers":')
        moved = sum('"failovers":0' not in line for line in lines)
        print(f"{load.served.total()} requests and {load.batch_lines} lines of batches: ", end="")
        print(f"{dict(load.served)}\n{faults.total()} faults: {dict(faults)}")
        print(f"failed or damaged: {len(load.failures)}; sent again after HAProxy: {load.resent}")
        print(f"failed over: {moved} of the last {len(lines)} in the log")
        print(f"MB in the ingress and a replica, after each round of faults: {memory}")
        for sender in senders:
            sender.result()
        assert load.failures == [] and set(filter(alive, engines)) == running
        assert moved > 0 and all(b - a < 15 for a, b in zip(memory[0], memory[-1], strict=True))
    assert [p for p in chaos.family if p.is_running() and alive(p.pid)] == []
