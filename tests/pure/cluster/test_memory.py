"""Placing and evicting by memory, on a node of 100 bytes."""

from dataclasses import replace

from serve_app.cluster.scaling import memory
from serve_app.cluster.scaling.eviction import Demand, lacks_resources, plan_eviction, to_retire
from serve_app.cluster.state.records import MemoryClaim
from serve_app.cluster.state.status import status_of
from serve_app.cluster.state.views import Node, Requirements
from tests.support.evictions import NOW, cluster, model, running


def claim(needed, **more):
    return MemoryClaim(needed=needed, node_total=100, **more)


def holding(needed, used=0.0, node="n", waiting=False, **more):
    replica = running(node, used, state="starting" if waiting else "ready", **more)
    fields = {"node": node, "claim": claim(needed, waiting=waiting), "reason": "full" * waiting}
    return replace(replica, running=not waiting, report=replica.report.model_copy(update=fields))


def evicted(needed, *others, busy=(), pending_s=0):
    claimant = model("new", holding(needed, 9, waiting=True))
    demands = {"new": Demand(1, NOW, pending_s)} | {name: Demand(1, NOW) for name in busy}
    assert lacks_resources(claimant, demands["new"])
    return plan_eviction(claimant, cluster(claimant, *others, total={"CPU": 64}), demands, NOW)


def test_replicas_share_the_weights_that_they_map():
    first, other = claim(60, file="a", mapped=50), claim(60, file="b", mapped=50)
    assert memory.used([first] * 3) == 80
    assert memory.fits(first, [first] * 3) and not memory.fits(first, [other])


def test_several_leave_some_for_ray_but_a_default_prompt_cache_stops_none():
    others = [claim(30, spare=35)]
    assert memory.fits(claim(65), others) and not memory.fits(claim(66), others)
    assert memory.fits(claim(100), [])


def test_a_replica_that_cannot_wake_comes_last():
    waking = replace(holding(60, waiting=True), running=True)
    assert model("m", waking).unready == {waking.id: "restarting"}


def test_idle_models_go_for_memory_least_recently_used_first():
    old, recent = model("old", holding(40, 1)), model("recent", holding(40, 2))
    assert evicted(15, old, recent) == {}
    assert evicted(50, recent, old) == {"old": 0}
    assert evicted(70, old, recent) == {"old": 0, "recent": 0}


def test_nothing_goes_in_vain():
    idle, reserved = model("idle", holding(40, 1)), model("kept", holding(40, 2), min_replicas=1)
    assert evicted(70, idle, reserved) == {}
    assert evicted(70, model("far", holding(40, 3, node="m")), idle) == {"idle": 0}
    assert evicted(70, model("asleep", running(state="asleep")), idle) == {"idle": 0}


def test_a_busy_model_keeps_its_memory_for_its_turn():
    busy = model("busy", holding(60, 1))
    assert evicted(50, busy, busy=["busy"]) == {}
    assert evicted(50, busy, busy=["busy"], pending_s=21) == {"busy": 0}


def test_an_update_stops_the_old_replica_whose_memory_it_needs():
    old = holding(60, 1, outdated=True)
    updating = model("m", holding(60, 2, node="m", outdated=True), old, holding(60, waiting=True))
    assert to_retire(updating, Demand(pending_s=4), cluster(updating)) is old


def test_the_status_says_what_it_waits_for():
    (status,) = status_of(cluster(model("m", holding(60, waiting=True)))).models
    assert (status.state, status.reason, status.replicas[0].state) == ("waiting", "full", "waiting")


def test_another_node_needs_both_the_memory_and_the_cpus():
    def room(needed, cpus):
        other = Node("m", {"CPU": 4, "memory": 90, "object_store_memory": 10}, {"CPU": cpus})
        state = cluster(model("there", holding(40, node="m")))
        state = replace(state, nodes=(*state.nodes, other))
        return memory.room_elsewhere(needed, Requirements({"CPU": 2}), "n", state)

    assert (room(60, 2), room(61, 2), room(60, 1)) == (True, False, False)
