"""Cases too slow for `make test`, on a cluster as `drover serve` sets it up."""

import subprocess

import pytest

from tests.support import fake_engine
from tests.support.api_clients import TEXT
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
    with Cluster(folder, haproxy=True, num_cpus=8, labels={"role": "first"}) as cluster:
        cluster.start(ingress_app(autoscaling=SCALING))
        until(lambda: cluster.details()["applications"]["ingress"]["status"] == "RUNNING")
        yield cluster


def test_the_ingress_scales_with_its_load_and_loses_no_request(cluster):
    def states():
        ingress = cluster.details()["applications"]["ingress"]["deployments"]["Ingress"]
        return [replica["state"] for replica in ingress["replicas"]]

    def carriers():
        reports = cluster.notices().traffic.values()
        return sum(report.models["paced"].requests > 0 for report in reports)

    fake = {"DROVER_LLAMA_SERVER": str(fake_engine.launcher(cluster.folder))}
    cluster.put(model_app("paced", env=fake, slots=32, engine_args="--fake-tps 20"))
    cluster.ready("paced")
    with traffic(cluster, "paced"), midstream(cluster, "paced", 800) as seen:
        with traffic(cluster, "paced", 16, 0.01, max_tokens=20, ignore_eos=True):
            until(lambda: states() == ["RUNNING"] * 2 and carriers() == 2, what=states)
        until(lambda: states().count("RUNNING") == 1, what=states)
    assert seen.stream.text() == counted(800)
    until(lambda: states() == ["RUNNING"], what=states)
    cluster.drop("paced")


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
    assert cluster.clients("guest").post(TEXT, prompt="a", max_tokens=1).status_code == 200
    assert serve_until(subprocess.Popen.terminate) == left
    assert not any(map(alive, left.values()))
    assert "guest" not in cluster.details()["applications"]


def test_a_stream_outlives_the_whole_node_of_a_member(cluster):
    doomed = cluster.add_node("other", num_cpus=1).wait()
    cluster.put(model_app("wide", on="first", nodes=2, trusted_network=True, slots=1))
    pids = [member.pid for member in cluster.ready("wide").running[0].card.members]
    with cluster.add_node("other", num_cpus=1) as heir:
        heir.wait()
        with midstream(cluster, "wide", 200):
            doomed.stop()
        assert not any(map(alive, pids))
        members = cluster.ready("wide").running[0].card.members
        assert [member.node_id for member in members] == [cluster.head.id, heir.id]
        cluster.drop("wide")
