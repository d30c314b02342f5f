"""How long it takes to get past a silent link, a killed proxy and a lost vital process."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil

from serve_app.cluster.launcher.local_node import QUIET
from tests.support.netwatch import UNSHARE

SILENT, HAPROXY = "a stream's longest gap on a silent node, s", "serving after HAProxy is killed, s"
MANAGER, EXIT = (
    "serving after its manager is killed, s",
    "the launcher's exit after the raylet's, s",
)
LIMITS = {SILENT: 10, HAPROXY: 5, MANAGER: 5, EXIT: 30}


def measure(results):
    """In a process of its own, whose namespace lets it make a network."""
    with tempfile.NamedTemporaryFile("r") as file:
        subprocess.run([*UNSHARE, sys.executable, "-m", __name__, file.name], check=True)
        for name, seconds in json.load(file).items():
            results.add(name, "Drover", seconds, most=LIMITS[name])


def on_a_network(folder):
    from tests.support.cluster import alive, ingress_app, midstream
    from tests.support.network import Network
    from tests.support.networked_cluster import NetworkedCluster, fetched_app
    from tests.support.waiting import until

    with NetworkedCluster(folder, Network(), num_cpus=1) as cluster:
        for _ in range(2):
            cluster.add_node("worker", num_cpus=1)
        cluster.start(ingress_app(), fetched_app("chat", on="worker", replicas=(2, 2)))
        cluster.ready("chat", 2)
        with ExitStack() as silence, midstream(cluster, "chat", 150) as seen:
            silence.enter_context(cluster.machine_of("chat", seen.replica).silent())
        yield SILENT, seen.longest_gap_s
        for name in (HAPROXY, MANAGER):
            manager = cluster.proxy_process()
            haproxy = max(manager.children(), key=psutil.Process.create_time)
            began = time.perf_counter()
            (haproxy if name == HAPROXY else manager).kill()
            until(lambda: not alive(haproxy.pid) and cluster.listed())  # noqa: B023
            yield name, time.perf_counter() - began


def exit_s(folder):
    from tests.support.launchers import launched

    with launched(folder) as (launcher, _):
        next(line for line in launcher.stdout if "curl" in line)
        family = psutil.Process(launcher.pid).children(recursive=True)
        began = time.perf_counter()
        next(process for process in family if process.name() == "raylet").kill()
        launcher.wait(120)
        return time.perf_counter() - began


if __name__ == "__main__":
    os.environ.update(QUIET)  # Before Ray is imported.
    with tempfile.TemporaryDirectory() as temporary:
        found = dict(on_a_network(Path(temporary))) | {EXIT: exit_s(Path(temporary))}
    Path(sys.argv[1]).write_text(json.dumps(found))
