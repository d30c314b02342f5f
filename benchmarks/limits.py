"""How quickly a cluster reacts. Each of these has a limit, and `make bench` fails beyond it."""

import contextlib
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import yaml

from benchmarks import first_request
from benchmarks.on_drover import deployed
from serve_app.cluster.launcher.local_node import free_port
from tests.support.api_clients import TEXT, Clients
from tests.support.cluster import BIN, ROOT, model_app, traffic
from tests.support.overload import overloaded, replicas, spare_workers
from tests.support.waiting import until

WORDS = ["river", "stone", "cloud", "apple", "house", "green", "light", "water", "music", "table"]


def on_the_default_config(results):
    first_request.measure(results)
    with _launcher() as (process, clients):
        first, *later = (_decode_steps(clients, seed) for seed in range(8))
        name = "the first request over a later uncached one"
        results.add(name, "Drover", first / statistics.median(later), most=1.5)
        until(lambda: spare_workers(process.pid))
        _scale_up(results, clients, "Drover")
        with _timed() as back:
            until(lambda: replicas(clients) == 1)
        results.add("back to one replica, s", "Drover", back.s, most=25)
    with _launcher() as (_, clients):
        _scale_up(results, clients, "Drover, no spare worker")


def on_a_cluster(results, cluster):
    whole = {"cpus": cluster.cpus(), "replicas": (0, 1), "switch_after_s": 2}
    whole["engine_args"] = "--threads 1"
    whole["env"] = {"UNLIKE": "the ingress"}  # So that neither start has a spare worker.
    with (
        deployed(cluster, model_app("day", **whole)),
        deployed(cluster, model_app("night", **whole)),
    ):
        cold, switch = _answer_s(cluster, "day"), _answer_s(cluster, "night")
        name = "evicting an idle model, over two starts from zero and 2 s"
        results.add(name, "Drover", switch / (2 * cold + 2), most=1)
        with traffic(cluster, "night", 4, 0.02), traffic(cluster, "day", 4, 0.02):
            (day,) = cluster.ready("day").running
            cluster.wait("day", lambda view: day.id not in [r.id for r in view.running])
            turn_s = time.time() - day.report.ready_at
        results.add("`switch_after_s` over a busy model's turn", "Drover", 2 / turn_s, most=1)
        cluster.drop("day")
        with _timed() as removal:
            until(lambda: "day" not in cluster.listed())
        results.add("a removed model leaves the list, s", "Drover", removal.s, most=5)


@contextlib.contextmanager
def _timed():
    began, taken = time.perf_counter(), SimpleNamespace()
    yield taken
    taken.s = time.perf_counter() - began


@contextlib.contextmanager
def _launcher():
    config, port = yaml.safe_load((ROOT / "configs/default.yaml").read_text()), free_port()
    config["http_options"]["port"] = port
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "default.yaml")).write_text(yaml.safe_dump(config))
        with subprocess.Popen([BIN / "drover", "serve", file], stdout=subprocess.PIPE) as process:
            try:
                next(line for line in process.stdout if b"serving" in line)
                yield process, Clients(f"http://127.0.0.1:{port}", model="smollm2")
            finally:
                process.terminate()


def _decode_steps(clients, seed):
    """A request's time in its own decode steps, since a shared machine's speed drifts."""
    prompt = f"{seed} " + " ".join(random.Random(seed).choices(WORDS, k=60))
    with _timed() as request:
        reply = clients.post(TEXT, prompt=prompt, max_tokens=24, ignore_eos=True).json()
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] <= 2
    return request.s / reply["timings"]["predicted_per_token_ms"]


def _scale_up(results, clients, server):
    with overloaded(clients), _timed() as second:
        until(lambda: replicas(clients) == 2)
    results.add("a second replica under twelve clients, s", server, second.s, most=15)


def _answer_s(cluster, name):
    with _timed() as request:
        cluster.clients(name).post(TEXT, prompt="a", max_tokens=1).raise_for_status()
    return request.s
