"""Engines, replicas, a node and the controller die under requests."""

import os
import signal

import psutil
import ray

from tests.support.api_clients import CHAT, TEXT, user
from tests.support.cluster import alive, counted, midstream, model_app, traffic
from tests.support.waiting import until


def test_streams_survive_a_dead_engine_a_frozen_one_and_a_dead_replica(cluster):
    cluster.put(model_app("twins", on="large", replicas=(2, 2), stall_timeout_s=2))
    cluster.ready("twins", 2)

    def kill_replica(pid):
        psutil.Process(pid).parent().kill()

    faults = (
        (CHAT, lambda pid: os.kill(pid, signal.SIGKILL)),
        (TEXT, lambda pid: os.kill(pid, signal.SIGSTOP)),
        (CHAT, kill_replica),
    )
    for path, fault in faults:
        engines = until(
            lambda: (
                len(found := cluster.engines("twins")) == 2
                and all(map(alive, found.values()))
                and found
            )
        )
        with traffic(cluster, "twins"), midstream(cluster, "twins", 100, path) as seen:
            fault(engines[seen.replica])
        until(lambda: not alive(engines[seen.replica]))  # noqa: B023
    until(lambda: cluster.in_flight("twins") == 0)


def test_a_stream_continues_exactly_on_the_replacement_when_its_node_dies(cluster, fake_env):
    doomed = cluster.add_node("spare", num_cpus=1).wait()
    cluster.put(model_app("mover", on="spare", env=fake_env, engine_args="--fake-tps 50"))
    cluster.ready("mover")
    (pid,) = cluster.engines("mover").values()
    heir = cluster.add_node("spare", num_cpus=1).wait()
    with midstream(cluster, "mover", 100) as seen:
        doomed.stop()
    assert seen.stream.text() == counted(100)
    assert not alive(pid)
    cluster.drop("mover")
    heir.stop()


def test_the_ingress_serves_while_the_controller_is_down(shared):
    controller = shared.details()["controller_info"]["actor_id"]
    process = psutil.Process(ray._private.state.actors(controller)["Pid"])
    clients = shared.clients("smollm2")
    process.suspend()
    try:
        until(lambda: "Serving the last known models" in shared.problems())
        assert shared.logged("Serving the last known models")
        assert clients.whole(CHAT, messages=user("Hi"), max_tokens=2).usage.completion_tokens == 2
        assert {"smollm2", "minilm"} <= shared.listed().keys()
    finally:
        process.resume()
    until(lambda: not shared.problems(), what=shared.problems)
