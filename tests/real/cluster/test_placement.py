"""Where replicas run, and what their engines may use."""

import os
import signal

import psutil

from tests.support import assets, fake_engine
from tests.support.api_clients import TEXT, error_of
from tests.support.cluster import model_app
from tests.support.waiting import until


def engine(cluster, name):
    (pid,) = cluster.engines(name).values()
    return pid


def test_models_on_one_node_get_disjoint_cores_and_a_dead_replica_frees_its_own(cluster):
    cluster.put(model_app("left", on="small"), model_app("right", on="small"))

    def cores(name):
        cluster.ready(name)
        process = psutil.Process(engine(cluster, name))
        (mask,) = {frozenset(os.sched_getaffinity(thread.id)) for thread in process.threads()}
        assert process.environ()["CUDA_VISIBLE_DEVICES"] == ""
        return mask

    left, right = cores("left"), cores("right")
    assert left.isdisjoint(right)

    doomed = psutil.Process(engine(cluster, "left"))
    doomed.parent().send_signal(signal.SIGKILL)
    assert cluster.clients("left").post(TEXT, prompt="a", max_tokens=1).status_code == 200
    assert not doomed.is_running()
    assert cores("left") == left


def test_a_node_with_more_ray_cpus_than_cores_limits_threads_and_does_not_pin(shared):
    (member,) = shared.view("smollm2").running[0].report.members
    assert (member.threads, member.cores) == (1, None)
    assert os.sched_getaffinity(member.pid) == os.sched_getaffinity(0)


def test_gpu_grants(cluster, fake_env):
    cluster.put(
        model_app("halves", gpus=0.5, replicas=(2, 2), env=fake_env, accelerator_type="L4"),
        model_app("pair", gpus=2, env=fake_env),
        model_app("blind", gpus=1, env={"DROVER_LLAMA_SERVER": str(assets.binary().path)}),
        model_app("huge", gpus=8, queue_timeout_s=0.5),
    )
    cluster.ready("halves", 2)
    cluster.ready("pair")

    def seen(pid):
        told = fake_engine.inspect(pid)
        assert told["argv"][told["argv"].index("--n-gpu-layers") + 1] == "999"
        return set(told["env"]["CUDA_VISIBLE_DEVICES"].split(","))

    first, second = map(seen, cluster.engines("halves").values())
    pair = seen(engine(cluster, "pair"))
    assert first == second and len(first) == 1
    assert len(pair) == 2 and pair.isdisjoint(first)

    until(lambda: cluster.listed()["blind"]["state"] == "failed")
    assert (
        "finds no GPU" in error_of(cluster.clients("blind").post(TEXT, prompt="a"), 503)["message"]
    )
    message = error_of(cluster.clients("huge").post(TEXT, prompt="a"), 503)["message"]
    assert "no node has 1 CPU and 8 GPU" in message
