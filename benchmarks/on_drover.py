"""The parts of a round that run on Drover, as `drover serve` sets it up."""

import asyncio
import contextlib
import json
import re
import tempfile

import psutil

from benchmarks import load, measures
from benchmarks.conversations import follow_ups
from benchmarks.load import Target
from tests.support import fake_engine
from tests.support.cluster import Cluster, ingress_app, model_app
from tests.support.waiting import until

DEFAULT_ROUTER = "ray.serve._private.request_router:PowerOfTwoChoicesRequestRouter"


@contextlib.contextmanager
def drover_cluster(**head):
    with tempfile.TemporaryDirectory() as folder, Cluster(folder, haproxy=True, **head) as cluster:
        cluster.start(ingress_app())
        yield cluster


@contextlib.contextmanager
def deployed(cluster, app):
    name, lowest = app["name"], app["args"]["autoscaling"]["min_replicas"]
    cluster.put(app)
    if lowest:
        cluster.ready(name, lowest)
    until(lambda: cluster.listed().get(name, {}).get("state") in ("ready", "idle"))
    yield Target(cluster.url, name)
    cluster.drop(name)
    until(lambda: name not in cluster.details()["applications"])


@contextlib.contextmanager
def suspended(processes):
    with contextlib.ExitStack() as thaw:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()
                thaw.callback(process.resume)
        yield


@contextlib.contextmanager
def frozen(cluster):
    """An idle Ray takes CPU time, which must not count against a rival."""
    with suspended(psutil.Process(cluster.head.process.pid).children(recursive=True)):
        yield
    cluster.details()  # Its backlog is not part of the next turn.


def slot_gap(results, cluster):
    with deployed(cluster, model_app("single", slots=1)) as target:
        results.add(
            "idle slot between queued requests, ms",
            "Drover",
            asyncio.run(measures.slot_gap_ms(target)),
        )


def relay(results, cluster):
    stub = {"cpus": 0.1, "env": {"DROVER_LLAMA_SERVER": str(fake_engine.launcher(cluster.folder))}}
    pace = {"engine_args": f"--fake-tps {measures.STUB_RATE}", "slots": 256, "replicas": (3, 3)}
    with deployed(cluster, model_app("instant", **stub)) as instant:
        for total, more in ((500, 500), (5000, 4500)):
            asyncio.run(load.tokens_per_second(instant, 8, more, tokens=16))
            for app, deployment in (("ingress", "Ingress"), ("instant", "Replica")):
                (replica,) = cluster.details()["applications"][app]["deployments"][deployment][
                    "replicas"
                ]
                megabytes = psutil.Process(replica["pid"]).memory_info().rss / 1e6
                results.add(
                    f"{deployment} resident memory, MB", f"Drover, {total} requests", megabytes
                )
        with deployed(cluster, model_app("paced", **stub, **pace)) as paced:
            measures.relay(results, "Drover", instant, paced)


def batch(results, cluster, lines=24):
    """The rate of its closing summary, beside clients that send the same bodies."""
    asked = {"model": "bulk", "max_tokens": 64, "temperature": 0}
    bodies = [asked | {"messages": load.story(n)} for n in range(lines)]
    source = cluster.folder / "in.jsonl"
    source.write_text("".join(json.dumps(body) + "\n" for body in bodies))
    with deployed(cluster, model_app("bulk")) as target:
        for attempt in range(3):
            out = cluster.folder / f"out-{attempt}.jsonl"
            summary = cluster.run("drover", "batch", source, "--out", out, "--url", target.url)
            (shown,) = re.findall(r"generated in .*: ([\d,.]+) tokens/s", summary.stdout)
            rate = float(shown.replace(",", ""))
            results.add("batch, tokens/s", "Drover batch", rate)
            direct = asyncio.run(load.unstreamed_tokens_per_second(target, bodies, 8))
            results.add("batch, tokens/s", "8 direct clients", direct)
            results.add("a batch's tokens/s over direct clients'", "Drover", rate / direct)


def several_nodes(results, cluster):
    with cluster.add_node("b", num_cpus=1).wait(), cluster.add_node("c", num_cpus=1).wait():
        for nodes in (1, 3):
            app = model_app(f"on-{nodes}", nodes=nodes, trusted_network=True, context=4096)
            with deployed(cluster, app) as target:
                rate = asyncio.run(load.tokens_per_second(target, 1, 4))
                results.add("one model on several nodes, tokens/s", f"Drover, {nodes}", rate)
                for number, member in enumerate(
                    cluster.view(target.model).running[0].report.members, 1
                ):
                    megabytes = psutil.Process(member.pid).memory_info().rss / 1e6
                    results.add(
                        "engine memory per node, MB", f"Drover, {number} of {nodes}", megabytes
                    )


def routing(results, cluster, seed):
    ours = model_app("pair", replicas=(2, 2), context=2048)
    override = {
        "name": "Replica",
        "request_router_config": {"request_router_class": DEFAULT_ROUTER},
    }
    theirs = ours | {"name": "default-pair", "deployments": [override]}
    for server, app in (("Drover", ours), ("Serve's default router", theirs)):
        with deployed(cluster, app) as target:
            cached, first_token_s = asyncio.run(follow_ups(target, seed))
        results.add("follow-up turns, % of reusable tokens cached", server, cached)
        results.add("follow-up turns, mean first token, s", server, first_token_s)
