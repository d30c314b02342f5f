"""Models that the fake engine says are large, on nodes that have CPUs to spare."""

from serve_app.engine.hardware.resources import total_memory
from tests.support.api_clients import TEXT, error_of
from tests.support.cluster import model_app, traffic
from tests.support.engines import option
from tests.support.gguf_files import write_gguf
from tests.support.waiting import until


def large(name, folder, env, share=0.55, **args):
    weights = f"--fake-weights {int(total_memory() * share) >> 20}"
    source = write_gguf(folder / f"{name}.gguf", keys={"llama.context_length": 2**18})
    args = {"source": str(source), "engine_args": weights, "on": "large"} | args
    return model_app(name, env=env, **args)


def answers(cluster, name):
    return cluster.clients(name).post(TEXT, prompt="a", max_tokens=1).status_code == 200


def test_models_take_turns_with_memory_also_when_they_wake(cluster, fake_env, tmp_path):
    cluster.put(
        large("day", tmp_path, fake_env, replicas=(0, 1)),
        large("night", tmp_path, fake_env, sleep_after_s=1),
    )
    until(lambda: {"day", "night"} <= cluster.listed().keys())
    cluster.wait("night", lambda view: view.model.state == "asleep")
    assert answers(cluster, "day")
    (day,) = cluster.ready("day").running
    assert answers(cluster, "night")
    assert day.id not in [replica.id for replica in cluster.view("day").running]
    assert answers(cluster, "day")


def test_a_replica_leaves_a_full_node_or_says_what_it_waits_for(cluster, fake_env, tmp_path):
    cluster.put(large("first", tmp_path, fake_env))
    (first,) = cluster.ready("first").running
    cluster.put(
        large("anywhere", tmp_path, fake_env, on=None),
        large("stuck", tmp_path, fake_env, queue_timeout_s=0.5),
    )
    assert cluster.ready("anywhere").running[0].node != first.node
    until(lambda: "of memory" in cluster.view("stuck").model.reason)
    until(lambda: cluster.listed()["stuck"]["state"] == "waiting")
    assert "of memory" in error_of(cluster.clients("stuck").post(TEXT, prompt="a"), 503)["message"]
    cluster.drop("first")
    cluster.ready("stuck")


def test_auto_is_agreed_listed_and_scales_by_the_slots_that_it_leaves(cluster, fake_env, tmp_path):
    # One slot of 40,000 tokens and as much prompt cache take half of the memory.
    token = f"--fake-tps 2000 --fake-token {total_memory() // 4 // 40_000 >> 10}"
    args = {"context": "auto", "engine_args": token, "on": None, "replicas": (1, 2)}
    cluster.put(large("auto", tmp_path, fake_env, **args))
    cluster.ready("auto")
    listed = until(lambda: (model := cluster.listed()["auto"])["context_length"] and model)
    assert 32768 <= listed["context_length"] <= 40_000 and listed["slots"] == 1
    with traffic(cluster, "auto", 3, 0, max_tokens=2000):
        cluster.ready("auto", 2)
        sizes = [option(pid, "--ctx-size") for pid in cluster.engines("auto").values()]
    assert sizes == [str(listed["context_length"])] * 2
