"""The RayService's serveConfigV2, with only its models swapped, on the loopback cluster."""

import os
import signal

import pytest

from serve_app.cluster.state import discovery
from serve_app.config.file import load
from tests.support import assets
from tests.support.api_clients import CHAT, user
from tests.support.cluster import counted
from tests.support.configs import KUBERAY
from tests.support.waiting import until


def ingress_replicas(cluster, count):
    """Waits until the ingress is as last deployed, with that many replicas and no others."""

    def settled():
        app = cluster.details()["applications"]["ingress"]
        replicas = app["deployments"].get("Ingress", {}).get("replicas", [])
        deployed = app["deployed_app_config"].get("args") or {}
        current = app["status"] == "RUNNING" and deployed == cluster.apps["ingress"]["args"]
        return current and [r["state"] for r in replicas] == ["RUNNING"] * count and replicas

    return until(settled, what=lambda: cluster.details()["applications"]["ingress"])


@pytest.fixture
def deployed(cluster, fake_env):
    apps = {app["name"]: app for app in load(KUBERAY).apps}
    apps["chat"]["args"]["source"] = assets.CHAT
    apps["chat"]["runtime_env"] = {"env_vars": fake_env}  # The GPUs here are only declared.
    apps["embed"]["args"]["source"] = assets.EMBED
    standing = cluster.apps["ingress"]
    cluster.put(*apps.values())
    yield cluster
    cluster.put(standing)
    ingress_replicas(cluster, 1)
    until(lambda: "smollm2" in cluster.listed())


def served(replica_ids):
    """Which of these ingress replicas report having served `chat`."""
    return {
        replica
        for owner, report in discovery.read_state(30).traffic.items()
        for replica in replica_ids
        if replica in owner and "chat" in report.models and report.models["chat"].requests
    }


def test_two_ingress_replicas_on_two_nodes_serve_its_models(deployed):
    replicas = {replica["replica_id"]: replica for replica in ingress_replicas(deployed, 2)}
    assert len({replica["node_id"] for replica in replicas.values()}) == 2
    (member,) = deployed.ready("chat").running[0].report.members
    assert len(member.gpus) == 1
    deployed.ready("embed")
    reply = deployed.clients("embed").post("/v1/embeddings", input="Hello")
    assert len(reply.json()["data"][0]["embedding"]) == 384

    def answers():
        # No `model`: the RayService's `default_model` chooses.
        reply = deployed.clients().post(
            CHAT, messages=user("Count."), max_tokens=3, ignore_eos=True
        )
        return reply.is_success and reply.json()["choices"][0]["message"]["content"] == counted(3)

    assert answers()
    (first,) = until(lambda: served(replicas))
    # The only proxy here keeps to the replica on its own node for as long as that one lives.
    os.kill(replicas.pop(first)["pid"], signal.SIGKILL)
    until(lambda: answers() and served(replicas))
