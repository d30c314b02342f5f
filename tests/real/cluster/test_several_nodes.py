"""One replica of the real model over three nodes."""

import os
import signal

import psutil

from tests.support.api_clients import CHAT, user
from tests.support.cluster import alive, midstream, model_app
from tests.support.waiting import until


def serving(cluster, condition=lambda replica: True):
    """The replica, once every member has a live process."""

    def whole(view):
        report = view.running[0].report if len(view.running) == 1 else None
        ready = (
            report
            and report.state == "ready"
            and all(m.pid and alive(m.pid) for m in report.members)
        )
        return ready and condition(view.running[0])

    return cluster.wait("wide", whole).running[0]


def answer(cluster):
    question = user("What is the capital of France?")
    reply = cluster.clients("wide").post(CHAT, messages=question, temperature=0, max_tokens=8)
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]["message"]["content"]


def test_a_model_spans_three_nodes_and_survives_its_members(cluster, chat_gguf):
    cluster.put(model_app("wide", on="large", nodes=3, trusted_network=True, slots=1))
    assert "the cluster has 2" in cluster.wait("wide", lambda view: view.unplaceable).unplaceable

    with cluster.add_node("spare", num_cpus=1) as spare:
        spare.wait()
        cluster.ready("wide")
        replica = serving(cluster)
        assert replica.node == cluster.view("smollm2").running[0].node
        assert "Paris" in answer(cluster)
        first, *members = processes = [psutil.Process(m.pid) for m in replica.report.members]
        assert len({process.environ()["RAY_RAYLET_PID"] for process in processes}) == 3
        weights = chat_gguf.stat().st_size
        assert str(chat_gguf.resolve()) not in {item.path for item in first.memory_maps()}
        for member in members:
            assert weights / 5 < member.memory_info().rss < weights
            assert {item.laddr.ip for item in member.net_connections("inet")} == {"127.0.0.1"}

        # A member's process is lost: the same replica starts the whole group again.
        with midstream(cluster, "wide", 64):
            members[0].kill()
        again = serving(cluster, lambda now: now.report.restarts == 1)
        assert again.id == replica.id
        assert not any(alive(process.pid) for process in processes)

        # Its actor is lost: Serve replaces the replica.
        pids = [member.pid for member in again.report.members]
        os.kill(psutil.Process(pids[2]).ppid(), signal.SIGKILL)
        replaced = serving(cluster, lambda now: now.id != replica.id)
        assert not any(map(alive, pids))
        assert "Paris" in answer(cluster)

        pids = [member.pid for member in replaced.report.members]
        actors = [psutil.Process(pid).ppid() for pid in pids]
        cluster.drop("wide")
        until(lambda: not any(map(alive, pids + actors)))
