"""Config changes under traffic."""

import shutil

from tests.support import fake_engine
from tests.support.api_clients import TEXT, error_of
from tests.support.cluster import alive, counted, midstream, model_app, traffic
from tests.support.waiting import until


def test_with_room_the_replacement_warms_first_and_a_bad_update_changes_nothing(cluster):
    bystanders = cluster.engines("smollm2")
    cluster.apps["beta"] = model_app("beta", on="large")
    cluster.run("serve", "deploy", "--address", cluster.dashboard, cluster.write("more.yaml"))
    (old,) = cluster.ready("beta").running

    with traffic(cluster, "beta") as served:
        cluster.put(model_app("beta", on="large", source="/no/such/model.gguf", aliases=["gamma"]))
        until(lambda: "/no/such/model.gguf" in cluster.view("beta").model.reason)
        cluster.put(model_app("beta", on="large", slot=2))
        until(lambda: "did you mean 'slots'" in cluster.view("beta").failure)
        assert cluster.listed()["beta"]["state"] == "ready"
        assert set(served) == {old.id}

        cluster.put(model_app("beta", on="large", context=512))
        cluster.wait("beta", lambda view: not any(r.id == old.id for r in view.running))
        assert cluster.view("beta").running, "the old replica stopped before the new one served"
        until(lambda: served[-1] != old.id)
    until(lambda: cluster.listed()["beta"]["context_length"] == 512)
    until(lambda: not alive(old.report.members[0].pid))

    with midstream(cluster, "beta", 300):
        cluster.drop("beta")
        until(lambda: "beta" not in cluster.listed())
    assert cluster.engines("smollm2") == bystanders


def test_without_room_the_old_replica_drains_and_requests_queue(cluster, fake_env):
    whole = {"on": "small", "cpus": 2, "env": fake_env, "engine_args": "--fake-tps 20"}
    cluster.put(model_app("tight", **whole))
    (old,) = cluster.ready("tight").running
    with traffic(cluster, "tight") as served:
        with midstream(cluster, "tight", 120, word="FAKE:hold") as seen:
            cluster.put(model_app("tight", context=512, **whole))
            cluster.wait("tight", lambda view: any(r.stopping for r in view.replicas))
            assert alive(old.report.members[0].pid)
            fake_engine.release(old.report.members[0].pid)
        until(lambda: served[-1] != old.id)
    assert seen.stream.text() == counted(120)


def test_a_broken_model_says_why_and_recovers_when_the_cause_is_gone(cluster, chat_gguf, tmp_path):
    path = tmp_path / "late model.gguf"
    cluster.put(model_app("late", on="large", source=str(path)))
    until(lambda: "late" in cluster.listed())
    clients = cluster.clients("late")
    assert str(path) in error_of(clients.post(TEXT, prompt="a"), 503)["message"]
    assert cluster.clients("smollm2").post(TEXT, prompt="a", max_tokens=1).status_code == 200
    shutil.copy(chat_gguf, path)
    until(lambda: clients.post(TEXT, prompt="a", max_tokens=1).status_code == 200)
