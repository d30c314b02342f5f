"""Cases too slow for `make test`, on a cluster as `drover serve` sets it up."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
import ray

from serve_app.engine import supervisor
from tests.support import fake_engine
from tests.support.api_clients import TEXT, events_in
from tests.support.cluster import (
    BIN,
    Cluster,
    alive,
    counted,
    ingress_app,
    midstream,
    model_app,
    traffic,
)
from tests.support.waiting import until

SCALING = {
    "max_replicas": 2,
    "target_ongoing_requests": 4,
    "upscale_delay_s": 1,
    "downscale_delay_s": 3,
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    head = {"num_cpus": 8, "num_gpus": 2, "labels": {"role": "first"}}
    with Cluster(folder, haproxy=True, **head) as cluster:
        cluster.start(ingress_app(autoscaling=SCALING))
        until(lambda: cluster.details()["applications"]["ingress"]["status"] == "RUNNING")
        yield cluster


def ask(cluster, name):
    reply = cluster.clients(name).post(TEXT, prompt="a", max_tokens=1)
    assert reply.status_code == 200, reply.text


def test_the_ingress_scales_with_its_load_and_loses_no_request(cluster, fake_env):
    def states():
        ingress = cluster.details()["applications"]["ingress"]["deployments"]["Ingress"]
        return [replica["state"] for replica in ingress["replicas"]]

    def carriers():
        reports = cluster.stored().traffic.values()
        return sum(report.models["paced"].requests > 0 for report in reports)

    cluster.put(model_app("paced", env=fake_env, slots=32, engine_args="--fake-tps 20"))
    cluster.ready("paced")
    with traffic(cluster, "paced"), midstream(cluster, "paced", 800) as seen:
        with traffic(cluster, "paced", 16, 0.01, max_tokens=20, ignore_eos=True):
            until(lambda: states() == ["RUNNING"] * 2 and carriers() == 2, what=states)
        until(lambda: states().count("RUNNING") == 1, what=states)
    assert seen.stream.text() == counted(800)
    until(lambda: states() == ["RUNNING"], what=states)
    cluster.drop("paced")


def test_two_busy_models_that_each_need_the_whole_node_take_turns(cluster):
    whole = {"on": "first", "cpus": 8, "replicas": (0, 1), "switch_after_s": 2}
    whole["engine_args"] = "--threads 1"  # More would spin against everything else on two cores.
    cluster.put(model_app("day", **whole), model_app("night", **whole))
    until(
        lambda: [cluster.listed().get(n, {}).get("state") for n in ("day", "night")] == ["idle"] * 2
    )
    ask(cluster, "night")

    # Both are now busy without pause, so neither is ever idle.
    with traffic(cluster, "night", 4, 0.02) as nights, traffic(cluster, "day", 4, 0.02) as days:
        (day,) = cluster.wait("day", lambda v: v.running and v.running[0].report.ready_at).running
        cluster.wait("day", lambda view: day.id not in [r.id for r in view.running])
        until(lambda: len(set(nights)) == 2)
    assert day.id in days
    cluster.drop("day", "night")


def test_the_next_launcher_takes_over_what_a_killed_one_left(cluster):
    file = cluster.write("guest.yaml", [model_app("guest")])
    command = [BIN / "drover", "serve", file, "--address", cluster.address]

    def serve_until(end):
        with subprocess.Popen(command, env=cluster.env, stdout=subprocess.PIPE, text=True) as run:
            try:
                next(line for line in run.stdout if "serving" in line)
                return cluster.engines("guest")
            finally:
                end(run)

    left = serve_until(subprocess.Popen.kill)
    ask(cluster, "guest")
    assert serve_until(subprocess.Popen.terminate) == left
    assert not any(map(alive, left.values()))
    assert "guest" not in cluster.details()["applications"]


def test_a_stream_outlives_the_whole_node_of_a_member(cluster):
    doomed = cluster.add_node("other", num_cpus=1).wait()
    cluster.put(model_app("wide", on="first", nodes=2, trusted_network=True, slots=1))
    pids = [member.pid for member in cluster.ready("wide").running[0].report.members]
    with cluster.add_node("other", num_cpus=1) as heir:
        heir.wait()
        with midstream(cluster, "wide", 200):
            doomed.stop()
        assert not any(map(alive, pids))
        members = cluster.ready("wide").running[0].report.members
        assert [member.node_id for member in members] == [cluster.head.id, heir.id]
        cluster.drop("wide")


def test_a_node_keeps_one_spare_worker_for_as_long_as_a_model_may_need_it(cluster, fake_env):
    node, lazy = cluster.head.id, {"replicas": (0, 1), "scaling": {"downscale_delay_s": 4}}
    cluster.put(model_app("plain", **lazy), model_app("gpu", gpus=1, env=fake_env, **lazy))
    until(lambda: {"plain", "gpu"} <= cluster.listed().keys())
    first = cluster.spare(node)
    ask(cluster, "plain")
    assert cluster.worker("plain") == first

    # A model with another environment can't use the next one, and leaves its own in its place.
    second = cluster.spare(node, after=first)
    ask(cluster, "gpu")
    assert cluster.worker("gpu") != second
    third = cluster.spare(node, after=second)
    until(lambda: not alive(second))
    cluster.wait("gpu", lambda view: not view.replicas)
    ask(cluster, "gpu")
    assert cluster.worker("gpu") == third
    cluster.ready("gpu")
    (pid,) = cluster.engines("gpu").values()
    assert fake_engine.inspect(pid)["env"]["CUDA_VISIBLE_DEVICES"] in ("0", "1")

    outdated = cluster.spare(node, after=third)
    source = Path(supervisor.__file__)
    before = source.stat()
    source.touch()  # As an upgrade in place would.
    until(lambda: not alive(outdated))
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))

    last = cluster.spare(node, after=outdated)
    cluster.drop("plain", "gpu")
    until(lambda: not alive(last))


def test_a_scale_down_lets_streams_finish_until_the_drain_limit(cluster, fake_env):
    scaling = {"initial_replicas": 2, "target_ongoing_requests": 100, "downscale_delay_s": 10}
    pair = {"env": fake_env, "engine_args": "--fake-tps 20", "slots": 1, "scaling": scaling}
    cluster.put(model_app("pair", replicas=(1, 2), **pair))
    cluster.ready("pair", 2)
    engines = cluster.engines("pair")
    with midstream(cluster, "pair", 400) as one, midstream(cluster, "pair", 400) as other:
        assert {one.replica, other.replica} == engines.keys()
        cluster.wait("pair", lambda view: any(r.stopping for r in view.replicas))
        assert all(map(alive, engines.values()))
    assert one.stream.text() == other.stream.text() == counted(400)
    assert not [line for line in cluster.logged('"pair"') if '"failovers":0' not in line]

    cluster.put(model_app("hasty", env=fake_env, engine_args="--fake-tps 5", drain_timeout_s=1))
    cluster.ready("hasty")
    (pid,) = cluster.engines("hasty").values()
    with cluster.clients("hasty").open(TEXT, prompt="a", max_tokens=500, ignore_eos=True) as reply:
        cluster.drop("pair", "hasty")
        *texts, last = events_in(reply.iter_lines())
    assert 0 < len(texts) < 100 and "has been removed" in last["error"]["message"]
    until(lambda: not alive(pid))


def test_a_killed_controller_comes_back_and_no_request_notices(cluster):
    cluster.put(model_app("steady"))
    cluster.ready("steady")
    engines = cluster.engines("steady")
    actor = cluster.details()["controller_info"]["actor_id"]
    with traffic(cluster, "steady"):
        os.kill(ray._private.state.actors(actor)["Pid"], signal.SIGKILL)
        cluster.put(model_app("later", replicas=(0, 1)))
        until(lambda: cluster.listed().get("later", {}).get("state") == "idle")
        ask(cluster, "later")
    assert cluster.engines("steady") == engines
    cluster.drop("steady", "later")
